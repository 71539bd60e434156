"""OMOP's concepts, operators and files."""

import errno
import shutil
import tempfile

import duckdb
import numpy as np
import pytest

from fedveil.errors import FedveilError
from fedveil_tasks.nephropathy import kidney
from fedveil_tasks.nephropathy.reading.units import Units
from fedveil_tasks.nephropathy.reading.vocabulary import System, Vocabulary, standards
from support.hospital import kidney_job

MEASUREMENT = (
    "person_id,measurement_date,measurement_concept_id,operator_concept_id,value_as_number,unit_concept_id,"
    "unit_source_value,value_source_value"
)


@pytest.fixture
def read(files):
    def read(people, tables, **keys):
        rows = "".join(f"{number},8532,1950\n" for number in range(1, people + 1))
        for name, text in {"person.csv": f"person_id,gender_concept_id,year_of_birth\n{rows}", **tables}.items():
            (files.folder / "cdm" / name).parent.mkdir(parents=True, exist_ok=True)
            files.write(f"cdm/{name}", text)
        return files.cases(files.folder / "cdm", are_predicted=True, **keys)

    return read


def measured(*rows, first=1):
    return "\n".join([MEASUREMENT, *(f"{number},2022-06-01,{row}" for number, row in enumerate(rows, start=first))])


def test_units_and_operators_need_no_concept_table(read):
    rows = {
        "3034485,,5,44777612,,": (44.2, "A2"),
        "3034485,,5,2000000001,mg/mmol,": (44.2, "A2"),
        "3034485,,5,2000000001,,": (np.nan, None),
        "3034485,NULL,5,0,NULL,": (5, "A1"),
        "3034485,4172704,300,8723,,": (300, "A3"),
        "3034485,4171755,300,8723,,": (300, "A2"),
        "3034485,4171756,30,8723,,": (15, "A1"),
        "3034485,4171754,30,8723,,": (np.nan, None),
        "3034485,,30,8723,,<30": (15, "A1"),
        "3034485,999,30,8723,,": (np.nan, None),
        "2000000002,,30,8723,,": (np.nan, None),
    }
    cases = read(len(rows), {"measurement.csv": measured(*rows)})
    np.testing.assert_allclose(cases.value("uacr"), [value for value, _ in rows.values()], rtol=1e-6)
    assert list(map(kidney.a_stage, cases.value("uacr"))) == [stage for _, stage in rows.values()]
    lacking = [each for each in cases.charts.findings.problems if "no CONCEPT table" in each.what]
    assert [(each.where, each.positions) for each in lacking] == [("OMOP MEASUREMENT", [11]), ("OMOP MEASUREMENT", [3])]
    assert np.isnan(cases.value("hypertension")).all()


def test_a_number_has_a_decimal_point_whatever_the_sites_tables_have(read):
    cases = read(1, {"measurement.csv": measured("3016723,,1.125,8840,,")}, decimal_comma=True)
    assert cases.value("creatinine")[0] == 1.125


def test_a_diagnosis_counts_by_its_concept_its_source_or_as_history(read):
    concepts = "concept_id\tconcept_name\tvocabulary_id\tconcept_code\n"
    concepts += '1\t"Odd" gout\tSNOMED\t90560007\n2\tHeart failure\tICD10CM\tI50.9\n3\tA 4" drug\tRxNorm\t84114007\n'
    rows = ["316139,,", "1,,", "0,2,", "0,,428.0", "77,,", "0,,HF", "3,,"]
    conditions = (
        "person_id,condition_start_date,condition_concept_id,condition_source_concept_id,condition_source_value\n"
    )
    conditions += "".join(f"{number},2020-01-01,{row}\n" for number, row in enumerate(rows, start=1))
    history = "person_id,observation_date,observation_concept_id,value_as_concept_id\n8,2020-01-01,1340204,316139\n"
    cases = read(9, {"CONCEPT.csv": concepts, "condition_occurrence.csv": conditions, "observation.csv": history})
    np.testing.assert_array_equal(cases.value("heart_failure"), [1, 0, 1, 1, np.nan, np.nan, np.nan, 1, 0])


def test_a_table_may_come_in_parts_and_a_file_that_is_not_read_is_counted(files, read):
    names = [
        "MEASUREMENT_000.csv",
        "measurement-00001-of-00009",
        "cdm.measurement.part2.csv",
        "measurement/part-0-ab.csv",
    ]
    tables = {
        name: measured(f"3004410,,{number + 5},8554,,", first=number) for number, name in enumerate(names, start=1)
    }
    others = {"measurement/_SUCCESS": "", "measurement_9.csv": "", "measurement_old.csv": "x", "note_nlp.csv": "x"}
    (files.folder / "cdm/measurement.parquet").mkdir(parents=True)
    last = duckdb.read_csv(str(files.write("last.csv", measured("3004410,,10,8554,,", first=5))))
    last.write_parquet(str(files.folder / "cdm/measurement.parquet/part-0.snappy.parquet"))
    cases = read(5, tables | others)
    zipped = files.cases(
        files.folder / shutil.make_archive(files.folder / "a", "zip", files.folder, "cdm"), are_predicted=True
    )
    for each in (cases, zipped):
        findings = each.charts.findings
        assert each.value("hba1c").tolist() == [6, 7, 8, 9, 10]
        assert [each.count for each in (*findings.problems, *findings.passed_over)] == [1, 1]


def test_a_message_names_the_export_and_not_its_temporary_copy(files, read):
    with pytest.raises(FedveilError, match=f"^{files.folder}/cdm/note_1.csv has no note_date column"):
        read(1, {"note_1.csv": "person_id,note_text\n1,calm\n"})


def test_a_full_temporary_folder_is_named(files, read, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    read(1, {})
    archive = files.folder / shutil.make_archive(files.folder / "a", "zip", files.folder / "cdm")
    monkeypatch.setattr(shutil, "copyfileobj", fail)
    with pytest.raises(FedveilError, match=f"temporary folder {tempfile.gettempdir()} has no room"):
        files.charts(archive)


def test_every_concept_that_ships_means_something_in_the_shipped_catalogue():
    catalogue, concepts = kidney_job().task.definitions, standards().omop
    vocabulary = Vocabulary(catalogue, {}, all_diagnoses_mapped=False)
    units = [Units(feature) for feature in catalogue.features.values() if feature.unit]
    assert [code for code in concepts["LOINC"].values() if not vocabulary.test(code)] == []
    assert [code for code in concepts["UCUM"].values() if not any(each.find(code) for each in units)] == []
    idle = [
        code for code in concepts["SNOMED"].values() if not vocabulary.diagnose([(System.SNOMED, code)], "").present
    ]
    assert set(idle) <= set(standards().tests["smoking"].answers["current"])


def test_every_code_that_ships_has_its_check_digit():
    def luhn(digits):
        return -sum(sum(divmod(int(d) * (2 - n % 2), 10)) for n, d in enumerate(digits[::-1])) % 10

    codes = [code for test in standards().tests.values() for code in test.codes]
    assert [code for code in codes if luhn(code[:-2]) != int(code[-1])] == []


def test_a_limit_counts_wherever_its_sign_and_its_number_stand(read):
    rows = {
        "3034485,4171756,,8723,,30": "A1",
        "3034485,4172703,30,8723,,<30": "A1",
        "3034485,4172704,,8723,,>300": "A3",
        "3034485,4172703,,8723,,30": "A2",
        "3034485,,30,0,,": "A2",
    }
    observed = "person_id,observation_date,observation_concept_id,value_as_number,value_as_string\n"
    cases = read(6, {"measurement.csv": measured(*rows), "observation.csv": f"{observed}6,2022-06-01,3034485,30,<30"})
    assert list(map(kidney.a_stage, cases.value("uacr"))) == [*rows.values(), "A1"]
    assert [each.positions for each in cases.charts.findings.problems if "not mapped" in each.what] == [[5]]


def test_a_past_illness_counts_in_each_form_and_a_preliminary_one_does_not(read):
    observed = ["4214956,4329847", "4163874,", "4163874,4188539", "4163874,4188540", "4167217,4329847"]
    tables = {
        "observation.csv": "person_id,observation_date,observation_concept_id,value_as_concept_id\n"
        + "".join(f"{number},2020-01-01,{row}\n" for number, row in enumerate(observed, start=1)),
        "condition_occurrence.csv": "person_id,condition_start_date,condition_concept_id,condition_status_concept_id\n"
        "6,2020-01-01,4329847,32899\n7,2020-01-01,4329847,32893\n",
    }
    assert read(7, tables).value("heart_attack").tolist() == [1, 1, 1, 0, 0, 0, 1]
