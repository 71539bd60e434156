"""`fedveil task check` passes sound tasks, and finds each way in which one unit can move another."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from fedveil.errors import FedveilError
from fedveil.job import Job
from fedveil.plugin import Query
from fedveil.plugin.table.work import TableWork
from fedveil.simulation.protocol import Split
from fedveil_cli.authoring.check import check_task
from fedveil_cli.task_commands import commands_of
from fedveil_tasks.taxi.trips import write_trips
from support.jobs import small_city, small_job
from support.own_tasks import Plain, install, job_of, people


@pytest.fixture
def check(monkeypatch, tmp_path):
    def run(task, table=None):
        install(monkeypatch, task)
        monkeypatch.setattr("fedveil_cli.authoring.check._SITES_CHECKED", 1)
        (people(90) if table is None else table).to_csv(tmp_path / "table.csv", index=False)
        check_task(job_of(), Split(tmp_path / "table.csv", None, 3, {}))

    return run


def spoilt(spoil):
    """A task on the full contract, whose `read` sees all units at once."""

    class Work(TableWork):
        def read(self, source, workspace):
            spoil(records := super().read(source, workspace))
            return records

    class Spoilt(Plain):
        def build(self):
            return Work(self)

    return Spoilt


def test_a_sound_task_passes(check, capsys):
    check(Plain)
    assert "passed. No person" in capsys.readouterr().out


def test_rows_without_ids_do_not_move_each_other_even_if_they_are_alike(check, capsys):
    class Rows(Plain):
        unit_column = date_column = None

    check(Rows, people(40).assign(day="2020-01-01"))
    assert "passed. No row" in capsys.readouterr().out


def test_it_tells_what_clipping_costs(check, capsys):
    class Tight(Plain):
        def queries(self):
            return {"x": Query(lambda rows: 2, bound=1)}

    check(Tight)
    assert "90 unit(s) exceed the bound of the query x" in capsys.readouterr().out


def test_it_finds_state_that_passes_from_unit_to_unit(check):
    counter = itertools.count()

    class Counting(Plain):
        def features(self, rows):
            return [float(next(counter))]

    with pytest.raises(FedveilError, match="twice changed the training table, the evaluation table"):
        check(Counting)


def test_it_finds_a_report_that_raises(check):
    class Raising(Plain):
        def report(self, sums):
            return {"x": sums["z"].mean}

    with pytest.raises(FedveilError, match="`report` raises KeyError"):
        check(Raising)


def standardise(records):
    features = records.examples.features[0]
    features -= features.mean()


def scale_by_the_largest(records):
    if len(rows := records.contributions["x"]):
        rows[:, 0] *= 1024 / np.abs(rows[:, 0]).max()


def need_a_unit(records):
    records.ids[0]


def tell_the_true_size(records):
    table = records.table
    records.table = lambda *given: replace(table(*given), released_size=len(records.ids))


def keep_the_exact_count(records):
    statistics = records.statistics
    records.statistics = lambda *given: statistics(*given) | {"x": np.array([0.0, len(records.ids)])}


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (standardise, "changed the rows of another in the training table"),
        (scale_by_the_largest, "adds to the statistic x depends on the others"),
        (need_a_unit, "Whether the site answers depends on its records"),
        (tell_the_true_size, "size that the server is told depends on the records"),
        (keep_the_exact_count, "keeps as the statistic x depends on the records"),
    ],
)
def test_it_finds_what_a_task_on_the_full_contract_can_get_wrong(check, spoil, fault):
    with pytest.raises(FedveilError, match=fault):
        check(spoilt(spoil))


@pytest.fixture
def city(tmp_path, monkeypatch):
    monkeypatch.setattr("fedveil_cli.authoring.check._SITES_CHECKED", 1)
    write_trips(tmp_path / "trips.parquet", next(iter(small_city().values())))
    return Split(tmp_path / "trips.parquet", None, 3, {})


def test_a_trip_changes_no_more_rows_than_the_taxi_task_declares(city, capsys):
    check_task(small_job(), city)
    assert "passed. No trip" in capsys.readouterr().out


def test_it_finds_a_unit_that_changes_more_rows_of_a_fixed_table_than_are_declared(city, monkeypatch):
    job = small_job(task={"lags": [1, 2, 3]})
    declared = replace(job.task.sensitivities(), rows_changed=1)
    monkeypatch.setattr(type(job.task), "sensitivities", lambda _: declared)
    with pytest.raises(FedveilError, match=r"more than the 1 row\(s\) declared for the training table"):
        check_task(job, city)


def test_no_patient_moves_another_in_the_nephropathy_task(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fedveil_cli.authoring.check._SITES_CHECKED", 1)
    monkeypatch.setattr("fedveil_tasks.nephropathy.commands.demo._PATIENTS_EACH", 15)
    demo = commands_of("nephropathy").demo()
    check_task(Job.from_file(demo.job_file), demo.write_data(tmp_path))
    assert "passed. No patient" in capsys.readouterr().out
