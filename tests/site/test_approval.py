"""What waits for the operator, what a standing approval covers, and which models a site takes."""

from datetime import UTC, date, datetime, timedelta

import pytest

from fedveil import config
from fedveil.errors import FedveilError
from fedveil.job.recurrence import is_later_run, next_run
from fedveil.wire.site_pb2 import AWAITING_APPROVAL, Finish, Join, Request
from fedveil_client.ledger.audit_log import AuditLog
from fedveil_client.reporting.page import render_report
from fedveil_client.reporting.statement import Statement
from fedveil_client.serving.registry import ModelRegistry
from fedveil_client.settings import Policy
from support.jobs import small_job
from support.models import NO_NOISE, command
from support.scripted_server import JOB_ID, ScriptedServer, model

FIRST = "f0000000"


def weekly(weeks=0, **changes):
    start = date(2024, 1, 1) + timedelta(weeks=weeks)
    period = {"start": str(start), "end": str(start + timedelta(14))}
    sections = {"recur": {"every": "week", "until": "2024-03-01"}, "task": period}
    return small_job(**changes | {name: keys | changes.get(name, {}) for name, keys in sections.items()})


class Site:
    def __init__(self, federation):
        self.federation, self.state, self.offers = federation, federation.folder / "a/state", 0
        self.restart()

    def restart(self, **policy):
        self.federation.restart_site("a", policy={"require_approval": True} | policy)

    def joins(self, job, job_id=None):
        self.offers += 1
        join = Join(job_id=job_id or f"{self.offers:08}", job_json=job.to_json())
        reply = self.federation.ask("a", Request(join=join))
        assert reply.refusal in (0, AWAITING_APPROVAL)
        return reply.HasField("joined")

    def keeps_model_of(self, job, job_id, value=0):
        finish = Finish(job_id=job_id, job_json=job.to_json(), model=model(value))
        assert self.federation.ask("a", Request(finish=finish)).HasField("finished")
        return job_id in ModelRegistry(self.state).received()

    def approve(self, *arguments):
        return command("site", "approve", *arguments, "--config", self.state.parent / "site.toml")

    def details(self, kind, key):
        return [entry.detail.get(key) for entry in AuditLog(self.state).read_new() if entry.kind == kind]

    def report(self):
        return render_report(Statement(self.state), datetime.now(UTC))


@pytest.fixture
def site(federation):
    return Site(federation)


@pytest.fixture
def with_series(site):
    assert not site.joins(weekly(), FIRST)
    assert "add --series" in site.approve()
    site.approve(FIRST, "--series")
    assert site.joins(weekly(), FIRST)
    return site


def test_approval_is_on_unless_the_settings_say_otherwise(federation):
    assert config.read_toml(federation.folder / "a/site.toml")["policy"] == {"require_approval": False}
    (federation.folder / "a/site.toml").write_text(
        (federation.folder / "a/site.toml").read_text().replace("require_approval = false", "")
    )
    federation.restart_site("a")
    record = federation.run(small_job())
    assert not federation.history_of("a").jobs[record.id].charges
    assert not ModelRegistry(federation.folder / "a/state").received()


@pytest.mark.parametrize(
    ("privacy", "is_covered"),
    [
        ({"epsilon": 2.0}, True),
        ({"epsilon": 2.01}, False),
        ({"epsilon": 2.0, "delta": 1e-3}, False),
        ({"epsilon": 1.0, "delta": 1e-5}, True),
        (NO_NOISE, False),
    ],
    ids=str,
)
def test_a_standing_approval_covers_noised_jobs_up_to_its_epsilon(site, privacy, is_covered):
    site.restart(approve_up_to_epsilon=2.0, allow_without_noise=True)
    assert site.joins(small_job(privacy=privacy)) == is_covered
    assert site.details("approve", "standing") == ["jobs up to epsilon 2"] * is_covered
    assert ("standing approval of jobs up to epsilon 2" in site.report()) == is_covered


def test_a_limit_that_would_limit_nothing_is_refused():
    with pytest.raises(FedveilError, match="limits nothing"):
        config.check(Policy, {"require_approval": False, "approve_up_to_epsilon": 1.0}, "The settings")


def test_a_series_covers_each_later_run_once_also_after_a_restart(with_series):
    site = with_series
    site.restart()
    assert site.joins(next_run(weekly()))
    assert site.joins(weekly(4))
    assert not site.joins(weekly(4))
    assert not site.joins(weekly())
    assert site.details("approve", "standing") == [None, *[f"the series of job {FIRST}"] * 2]
    assert site.report().count(f"standing approval of the series of job {FIRST}") == 2


def test_a_series_covers_nothing_else_that_the_server_changes(with_series):
    others = [
        weekly(-1),
        weekly(1, name="another"),
        weekly(1, privacy={"epsilon": 2.0}),
        weekly(1, training={"seed": 1}),
        weekly(1, federation={"work_seconds": 5}),
        weekly(1, recur={"until": "2025-01-01"}),
        weekly(1, task={"end": "2024-01-29"}),
        weekly(1, task={"start": "2024-01-09", "end": "2024-01-23"}),
        weekly(7),
    ]
    assert [with_series.joins(job) for job in others] == [False] * len(others)


def test_a_series_covers_no_run_before_it_is_due(site):
    site.restart(allow_future_days=True)
    endless = {"until": "2150-01-01"}
    site.joins(weekly(recur=endless), FIRST)
    site.approve(FIRST, "--series")
    assert not site.joins(weekly(6000, recur=endless))
    assert site.joins(weekly(10, recur=endless))


def test_a_declined_run_does_not_come_back_under_another_id(with_series):
    assert with_series.joins(weekly(1), JOB_ID)
    with_series.approve(JOB_ID, "--decline")
    assert not with_series.joins(weekly(1))


def test_a_series_is_withdrawn_by_any_of_its_runs(with_series):
    site = with_series
    assert site.joins(weekly(1), JOB_ID)
    assert f"later runs of job {FIRST}" in site.approve()
    site.approve(JOB_ID, "--withdraw")
    assert not site.joins(weekly(2))
    assert "withdrawn" in site.report()
    with pytest.raises(FedveilError, match="in no approved series"):
        site.approve(FIRST, "--withdraw")


def test_a_job_that_does_not_recur_has_no_series(site):
    site.joins(small_job(), JOB_ID)
    with pytest.raises(FedveilError, match="does not recur"):
        site.approve(JOB_ID, "--series")
    assert not site.joins(small_job(), JOB_ID)


@pytest.mark.parametrize("every", ["day", "week", "month"])
def test_every_run_that_the_server_queues_is_a_later_run(every):
    first = run = small_job(recur={"every": every})
    for _ in range(30):
        run = next_run(run)
        assert is_later_run(run, first)
        assert not is_later_run(first, run)


def test_an_offer_that_nobody_approved_leaves_the_running_job_as_it_is(site, federation):
    site.joins(small_job(), JOB_ID)
    site.approve(JOB_ID)
    assert not site.joins(small_job(name="before"))
    server = ScriptedServer(federation.folder, federation.ask)
    server.offer()
    assert not site.joins(small_job(name="meanwhile"))
    assert not site.joins(small_job(name="again"))
    assert server.honest_sum() == 4
    assert [job.terms.name for job in federation.history_of("a").jobs.values() if job.is_waiting] == ["again"]


@pytest.mark.parametrize("was_offered", [False, True])
def test_a_model_of_a_job_that_was_never_approved_is_dropped_and_logged_once(site, was_offered):
    if was_offered:
        site.joins(small_job(), JOB_ID)
    assert not site.keeps_model_of(small_job(), JOB_ID)
    assert not site.keeps_model_of(small_job(), JOB_ID)
    assert site.details("model", "outcome") == ["dropped"]
    assert "Not kept" in site.report()


def test_each_model_of_an_approved_job_is_logged(site):
    site.joins(small_job(), JOB_ID)
    site.approve(JOB_ID)
    for value in (0, 0, 1):
        assert site.keeps_model_of(small_job(), JOB_ID, value)
    assert site.details("model", "outcome") == ["kept", "dropped"]
    assert ModelRegistry(site.state).candidates() == [JOB_ID]


def test_a_site_that_was_away_takes_the_models_that_its_standing_approvals_cover(with_series):
    assert with_series.keeps_model_of(weekly(2), "00000002")
    assert not with_series.keeps_model_of(weekly(3, name="another"), "00000003")
    assert f"standing approval of the series of job {FIRST}" in with_series.details("model", "why")[0]
