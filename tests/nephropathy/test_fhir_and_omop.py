import base64
import gzip
import json
import shutil

import numpy as np
import pytest

from fedveil.errors import FedveilError
from support.commands import real_data
from support.hospital import problems_in

TASK = {"text": {}}


def observation(day, code, value, unit, **more):
    return {
        "resourceType": "Observation",
        "subject": {"reference": "Patient/p1"},
        "effectiveDateTime": day,
        "code": {"coding": [{"code": code}]},
        "valueQuantity": {"value": value, "code": unit},
        **more,
    }


def condition(day, code):
    about = {"subject": {"reference": "Patient/p1"}, "code": {"coding": [{"code": code}]}}
    return {"resourceType": "Condition", "onsetDateTime": day, **about}


RESOURCES = [
    {"resourceType": "Patient", "id": "p1", "gender": "female", "birthDate": "1960-05-01"},
    observation("2019-01-10", "4548-4", 64, "mmol/mol"),
    observation("2020-06-01", "2160-0", 1.5, "mg/dL"),
    observation("2020-09-01", "4548-4", 12, "%"),
    condition("2005-01-01", "59621000"),
    condition("2021-01-01", "230690007"),
    {
        "resourceType": "DocumentReference",
        "subject": {"reference": "Patient/p1"},
        "date": "2020-05-01",
        "content": [{"attachment": {"contentType": "text/plain", "data": base64.b64encode(b"No oedema.").decode()}}],
    },
]
VOID = [
    observation("2020-05-01", "4548-4", 5, "%", status="entered-in-error"),
    observation("2020-05-01", "4548-4", 5, "%", issued="2020-07-01T00:00:00Z"),
]
OMOP = {
    "PERSON": "person_id,gender_concept_id,year_of_birth,month_of_birth,day_of_birth\np1,8532,1960,5,1\n",
    "CONCEPT": "concept_id,concept_code\n1,4548-4\n2,2160-0\n3,59621000\n4,230690007\n5,mmol/mol\n",
    "MEASUREMENT": "person_id,measurement_concept_id,measurement_date,value_as_number,unit_concept_id\n"
    "p1,1,2019-01-10,64,5\np1,2,2020-06-01,1.5,\np1,1,2020-09-01,12,0\n",
    "CONDITION_OCCURRENCE": "person_id,condition_concept_id,condition_start_date\np1,3,2005-01-01\np1,4,2021-01-01\n",
    "NOTE": "person_id,note_date,note_text\np1,2020-05-01,No oedema.\n",
}


def bundle(folder):
    entries = [{"resource": each} for each in RESOURCES + VOID]
    (folder / "a.json.gz").write_bytes(gzip.compress(json.dumps({"resourceType": "Bundle", "entry": entries}).encode()))
    return folder / "a.json.gz"


def ndjson(folder):
    for kind in {each["resourceType"] for each in RESOURCES}:
        lines = [json.dumps(each) for each in RESOURCES + VOID if each["resourceType"] == kind]
        (folder / f"{kind}.ndjson").write_text("\n".join(lines))
    return folder


def omop(folder):
    for name, text in OMOP.items():
        (folder / f"{name}.csv").write_text(text)
    return folder


def zipped_omop(folder):
    return folder.with_name(shutil.make_archive(folder, "zip", omop(folder)).rpartition("/")[2])


@pytest.mark.parametrize("write", [bundle, ndjson, omop, zipped_omop])
def test_every_format_gives_the_patient_as_of_the_test_that_defines_the_label(files, write):
    (files.folder / "export").mkdir()
    cases = files.cases(write(files.folder / "export"), task=TASK)
    found = {name: cases.value(name)[0] for name in ("age", "sex", "hba1c", "hypertension", "stroke")}
    assert found == pytest.approx({"age": 60, "sex": 0, "hba1c": 8, "hypertension": 1, "stroke": 0}, abs=0.01)
    assert cases.outcomes()[0, 0] == 1
    assert cases.notes().contents[cases.notes().link_item].tolist() == ["No oedema."]
    assert np.datetime64(int(cases.visits.first_seen[0]), "D") == np.datetime64("2005-01-01")


def test_a_table_can_add_outcomes_and_an_index_date_to_such_records(files):
    table = "id,index_date,event,years_to_event\nP1,2021-06-01,1,2\n"
    cases = files.cases(table, task={"outputs": ["progression"]}, records=bundle(files.folder))
    assert [cases.value("hba1c")[0], cases.value("stroke")[0], *cases.outcomes()[0]] == [12, 1, -1, 1, 2]


def test_a_broken_resource_is_counted_and_takes_no_other_with_it(files):
    (folder := files.folder / "export").mkdir()
    other = {"resourceType": "Patient", "id": "p2", "name": "M\xfcller"}
    lines = [
        json.dumps(other, ensure_ascii=False),
        "{broken",
        '{"resourceType": "Observation"}',
        json.dumps(RESOURCES[1]),
    ]
    (folder / "a.ndjson").write_text("\n".join(lines), encoding="latin-1")
    entries = [7, {"fullUrl": None, "resource": RESOURCES[0]}]
    (folder / "b.json").write_text(json.dumps({"resourceType": "Bundle", "entry": entries}))
    charts = files.charts(folder)
    assert problems_in(charts) == {"that cannot be read": [2, 3, 5]}
    assert (charts.ids, charts.findings.mapped["hba1c"].values) == (["p1", "p2"], 1)


@pytest.mark.parametrize("content", ["[" * 100_000, '{"resourceType": "Bundle", "entry": [', "{}"], ids=range(3))
def test_a_broken_file_in_a_folder_costs_that_file_and_is_not_named(files, content):
    bundle(files.folder)
    before = files.charts(files.folder)
    broken = files.write("jane doe.json", content)
    charts = files.charts(files.folder)
    assert (charts.ids, charts.measurements.content.tolist()) == (before.ids, before.measurements.content.tolist())
    (problem,) = (each for each in charts.findings.problems if "damaged" in each.what)
    assert problem.positions == [2]
    assert "jane" not in str(charts.findings.warnings())
    with pytest.raises(FedveilError, match="FHIR file number 1"):
        files.charts(broken)


@pytest.mark.parametrize(
    ("name", "patients", "creatinines"), [("fhir_r4", 25, 334), ("omop_Synthea27Nj_5.4.zip", 28, 241)]
)
def test_the_public_samples_are_read(files, name, patients, creatinines):
    cases = files.cases(real_data(f"clinical/formats/{name}"), are_predicted=True)
    assert len(cases) == np.isfinite(cases.value("age") + cases.value("sex")).sum() == patients
    assert cases.charts.findings.mapped["creatinine"].values == creatinines
    assert all("out of range" in what for what in problems_in(cases.charts))
