"""A record is charged by every job that reads it, and by no other."""

import json
from collections import Counter
from datetime import date, timedelta
from importlib.metadata import EntryPoint

import dp_accounting
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedveil.job import Job
from fedveil.job.planning import plan_for
from fedveil.plugin import cohorts, discovery
from fedveil.privacy.sensitivity import Days
from fedveil.wire import site_pb2
from fedveil_client.ledger import budget
from fedveil_client.ledger.audit_log import AuditLog
from fedveil_client.ledger.ledger import Ledger
from fedveil_client.ledger.terms import Cap
from fedveil_client.refusal import Refused
from fedveil_server.store import State
from fedveil_tasks.taxi.trips import write_trips
from support.federation import SITES
from support.jobs import job_table, small_city, small_job
from support.ledgers import CAP, code_of, most_committed, spend_all, terms_of

TIGHT = Cap(dataset="trips", epsilon=3.0, delta=1e-6)


def month(number):
    return {"start": f"2024-{number:02}-01", "end": f"2024-{number + 1:02}-01"}


def test_each_new_month_has_the_whole_cap_whatever_the_jobs_before_it_were_like(folder):
    ledger = Ledger(folder)
    for number in range(1, 12):
        training = {"rounds": number, "sample_rate": 0.5 / number**3}
        spend_all(ledger, f"month {number}", TIGHT, task=month(number), training=training)
    assert len({job.terms.order for job in ledger.history.jobs.values()}) > 1
    assert 2.9 < most_committed(ledger, TIGHT) <= 3
    one_day_back = terms_of(TIGHT, task={"start": "2024-11-20", "end": "2024-12-30"})
    assert code_of(lambda: ledger.admit("again", one_day_back, TIGHT)) == site_pb2.CAP_EXCEEDED


def test_training_and_evaluation_are_charged_to_their_own_days(folder):
    ledger = Ledger(folder)
    spend_all(ledger, "one", task={"start": "2024-01-01", "end": "2024-04-10", "lags": [24, 48]})
    training, evaluation = budget.periods(ledger.history, CAP)
    # Of 100 days, 64 train. The last 20 are evaluated, and their lags read two more.
    assert training.days == Days(date(2024, 1, 1), date(2024, 1, 1) + timedelta(64))
    assert evaluation.days == Days(date(2024, 1, 1) + timedelta(78), date(2024, 4, 10))
    job = ledger.history.jobs["one"]
    order = job.terms.order
    for period, charges in ((evaluation, {"evaluation": 1}), (training, job.charges - Counter(evaluation=1))):
        cost = job.terms.cost(charges)[job.terms.orders.index(order)]
        assert period.spent == pytest.approx(dp_accounting.rdp.compute_epsilon([order], [cost], CAP.delta)[0])
    assert training.room < 4 < 4.9 < evaluation.room


def test_the_room_shown_is_about_the_largest_job_that_fits(folder):
    ledger = Ledger(folder)
    spend_all(ledger, "one")
    room = budget.periods(ledger.history, CAP)[0].room
    too_large = terms_of(privacy={"epsilon": 1.05 * room})
    assert code_of(lambda: ledger.admit("two", too_large, CAP)) == site_pb2.CAP_EXCEEDED
    spend_all(ledger, "two", privacy={"epsilon": 0.95 * room})


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(5, 30), st.sampled_from([1.0, 2.0, 3.5])), max_size=8))
def test_no_day_passes_the_cap_by_an_independent_count(tmp_path_factory, offers):
    folder = tmp_path_factory.mktemp("ledger")
    AuditLog.create(folder)
    ledger, origin, read = Ledger(folder), date(2024, 1, 1), []
    for number, (first, length, epsilon) in enumerate(offers):
        period = {"start": str(origin + timedelta(first)), "end": str(origin + timedelta(first + length))}
        sections = {"task": period, "privacy": {"epsilon": epsilon}, "training": {"rounds": 2, "sample_rate": 1.0}}
        try:
            spend_all(ledger, str(number), **sections)
        except Refused:
            continue
        read.append((first, length, plan_for(small_job(**sections))))

    shown = budget.periods(ledger.history, CAP)
    for day in range(61):
        # Without sampling every release is a plain Gaussian, which dp-accounting composes by itself.
        oracle = dp_accounting.rdp.RdpAccountant()
        for first, length, plan in read:
            if 0 <= day - first < length * 24 * 64 // 100 / 24:
                steps = plan.max_rounds * plan.round.steps
                oracle.compose(dp_accounting.GaussianDpEvent(plan.round.noise_multiplier / 2), steps)
                for release in plan.statistics:
                    oracle.compose(dp_accounting.GaussianDpEvent(release.sigma / release.sensitivity))
            if length * 24 * 80 // 100 // 24 <= day - first < length:
                oracle.compose(dp_accounting.GaussianDpEvent(plan.evaluation.sigma / plan.evaluation.sensitivity))
        spent = sum(period.spent for period in shown if period.days.first <= origin + timedelta(day) < period.days.end)
        assert oracle.get_epsilon(1e-6) - 0.02 <= spent <= CAP.epsilon
        assert (spent == 0) == (oracle.get_epsilon(1e-6) == 0)


def test_a_job_in_another_time_zone_is_charged_to_the_days_on_either_side(federation):
    record = federation.run(small_job(task={"timezone": "Pacific/Kiritimati"}))
    reach = federation.history_of("a").jobs[record.id].terms.reach
    assert (reach.training[0].first, reach.end) == (date(2023, 12, 30), date(2024, 1, 17))


def test_a_new_export_brings_no_new_budget(federation):
    federation.restart_site("a", dataset={"epsilon_cap": 3.0})
    federation.run(small_job())
    trips = small_city()["generated-1"]
    write_trips(federation.folder / "a/again.parquet", trips.select(np.arange(len(trips))[:10:-1]))
    federation.restart_site("a", dataset={"epsilon_cap": 3.0, "path": "again.parquet"})
    assert federation.store.declined(federation.run(small_job()).id) == {"a": site_pb2.CAP_EXCEEDED}


def test_patients_are_charged_by_the_cohorts_that_a_job_names(federation, monkeypatch):
    monkeypatch.setitem(
        discovery.installed(), "patients", [EntryPoint("patients", "support.patients:PatientSpec", discovery.GROUP)]
    )
    for site in SITES:
        source = {"task": "patients", "path": "none", "epsilon_cap": 3.0, "delta": 1e-6}
        federation.restart_site(site, also={"clinic": source})

    def run(*names):
        table = job_table() | {"task": {"kind": "patients", "cohorts": names}}
        return federation.run(Job.from_json(json.dumps(table)))

    first = run("2018", "2019-Q2")
    assert (first.state, first.unit) == (State.FINISHED, "patient")
    assert first.summary[0] == pytest.approx(4 * 0.8 * (365 + 91), abs=100)
    assert "CAP_EXCEEDED" in run("2019-06").detail
    assert run("2019-Q1", "2019-07").state == State.FINISHED
    assert federation.run(small_job()).state == State.FINISHED


@pytest.mark.parametrize(
    ("name", "days"),
    [
        ("2019", "2019-01-01 to 2019-12-31"),
        ("2019-q4", "2019-10-01 to 2019-12-31"),
        ("2020-02", "2020-02-01 to 2020-02-29"),
    ],
)
def test_cohorts(name, days):
    assert str(cohorts.days_of(name)) == days


@pytest.mark.parametrize("name", ["19", "2019-13", "2019-Q5", "2019-6-1", "0000"])
def test_what_is_no_cohort(name):
    with pytest.raises(ValueError, match="a year, a quarter or a month"):
        cohorts.days_of(name)
