"""The ledger and its views, for a table without dates and a job that trains nothing."""

from datetime import UTC, date, datetime

import numpy as np
import pytest

from fedveil.job.planning import plan_for
from fedveil.privacy.sensitivity import ALL_DATES, Partitions
from fedveil.wire.site_pb2 import AWAITING_APPROVAL, CAP_EXCEEDED
from fedveil_cli.views.approval import print_waiting
from fedveil_cli.views.site import print_budget
from fedveil_client.ledger import budget
from fedveil_client.ledger.ledger import Ledger
from fedveil_client.ledger.recovery import write_off
from fedveil_client.ledger.terms import Terms
from fedveil_client.reporting.page import render_report
from fedveil_client.reporting.statement import Statement
from fedveil_client.settings import Policy
from support.jobs import small_job
from support.ledgers import CAP, code_of, terms_of


@pytest.fixture
def ledger(folder):
    datasets = {CAP.dataset: {"epsilon_cap": CAP.epsilon, "delta": CAP.delta}}
    Ledger(folder).record("settings", "", {"policy": Policy().model_dump(mode="json"), "datasets": datasets})
    return Ledger(folder)


@pytest.fixture
def terms():
    job = small_job(training={"rounds": 0}, privacy={"epsilon": 2.0})
    return Terms.of(job.to_json(), job, plan_for(job), Partitions((ALL_DATES,), (), (ALL_DATES,)), CAP)


def spend(ledger, job_id, terms):
    ledger.admit(job_id, terms, CAP)
    for name in terms.items:
        ledger.release(job_id, name, "", lambda: np.zeros(1))
    ledger.finish(job_id)


def test_the_cap_holds_as_many_jobs_as_was_foretold_and_then_no_dated_one_either(ledger, terms):
    room = budget.times_that_fit(ledger.history, CAP, terms, 100)
    assert 1 < room < 100
    for number in range(room):
        spend(ledger, f"{number:08}", terms)
    assert code_of(lambda: spend(ledger, "0000000a", terms)) == CAP_EXCEEDED
    assert code_of(lambda: ledger.admit("0000000b", terms_of(), CAP)) == CAP_EXCEEDED


def test_a_write_off_takes_the_whole_table(folder, terms):
    write_off(folder, date(2020, 1, 1), datetime.now(UTC), {})
    assert code_of(lambda: spend(Ledger(folder), "0000000a", terms)) == CAP_EXCEEDED


def test_no_view_speaks_of_the_ends_of_the_calendar_or_of_training(folder, ledger, terms, capsys):
    spend(ledger, "0000000a", terms)
    assert code_of(lambda: ledger.admit("0000000b", terms, CAP, needs_approval=True)) == AWAITING_APPROVAL
    print_budget(Statement(folder))
    print_waiting(Statement(folder))
    shown, page = capsys.readouterr().out, render_report(Statement(folder), datetime.now(UTC))
    assert (shown.count("all dates"), "It trains nothing" in shown) == (2, True)
    assert "Its statistics read records of all dates." in page
    assert [text for text in ("0001-", "9999-", "any other day", "It trains on") if text in shown + page] == []
