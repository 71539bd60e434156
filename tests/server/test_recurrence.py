"""Jobs that recur over a rolling period."""

from datetime import UTC, date, datetime, timedelta

import pytest

from fedveil.errors import FedveilError
from fedveil.job import Job
from fedveil.job.planning import plan_for
from fedveil.job.recurrence import next_run
from fedveil_cli.views.plan import describe_plan
from fedveil_client.ledger.audit_log import AuditLog
from fedveil_client.ledger.ledger import Ledger
from fedveil_client.ledger.terms import Cap
from fedveil_server.store import State
from support.jobs import small_job
from support.ledgers import most_committed, spend_all

FIRST_WEEK = {"start": "2024-01-01", "end": "2024-01-08"}


def periods(federation):
    jobs = [(Job.from_json(record.job_json).task, record.state) for record in federation.store.jobs()]
    return [(str(task.start), str(task.end), state) for task, state in jobs]


def test_each_run_is_a_job_of_its_own_and_new_days_bring_new_budget(federation):
    for site in federation.handlers:
        federation.restart_site(site, dataset={"epsilon_cap": 3.1})
    federation.run(small_job(task=FIRST_WEEK, recur={"every": "week", "until": "2024-01-21"}))
    federation.restart_server()
    federation.queue.run_next()
    assert periods(federation) == [("2024-01-01", "2024-01-08", "finished"), ("2024-01-08", "2024-01-15", "finished")]
    first, second = federation.store.jobs()
    assert f"the next run is job {second.id}" in federation.store.recent_events(first.id)[-1]
    assert len(list((federation.folder / "a/state/models").glob("*.safetensors"))) == 2


def test_a_run_waits_until_its_period_is_over_and_holds_up_no_other_job(federation):
    today = datetime.now(UTC).date()
    period = {"start": str(today), "end": str(today + timedelta(7))}
    waiting = federation.queue.submit(small_job(task=period, recur={"every": "week", "wait_hours": 30}))
    assert federation.run(small_job()).state == State.FINISHED
    due = datetime.fromisoformat(f"{today + timedelta(8)}T06:00Z")
    assert federation.store.due_jobs(due - timedelta(seconds=1)) == []
    assert federation.store.due_jobs(due)[0].id == waiting.id


def test_a_failed_run_recurs_and_a_cancelled_one_does_not(federation):
    federation.run(small_job(task=FIRST_WEEK, privacy={"epsilon": 50.0}, recur={"every": "month"}))
    _, second = federation.store.jobs()

    def cancel(site, request):
        if not federation.store.get(second.id).is_over:
            federation.queue.cancel(second.id)
        return request

    federation.on_request = cancel
    federation.queue.run_next()
    assert periods(federation) == [("2024-01-01", "2024-01-08", "failed"), ("2024-02-01", "2024-02-08", "cancelled")]


def test_months_cross_the_year_and_need_a_day_that_every_month_has(federation):
    task = next_run(small_job(task={"start": "2023-11-01", "end": "2023-12-01"}, recur={"every": "month"})).task
    assert (task.start, task.end) == (date(2023, 12, 1), date(2024, 1, 1))
    with pytest.raises(FedveilError, match="not every month has a day 31"):
        federation.queue.submit(small_job(task={"end": "2024-01-31"}, recur={"every": "month"}))


def test_the_plan_foretells_what_a_rolling_period_costs_a_day(tmp_path):
    keys = {"training": {"rounds": 2}, "recur": {"every": "week"}}
    job = small_job(task={"end": "2024-02-05"}, **keys)
    foretold = describe_plan(job)["recurring"]
    assert foretold["most_trainings_of_a_day"] == 4
    assert foretold["epsilon_of_a_day"] > 1.5 * plan_for(job).epsilon

    AuditLog.create(tmp_path / "state")
    ledger, cap = (
        Ledger(tmp_path / "state"),
        Cap(dataset="trips", epsilon=1.01 * foretold["epsilon_of_a_day"], delta=1e-6),
    )
    for number in range(8):
        spend_all(ledger, f"run-{number}", cap, task={"start": str(job.task.start), "end": str(job.task.end)}, **keys)
        job = next_run(job)
    assert most_committed(ledger, cap) == pytest.approx(foretold["epsilon_of_a_day"], rel=0.01)
