"""What a column or a row means, and how the operator is asked where that is open."""

import tomllib

import numpy as np
import pytest

from fedveil.errors import FedveilError
from fedveil.tables.confirming import confirm_columns
from support.exports import hospital
from support.fhir import patient, result, write_ndjson
from support.hospital import problems_in


@pytest.mark.parametrize("other", ["patient_nbr", "PAT_ID", "Subject No", "NHS number", "record_id"])
def test_an_id_beside_a_likelier_one_is_asked_about_and_alone_the_other_counts(files, other):
    table = f"id,{other},age\n1,A7,50\n2,A7,51\n"
    with pytest.raises(FedveilError, match=f"both 'id' and '{other}'.*columns.id"):
        files.charts(table)
    assert files.charts(table, columns={"id": other}).ids == files.charts(f"{other},age\nA7,50\n").ids == ["a7"]


def test_labs_are_asked_the_same(files):
    with pytest.raises(FedveilError, match=r"--column labs\.id="):
        files.charts("mrn,age\n1,50\n", labs="id,patient_no,date,bun\n1,2,2020-01-01,20\n")


def test_redcaps_first_field_is_the_id_whatever_its_name(files):
    assert files.charts("screening,redcap_event_name,age\ns1,one,50\ns1,two,51\n").ids == ["s1"]


def test_ids_that_count_the_rows_are_pointed_out(files):
    path = files.write("a.csv", "id,chart_ref,age\n1,k,50\n2,k,51\n3,m,60\n")
    (warning,) = hospital(path).examine()[1]
    assert "'id' counts the rows, and 'chart_ref'" in warning
    assert hospital(path, columns={"id": "chart_ref"}).examine()[1] == []


def test_a_total_is_known_by_its_own_label_alone(files):
    labels = ["Grand Total", "TOTAL:", "Mean (n=2)", "Ward 4 total", "Summe", "合計"]
    rows = ["x,a,30", "x,b,30", "x,sum-1,60", "Total,3,99", *(f"x,{label},60" for label in labels)]
    charts = files.charts("\n".join(["ward,id,age", *rows]))
    assert charts.visits.shown_id[charts.visits.patient >= 0].tolist() == ["a", "b", "sum-1"]
    assert [(each.count, each.positions[0]) for each in charts.findings.problems] == [(7, 4)]
    np.testing.assert_array_equal(files.cases("age,bmi\n50,30\nAverage,30\n").value("bmi"), [30, np.nan])


def test_beside_a_urinalysis_a_bare_name_is_not_read_until_the_operator_says_so(files):
    table = "id,Nitrite,Albumin,Glucose,serum_creatinine\n1,neg,3,100,1.1\n"
    charts = files.charts(table)
    assert not charts.has_any("serum_albumin")
    assert not charts.has_any("glucose")
    assert "--column serum_albumin=" in charts.findings.doubts()[1]
    answered = files.charts(table, columns={"glucose": "Glucose"}, ignored=["serum_albumin"])
    assert (answered.has_any("glucose"), answered.findings.doubts()) == (True, [])


@pytest.mark.parametrize(
    ("header", "cells", "name", "word"),
    [("albumin", "0 2 4 1", "serum_albumin", "dipstick"), ("insulin", "0 1 12.5 1", "insulin", "level")],
)
def test_a_column_that_looks_like_something_else_is_asked_about(files, header, cells, name, word):
    table = f"id,age,{header}\n" + "".join(f"{number},50,{cell}\n" for number, cell in enumerate(cells.split()))
    (question,) = files.charts(table).findings.doubts()
    assert word in question
    assert f"--ignore {name}" in question
    answered = files.charts(table, ignored=[name])
    assert (answered.has_any(name), answered.findings.warnings()) == (False, [])


def test_a_grade_is_neither_a_number_nor_missing(files):
    charts = files.charts("id,albumin,statin\n1,2+,+\n")
    assert len(problems_in(charts)) == 2
    signs = files.cases("id,statin\n1,+\n2,-\n3,?\n", values={"statin": {"+": "yes", "-": "no"}})
    np.testing.assert_array_equal(signs.value("statin"), [1, 0, np.nan])


def test_only_a_birth_with_a_year_of_two_digits_moves_back_a_century(files):
    table = "id,index_date,dob,bmi\n1,2020-06-01,14/03/55,30\n2,2020-06-01,14/03/2055,30\n"
    np.testing.assert_array_equal(files.cases(table).value("age"), [65, np.nan])


def test_a_file_in_the_folder_that_is_no_table_is_counted(files):
    files.write("a.csv", "id,age\n1,50\n")
    files.write("b.dat", "id,age\n2,50\n")
    assert [each.positions for each in files.charts(files.folder).findings.passed_over] == [[2]]


def test_a_sites_own_number_is_not_taken_for_a_loinc_code(files):
    charts = files.charts("id,age\n1,50\n", labs="id,date,itemid,value\n1,2020-01-01,7187,12\n")
    assert problems_in(charts) == {"row(s) with a code that the catalogue lacks": [1]}


def test_the_loss_of_much_of_an_input_or_the_labels_is_a_warning_and_a_little_is_not(files):
    def warnings(lost):
        rows = "".join(f"{n},90,10,{'stones' if n < lost else 'mg/g'}\n" for n in range(10))
        return hospital(files.write("a.csv", f"id,egfr,uacr,uacr_unit\n{rows}")).examine()[1]

    assert warnings(1) == []
    assert [each.split(" are ")[0] for each in warnings(6)] == [
        "Much is lost: 6 of 10 rows' labels",
        "Much is lost: 6 of 10 values of uacr",
    ]


def test_an_export_without_any_diagnosis_is_asked_about(files):
    path = write_ndjson(files.folder / "a.ndjson", [patient(), result("2345-7", 90)])
    (warning,) = hospital(path).examine()[1]
    assert "no diagnosis at all" in warning
    assert np.isnan(files.cases(path, ignored=["stroke"]).value("stroke")[0])


def test_confirmed_columns_keep_a_later_export_from_changing_them(files):
    labs = "id,date,test,value\n1,2020-01-01,bun,20\n"
    settings = files.write("site.toml", '# Ours.\n[datasets.kidneys]\npath = "a.csv" # here\n\n[policy]\nx = 1\n')
    for table in ("id,age\n1,50\n", "mrn,age,hba1c\n1,50,7\n"):
        confirm_columns(settings, "kidneys", files.charts(table, labs=labs).findings.headers)
    assert settings.read_text().startswith('# Ours.\n[datasets.kidneys]\npath = "a.csv" # here\n')
    keys = {"labs": labs, "confirmed": tomllib.loads(settings.read_text())["datasets"]["kidneys"]["confirmed"]}
    assert files.charts("HbA1c,MRN,ward,Age\n7,1,east,50\n", **keys).ids == ["1"]
    for header, change in (
        ("mrn,age,hba1c,patient_id", "id would be read from 'patient_id'"),
        ("mrn,age,hba1c,insulin", "insulin would be read from 'insulin'"),
        ("mrn,age,glyc,ward", "hba1c has no column"),
    ):
        with pytest.raises(FedveilError, match=change):
            files.charts(f"{header}\n1,50,7,1\n", **keys)
