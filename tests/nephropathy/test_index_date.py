"""Only what was known at the index date is an input."""

import numpy as np
import pytest
import torch

from fedveil.errors import FedveilError
from fedveil_tasks.nephropathy.simulated import write_cohort
from support.hospital import EVERY_MODALITY, examples_in, kidney_job, problems_in

LABS = "id,date,code,value\n" + "".join(
    f"1,{day},bun,{value}\n"
    for day, value in [
        ("2015-01-01", 10),
        ("2020-01-01", 20),
        ("2020-06-01", 28),
        ("2020-06-01", 32),
        ("2020-06-02", 99),
    ]
)


def test_each_visit_sees_the_latest_value_up_to_its_own_day(files):
    visits = "id,index_date,bun\n1,2020-06-01,\n1,2020-05-31,\n1,2019-01-01,\n1,2021-01-01,15\n2,2021-01-01,\n1,,\n"
    np.testing.assert_array_equal(files.cases(visits, labs=LABS).value("bun"), [30, 20, np.nan, 15, np.nan, np.nan])


def test_without_an_index_date_a_prediction_is_as_of_now_and_training_sees_no_dated_record(files):
    table = "id,age,dkd\n1,50,1\n"
    assert files.cases(table, labs=LABS, are_predicted=True).value("bun")[0] == 99
    charts, spec = files.charts(table, labs=LABS), kidney_job(task={"features": ["bun"]}).task
    assert examples_in(charts, spec).inputs.held.tolist() == [[0]]
    assert problems_in(charts) == {"row(s) without an index date, whose dated records are left out": [1]}


def test_records_without_dates_need_the_operators_word(files):
    table, labs = "id,index_date,age\n1,2020-01-01,50\n", files.write("undated.csv", "id,code,value\n1,bun,20\n")
    with pytest.raises(FedveilError, match="all_before_index"):
        files.charts(table, labs={"path": labs})
    assert files.cases(table, labs={"path": labs, "all_before_index": True}).value("bun")[0] == 20


def test_a_landmark_ends_every_series_at_once_and_starts_the_clock(files):
    table = "id,event,years_to_event\n1,1,3\n2,1,0.5\n"
    labs = "id,years,bun\n1,0.1,10\n1,0.9,20\n1,1.1,99\n2,0.1,10\n"
    cases = files.cases(table, labs=labs, task={"outputs": ["progression"], "landmark_days": 365.25})
    assert cases.outcomes().tolist() == [[-1, 1, 2], [-1, -1, -1]]
    np.testing.assert_array_equal(cases.series("bun", 4, 92)[0], [20, np.nan, np.nan, 10])
    assert cases.value("bun")[0] == 20


def test_no_record_after_the_index_date_changes_any_input(files):
    spec, keys = kidney_job(task=EVERY_MODALITY).task, write_cohort(files.folder, 20, 0, ["simulated-referral"])
    table = files.folder / keys.pop("path")

    def rows():
        return examples_in(files.charts(table, **keys), spec).inputs[torch.arange(20)]

    def add(day):
        image = next((files.folder / "images").iterdir()).name
        added = {
            "labs": "bun,77,",
            "notes": "dyspnoea palpitations cough",
            "fundus": f"images/{image}",
            "histology": f"images/{image}",
        }
        for name, cells in added.items():
            with (files.folder / keys[name]["path"]).open("a") as file:
                file.writelines(f"s3-{patient:06},{day},{cells}\n" for patient in range(20))

    before = rows()
    add("2020-01-01")
    assert torch.equal(rows(), before)
    add("2018-01-01")
    assert not torch.equal(rows(), before)


def test_a_vague_date_never_makes_a_record_known_too_soon(files):
    visits = "id,index_date,age\n1,2012-07-02,50\n1,2013-01-01,50\n"
    for labs in ("id,date,bun\n1,2012,20\n", "id,days,bun\n1,-5,20\n"):
        np.testing.assert_array_equal(files.cases(visits, labs=labs).value("bun"), [np.nan, 20])


def test_dated_tests_give_an_index_date_that_undated_notes_may_be_later_than(files):
    with pytest.raises(FedveilError, match=r"notes\.all_before_index"):
        files.charts("id,age\n1,50\n", labs="id,date,egfr\n1,2020-01-01,40\n", notes="id,text\n1,tired\n")


def test_many_visits_times_many_notes_have_a_limit_that_keeps_the_latest(files, monkeypatch):
    monkeypatch.setattr("fedveil_tasks.nephropathy.cases.MAX_LINKS_OF_ONE", 4)
    notes = "id,date,text\n" + "".join(
        f"{patient},2020-01-0{day},{patient}{day}\n" for patient in "ab" for day in (1, 3, 2)
    )
    attached = files.cases("id,index_date\na,2020-02-01\na,2020-03-01\nb,2020-02-01\n", notes=notes).notes()
    assert sorted(attached.contents[attached.link_item]) == ["a2", "a2", "a3", "a3", "b1", "b2", "b3"]
