"""Patience, with the real round loop and the real site handlers."""

import dp_accounting
import numpy as np
import pytest

from fedveil.job.planning import plan_for
from fedveil.learning import stopping
from fedveil.learning.stopping import Check
from fedveil.learning.weights import get_weights
from fedveil.models.file import load_model
from fedveil.privacy.accounting import ORDERS
from fedveil.wire import site_pb2
from fedveil.wire.site_pb2 import EVALUATION, VALIDATION
from fedveil_client.ledger import budget
from fedveil_client.ledger.terms import Cap
from fedveil_server.store import State
from support.federation import SITES
from support.jobs import small_job

JOB = small_job(training={"rounds": 9, "patience": 2})


@pytest.fixture
def losses(federation, monkeypatch):
    """Round 2 is the best."""
    by_round = {1: 0.5, 2: 0.3, 3: 0.4, 4: 0.3}
    monkeypatch.setattr(stopping, "mean_loss", lambda _: by_round[federation.openings(VALIDATION)[-1].round])


def assert_ends_with_round_two(federation, record):
    assert (record.state, record.rounds_done) == (State.FINISHED, 4)
    assert "patience ran out after round 4. Its model is that of round 2" in record.detail
    best = next(opening.model.weights for opening in federation.openings(VALIDATION) if opening.round == 2)
    assert federation.openings(EVALUATION)[-1].model.weights == best
    paths = (
        federation.store.files.model(record.id),
        federation.folder / f"a/state/models/{record.id}.safetensors",
    )
    assert [get_weights(load_model(path)).tobytes() for path in paths] == [best, best]


def test_the_job_stops_and_keeps_its_best_model(federation, losses):
    record = federation.run(JOB)
    assert_ends_with_round_two(federation, record)
    history = federation.history_of("a")
    assert history.jobs[record.id].charges["validation"] == 4
    periods = budget.periods(history, Cap(dataset="taxi", epsilon=10, delta=1e-6))
    assert next(period for period in periods if str(period.days) == "2024-01-10 to 2024-01-11").spent > 0


@pytest.mark.parametrize(("purpose", "number"), [(VALIDATION, 3), (EVALUATION, 4)])
def test_a_restarted_server_remembers_its_checks(federation, losses, purpose, number):
    def crash(site, request):
        if request.HasField("confirm") and [opening.round for opening in federation.openings(purpose)][-1:] == [number]:
            federation.on_request = lambda site, request: request
            raise KeyboardInterrupt
        return request

    federation.on_request = crash
    with pytest.raises(KeyboardInterrupt):
        federation.run(JOB)
    federation.restart_server()
    federation.queue.run_next()
    (record,) = federation.store.jobs()
    assert_ends_with_round_two(federation, record)
    assert federation.history_of("a").jobs[record.id].charges["validation"] == 4


def test_a_check_that_is_lost_is_not_paid_for_twice(federation):
    def lose(site, request):
        latest = next((each.open for _, each, _ in reversed(federation.history) if each.HasField("open")), None)
        return None if request.HasField("unmask") and (latest.purpose, latest.round) == (VALIDATION, 2) else request

    federation.on_request = lose
    record = federation.run(small_job(training={"rounds": 5, "patience": 9, "validate_every": 2}))
    assert [(check.round, check.loss is None) for check in federation.store.checks(record.id)] == [
        (2, True),
        (4, False),
        (5, False),
    ]
    assert all(federation.history_of(site).jobs[record.id].charges["validation"] == 3 for site in SITES)


def test_a_site_makes_no_more_checks_than_the_plan_has(federation, monkeypatch):
    monkeypatch.setattr("fedveil.job.Training.is_validated", lambda _, number: number > 0)
    federation.run(small_job(training={"rounds": 3, "patience": 9, "validate_every": 2}))
    assert federation.refusals_of("a")[0] == site_pb2.Refusal.Name(site_pb2.PLAN_EXHAUSTED)
    assert next(iter(federation.history_of("a").jobs.values())).charges["validation"] == 2


def test_the_checks_are_inside_the_jobs_epsilon():
    plan, without = plan_for(JOB), plan_for(small_job(training={"rounds": 9}))
    check = dp_accounting.GaussianDpEvent(plan.validation.sigma / plan.validation.sensitivity)
    oracle = dp_accounting.rdp.RdpAccountant(ORDERS).compose(check, 9)
    rest = plan.max_rounds * plan.round.cost(ORDERS) + sum(
        each.cost(ORDERS) for each in (*plan.statistics, plan.evaluation)
    )
    np.testing.assert_allclose(plan.cost(), rest + oracle.rdp)
    assert 2.99 < plan.epsilon <= 3
    assert plan.round.noise_multiplier > without.round.noise_multiplier


def test_losses_over_different_sites_are_not_compared():
    checks = [Check(1, 0.1, ("a", "b")), Check(2, 0.5, ("a",)), Check(3, None, ()), Check(4, 0.6, ("a",))]
    assert stopping.best_check(checks).round == 2
    assert [stopping.has_run_out(checks, patience) for patience in (2, 3, None)] == [True, False, False]


def test_one_dropout_at_a_check_does_not_lose_the_best_model(federation, losses):
    def lose(site, request):
        is_third_check = request.HasField("open") and (request.open.purpose, request.open.round) == (VALIDATION, 3)
        return None if is_third_check and site == "d" else request

    federation.on_request = lose
    record = federation.run(JOB)
    assert [len(check.sites) for check in federation.store.checks(record.id)] == [4, 4, 3, 4]
    assert_ends_with_round_two(federation, record)
