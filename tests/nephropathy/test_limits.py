"""No patient can make a job fail, or take more than a bounded share of its reading."""

import unicodedata

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fedveil.errors import FedveilError
from fedveil_tasks.nephropathy import limits, text
from fedveil_tasks.nephropathy.reading import patient_table
from fedveil_tasks.nephropathy.reading.format import ClinicalFormat
from fedveil_tasks.nephropathy.reading.hospital import read_charts
from support.exports import hospital
from support.hospital import examples_in, kidney_job, problems_in

WHY = "past a job's limit for one patient"


@pytest.mark.parametrize(("limit", "value"), [("MAX_VISITS_IN_A_JOB", 2), ("MAX_MATCHES", 6)])
def test_a_job_takes_a_patients_latest_visits_and_all_of_the_others(files, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    rows = ["a,1,2021-01-01,61", "a,1,2019-01-01,59", "b,0,2018-01-01,30", "a,1,2020-01-01,60", "b,0,2019-01-01,31"]
    labs = "id,date,code,value\n" + "a,2018-01-01,hba1c,7\n" * 3
    charts = files.charts("\n".join(["id,dkd,index_date,age", *rows]), labs=labs)
    assert examples_in(charts, kidney_job().task).visits_of.tolist() == [2, 2]
    assert problems_in(charts) == {f"row(s) {WHY}": [2]}


def test_and_their_latest_notes(files, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHARACTERS", 450)
    notes = ["a,2020-03-01,cough", "a,2020-01-01,fever", "a,2020-02-01,rash", "b,2020-01-01,fever"]
    table = "id,dkd,index_date\na,1,2021-01-01\nb,0,2021-01-01"
    charts = files.charts(table, notes="\n".join(["id,date,text", *notes]))
    bags = examples_in(charts, kidney_job(task={"features": [], "text": {}}).task).inputs.held[:, 1:]
    expected = [sorted(text.buckets_of(words, 256)) for words in (["cough", "rash"], ["fever"])]
    assert [np.flatnonzero(bag).tolist() for bag in bags] == expected
    assert problems_in(charts) == {f"note(s) {WHY}": [2]}


@given(
    st.lists(
        st.tuples(st.sampled_from(["&#", "&#x", "<a", "1", "\u0f73", "\u2473", " "]) | st.text(), st.integers(1, 5000))
    )
)
@example([("&#", 1), ("1", 4301)])
@example([("a", 1), ("\u0f73", 5000)])
def test_no_note_fails_or_is_normalised_in_a_long_run(parts):
    runs, honest = [0], unicodedata.normalize
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            unicodedata, "normalize", lambda *given: runs.extend(map(len, given[1].split())) or honest(*given)
        )
        text.words_of("".join(part * times for part, times in parts))
    assert max(runs) <= 256


def test_one_patients_rows_cannot_take_a_table_past_its_limit(files, monkeypatch):
    monkeypatch.setattr(patient_table, "MAX_VISITS_OF_ONE", 2)

    def read(ids):
        source = hospital(files.write("patients.csv", "id,age\n" + "".join(f"p{each},50\n" for each in ids)))
        return read_charts(source.path, source, source.definitions, most_rows=5)

    assert (read([1, 2, *[3] * 50]).visits.patient >= 0).sum() == 4
    with pytest.raises(FedveilError, match="limit of 5 rows"):
        read(range(6))


def test_a_file_that_one_patient_fills_is_refused_to_a_person_and_read_by_a_site(files, monkeypatch):
    monkeypatch.setattr(patient_table, "MAX_VISITS_OF_ONE", 2)
    monkeypatch.setattr("fedveil.tables.limits._SHEET_ROWS", 0)
    source = hospital(files.write("patients.csv", "id,age\n" + "p1,50\n" * 50))
    (problem,) = read_charts(source.path, source, source.definitions, most_rows=5).findings.problems
    assert (problem.count, problem.positions) == (48, [3, 4, 5, 6, 7])
    with pytest.raises(FedveilError, match="limit of 5 rows"):
        read_charts(source.path, ClinicalFormat(), source.definitions, most_rows=5)
