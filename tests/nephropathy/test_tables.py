import duckdb
import numpy as np
import openpyxl
import pytest

from fedveil.errors import FedveilError
from fedveil_tasks.nephropathy import kidney
from support.commands import real_data
from support.hospital import problems_in

CLEAN = "patient_id,index_date,age,sex,hba1c,insulin\n7,2020-03-14,61,female,7.5,1\nb2,2021-12-01,48,male,,0\n"


def values_of(charts, name):
    return charts.visits.values[:, charts.column(name)].tolist()


def contents(charts):
    visits = charts.visits
    return (
        [charts.ids[each] for each in visits.patient],
        visits.index_day.tolist(),
        np.nan_to_num(visits.values, nan=-9).tolist(),
    )


@pytest.mark.parametrize(
    "saved",
    [
        "Export of 1 May\n\nPATIENT ID;Index Date;AGE;Gender;HbA1c (%);Insulin\n007;14.03.2020;61;F;7,5;ja\n;;;;;\n"
        "B2;01.12.2021;48;M;?;nein\n",
        "\ufeffid\tvisit_date\tage\tsex\ta1c\ton_insulin\r\n7.0\t3/14/2020\t61.0\t Female \t7.5 %\tTRUE\r\n"
        "b2\t12/1/2021\t48\tman\tNA\tNo\r\n",
        'mrn,date,age,sex,hba1c,insulin,,\n"7",14 Mar 2020,61,f,7.5 H,Y,,\nb2,2021-12-01T23:30:00-05:00,48,m,n/a,n,,\n',
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(files, saved):
    charts = files.charts(saved, values={"insulin": {"ja": "yes", "nein": "no"}})
    assert contents(charts) == contents(files.charts(CLEAN))
    assert not charts.findings.problems


def test_parquet_and_xlsx_read_as_the_csv(files):
    table = duckdb.read_csv(str(files.write("clean.csv", CLEAN)))
    table.write_parquet(str(files.folder / "a.parquet"))
    book = openpyxl.Workbook()
    for row in (["Our patients"], table.columns, *table.fetchall()):
        book.active.append(row)
    book.save(files.folder / "a.xlsx")
    for name in ("a.parquet", "a.xlsx"):
        assert contents(files.charts(files.folder / name)) == contents(files.charts(CLEAN))


@pytest.mark.parametrize(
    ("header", "cell", "name", "expected"),
    [
        ("Creatinine (µmol/L)", "88.4", "creatinine", 1),
        ("creatinine", "88.4 umol/l", "creatinine", 1),
        ("hba1c_mmol_mol", "53", "hba1c", 7),
        ("uacr_mg_mmol", "3.39", "uacr", 30),
        ("uacr", "<5", "uacr", 2.5),
        ("egfr", ">90", "egfr", 90),
        ("Urea (mmol/L)", "8", "bun", 22.4),
        ("Age (yrs)", "61", "age", 61),
        ("hba1c,HbA1c units", "20,mmol/mol", "hba1c", 3.98),
        ("hba1c_mmol_mol,hba1c_unit", "53,", "hba1c", 7),
        ("alt", "<3", "alt", 2),
        ("triglycerides", '"1,200"', "triglycerides", 1200),
        ("creatinine", '"1,200"', "creatinine", 1.2),
    ],
)
def test_a_value_comes_out_in_the_catalogues_unit(files, header, cell, name, expected):
    assert values_of(files.charts(f"id,{header}\n1,{cell}\n"), name) == [pytest.approx(expected, rel=0.002)]


def test_a_band_is_counted_and_is_no_number(files):
    assert "value(s) of uacr" in files.charts("id,uacr\n1,30_99\n2,12\n").findings.warnings()[0]


def test_a_comma_that_could_be_either_names_the_setting(files):
    table = 'id,uacr\n1,"1,200"\n'
    assert "set decimal_comma" in files.charts(table).findings.warnings()[0]
    assert [values_of(files.charts(table, decimal_comma=each), "uacr") for each in (True, False)] == [[1.2], [1200]]


def test_the_wrong_unit_is_pointed_out_and_never_guessed(files):
    table = "id,creatinine,hba1c\n1,80,7\n2,95,8\n3,20,6\n"
    charts = files.charts(table)
    assert charts.findings.warnings()[0] == "creatinine looks like the wrong unit. Is it in umol/L?"
    np.testing.assert_array_equal(values_of(charts, "creatinine"), [np.nan, np.nan, 20])
    assert not files.charts(table, units={"creatinine": "umol/L"}).findings.warnings()


def test_a_bad_row_is_counted_by_position_and_stops_nothing(files):
    charts = files.charts("id,age,hba1c\nann,50,7\n,51,7\nbob,secret,7\ncy,444,inf\ndee,5,7,7\neve,55,8\n")
    assert problems_in(charts) == {
        "row(s) without an id": [2],
        "value(s) of age that cannot be read": [3],
        "value(s) of age out of range": [4],
        "value(s) of hba1c out of range": [4],
        "row(s) with more fields than the header": [5],
    }
    np.testing.assert_array_equal(values_of(charts, "age"), [50, 51, np.nan, np.nan, np.nan, 55])
    assert not any(word in str(charts.findings.warnings()) for word in ("bob", "secret", "444", "dee"))


def test_dates_in_either_order_name_the_setting_and_no_date(files):
    with pytest.raises(FedveilError, match="date_order") as caught:
        files.charts("id,age,birth_date\n1,50,03/04/1961\n")
    assert "1961" not in str(caught.value)


def test_one_patients_rows_have_a_limit(files):
    charts = files.charts("id,age\n" + "1,50\n" * 1002 + "2,60\n")
    assert problems_in(charts) == {"row(s) past the limit of 1,000 for one patient": [1001, 1002]}


@pytest.mark.parametrize("listed", ["7\n", "patient_id,reason\n007,moved\n", "Patient/7", '"7.0"; 99'])
def test_an_opt_out_list_removes_a_patient_with_all_their_records(files, listed):
    labs = "id,date,loinc,value\n7,2020-01-01,3094-0,20\nb2,2020-01-01,3094-0,30\n"
    charts = files.charts(CLEAN, labs=labs, opt_out=files.write("out.txt", listed))
    assert (charts.visits.shown_id.tolist(), charts.measurements.content.tolist()) == (["b2"], [30])


def test_nothing_is_read_without_the_opt_out_list(files):
    with pytest.raises(FedveilError, match="No record is read without it"):
        files.charts(CLEAN, opt_out="lost.txt")


def test_a_long_lab_table_and_a_wide_one_agree(files):
    long = "id,date,test,value,unit\n7,2020-01-01,3094-0,20,\n7,2020-02-01,HbA1c,53,mmol/mol\n7,2020-02-01,x,1,\n"
    wide = "id,date,bun,hba1c_mmol_mol\n7,2020-01-01,20,\n7,2020-02-01,,53\n"
    for labs in (long, wide):
        cases = files.cases("id,index_date,age\n7,2020-03-01,50\n", labs=labs)
        assert [cases.value("bun")[0], cases.value("hba1c")[0]] == pytest.approx([20, 7], abs=0.01)


def test_the_real_labs_of_mimic_are_read_by_its_own_codes(files):
    folder = real_data("clinical/formats/mimic_iv_demo/hosp")
    labs, patients = (next(folder.glob(f"{name}.csv*")) for name in ("labevents", "patients"))
    cases = files.cases(patients, are_predicted=True, labs={"path": labs}, codes={"50912": "creatinine"})
    assert cases.charts.findings.mapped["creatinine"].values > 2990
    assert len(cases) == np.isfinite(cases.value("age")).sum() == 100
    assert 0.6 < np.nanmedian(cases.value("creatinine")) < 1.3


@pytest.mark.parametrize(("listed", "known_as"), [("123a", "00123A"), ("12 34", "0012-34"), ("x1", "X1\t")])
def test_an_opt_out_is_matched_loosely_and_one_that_names_nobody_is_pointed_out(files, listed, known_as):
    charts = files.charts(
        f"id,age\n{known_as},50\nstays,60\n", opt_out=files.write("out.txt", f"{listed}\n# not stays\n\ntypo\n")
    )
    assert charts.visits.shown_id.tolist() == ["stays"]
    assert problems_in(charts) == {"line(s) that name no patient in the table": [2]}


@pytest.mark.parametrize("spelt", ["3. 4. 2012", "3 4 2012", "3,4,2012", ".3.4.12"])
def test_no_date_is_left_for_another_patients_to_decide(files, spelt):
    with pytest.raises(FedveilError, match="date_order"):
        files.charts(f"id;age;first_seen\n1;50;{spelt}\n")


def test_a_point_that_may_mark_thousands_is_pointed_out_and_the_setting_decides(files):
    table = "id;hba1c;uacr\n1;7,5;1.250\n2;8;1 250,5\n"
    unset = files.charts(f"{table}3;8;1.250\n")
    np.testing.assert_array_equal(values_of(unset, "uacr"), [np.nan, 1250.5, 1.25])
    assert "1.250 may mean 1250" in unset.findings.warnings()[0]
    assert "could mark decimals or thousands; set decimal_comma" in unset.findings.warnings()[1]
    assert values_of(files.charts(table, decimal_comma=True), "uacr") == [1250, 1250.5]


def test_a_spreadsheets_day_number_can_be_a_birth_before_1954(files):
    assert files.cases("id,index_date,birth_date,bmi\n1,44025,17868,30\n").value("age")[0] == 71


def test_a_first_row_that_is_taken_for_the_header_is_not_shown(files):
    for table, keys in (("m1,Jane Doe,1961-03-04,insulin\n", {}), (CLEAN, {"labs": "m1,Jane Doe,2020-01-01,8.1\n"})):
        with pytest.raises(FedveilError, match="--header") as caught:
            files.charts(table, **keys)
        assert "Jane" not in str(caught.value)


def test_a_bound_falls_in_the_category_that_it_means(files):
    charts = files.charts("id,uacr,egfr\n1,>300,<60\n2,<30,<15\n3,>=30,>90\n")
    assert list(map(kidney.a_stage, values_of(charts, "uacr"))) == ["A3", "A1", "A2"]
    assert list(map(kidney.g_stage, values_of(charts, "egfr"))) == ["G3a", "G5", "G1"]


def test_a_code_that_implies_a_unit_needs_none_beside_it(files):
    cases = files.cases(
        "id,index_date\n1,2020-06-01\n",
        labs="id,date,loinc,value,unit\n1,2020-05-01,59261-8,20,\n1,2020-05-01,14937-7,8,\n",
    )
    assert [cases.value("hba1c")[0], cases.value("bun")[0]] == pytest.approx([3.98, 22.41], abs=0.01)


def test_rows_whose_id_says_that_it_is_missing_are_no_patient(files):
    charts = files.charts("id,age\nNA,50\n1,60\nNULL,70\n")
    assert (charts.ids, [each.positions for each in charts.findings.problems]) == (["1"], [[1, 3]])


def test_a_unit_or_a_sign_in_a_column_of_its_own_is_read_or_asked_about(files):
    for header in ("uacr_uom", "Unit ACR"):
        assert values_of(files.charts(f"id,uacr,{header}\n1,5,mg/mmol\n"), "uacr") == [pytest.approx(44.2)]
    assert "'uacr_operator' is not read" in files.charts("id,uacr,uacr_operator\n1,30,<\n").findings.doubts()[0]

    def with_labs(unit):
        rows = "1,0,9318-7,EQ,5,mg/mmol\n1,-1,9318-7,LT,30,mg/g\n1,-2,9318-7,<,<20,mg/g\n1,-3,9318-7,,8,mg/g\n"
        labs = files.write("labs.csv", f"id,days,loinc,result_modifier,result,{unit}\n{rows}")
        return files.charts("id,age\n1,50\n", labs={"path": labs})

    np.testing.assert_allclose(with_labs("RESULT_UNIT").measurements.content, [44.2, 15, 10, 8])
    assert "labs.unit=HEADER" in with_labs("reported_units").findings.doubts()[0]
