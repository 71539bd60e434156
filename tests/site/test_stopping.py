"""A round that is stopped must not show how far its work had come. The clock here is the test's own."""

import contextlib
import gc
import random
import weakref

import pytest

from fedveil.privacy import timing
from fedveil.wire import site_pb2
from fedveil_client.daemon.stopping import StoppableSchedule, Withdrawal
from fedveil_client.refusal import Refused

SECONDS, STEPS = 30.0, 10


def outcome(monkeypatch, step_seconds, withdrawn_at, fails=False):
    """What the server sees of a round: the code, and when it comes."""
    clock, withdrawal = [0.0], Withdrawal()

    def wait(seconds):
        clock[0] += seconds
        if clock[0] >= withdrawn_at:
            withdrawal.noted_at = withdrawn_at

    monkeypatch.setattr(timing, "monotonic", lambda: clock[0])
    monkeypatch.setattr(timing, "sleep", wait)
    monkeypatch.setattr(random, "SystemRandom", lambda: random.Random(0))
    try:
        with StoppableSchedule(SECONDS, STEPS, withdrawal, lambda: None) as schedule:
            for _ in range(STEPS):
                wait(step_seconds)
                schedule.check()
            if fails:
                raise Refused(site_pb2.UPDATE_OUT_OF_RANGE, "")
    except Refused as refusal:
        return refusal.code, round(clock[0], 6)
    return None, round(clock[0], 6)


@pytest.mark.parametrize("withdrawn_at", [0.1, 7.3, 19.99, 20.01, 29.99])
def test_the_answer_and_its_time_follow_from_the_withdrawal_alone(monkeypatch, withdrawn_at):
    seen = {outcome(monkeypatch, step, withdrawn_at, fails) for step in (0, 0.7, 2, 2.9) for fails in (False, True)}
    ((code, time),) = seen
    assert code == site_pb2.REQUEST_WITHDRAWN
    assert withdrawn_at < time <= withdrawn_at + SECONDS / STEPS + 1.5


def test_a_round_that_is_not_stopped_keeps_its_schedule(monkeypatch):
    assert {outcome(monkeypatch, step, 30.01) for step in (0, 0.7, 2.9)} == {(None, SECONDS)}


def test_a_request_that_is_withdrawn_already_starts_no_work():
    withdrawal, work = Withdrawal(), []
    withdrawal.note()
    with pytest.raises(Refused), StoppableSchedule(SECONDS, STEPS, withdrawal, lambda: None):
        work.append("a charge")
    assert not work


def test_a_stopped_round_keeps_no_record_alive():
    class Records:
        pass

    def stopped(records):
        with StoppableSchedule(1, 1, withdrawal := Withdrawal(), lambda: None) as schedule:
            withdrawal.note()
            schedule.check()

    alive = weakref.ref(records := Records())
    gc.disable()
    try:
        with contextlib.suppress(Refused):
            stopped(records)
        del records
        assert alive() is None
    finally:
        gc.enable()
