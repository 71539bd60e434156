"""Data sets about the same people have one budget, and open jobs have theirs reserved."""

import itertools
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedveil.privacy import accounting
from fedveil.privacy.sensitivity import ALL_DATES, Days, Partitions
from fedveil.wire import site_pb2
from fedveil_client.ledger import budget
from fedveil_client.ledger.audit_log import AuditLog
from fedveil_client.ledger.ledger import Ledger
from fedveil_client.ledger.terms import ROUND, Cap
from fedveil_client.refusal import Refused
from support.ledgers import CAP, code_of, most_committed, spend_all, terms_of

OTHER = Cap(dataset="others", budget=CAP.budget, epsilon=CAP.epsilon, delta=CAP.delta)
LATER = {"start": "2025-01-01", "end": "2025-01-15"}
ORIGIN = date(2024, 1, 1)
TERMS = terms_of()


def on(days, cap=CAP, **changes):
    """A job of rounds alone, on those days."""
    reach = Partitions((days,), (), ())
    keys = {"dataset": cap.dataset, "budget": cap.budget, "reach": reach, "items": {ROUND: TERMS.items[ROUND]}}
    return TERMS.model_copy(update=keys | changes)


def day(number, length=1):
    return Days(ORIGIN + timedelta(number), ORIGIN + timedelta(number + length))


def test_another_date_in_another_data_set_is_no_new_budget(folder):
    ledger = Ledger(folder)
    spend_all(ledger, "one")
    assert budget.standing(ledger.history, OTHER).unread.spent == most_committed(ledger) > 2.9
    spend_all(ledger, "two", OTHER, task=LATER)
    assert most_committed(ledger) == pytest.approx(most_committed(ledger, OTHER))
    for cap, period in itertools.product((CAP, OTHER), ({}, LATER)):
        # A person may be in the first data set in 2024 and in the second in 2025, and in no other pair of these.
        fits = (cap, period) in ((CAP, LATER), (OTHER, {}))
        worst = max(
            each.committed for each in budget.periods_after(ledger.history, cap, "3", terms_of(cap, task=period))
        )
        assert (worst <= CAP.epsilon) == fits


JOBS = st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, 2), st.sampled_from([4.0, 7.0, 12.0]))


@settings(max_examples=15)
@given(st.lists(JOBS, min_size=2, max_size=7))
def test_each_figure_is_that_of_the_worst_person_and_none_passes_the_cap(tmp_path_factory, offers):
    AuditLog.create(folder := tmp_path_factory.mktemp("ledger"))
    caps = [Cap(dataset=name, budget="all", epsilon=6.0, delta=1e-6) for name in "xyz"]
    ledger, ran = Ledger(folder), []
    for number, (dataset, first, length, order) in enumerate(offers):
        terms = on(day(first, length), caps[dataset], order=order)
        try:
            ledger.admit(str(number), terms, caps[dataset])
        except Refused:
            continue
        for _ in range(terms.items[ROUND].most):
            ledger.charge(str(number), ROUND)
        ran.append((dataset, range(first, first + length), terms))

    def epsilon_of(person):
        """`person` has a day in each data set. No job reads day 4."""
        if not (theirs := [terms for dataset, days, terms in ran if person[dataset] in days]):
            return 0
        at = np.searchsorted(accounting.ORDERS, theirs[0].order)
        cost = sum(terms.cost(terms.whole_plan)[at] for terms in theirs)
        return accounting.epsilon(np.array([cost]), 1e-6, np.array([theirs[0].order]))

    people = {person: epsilon_of(person) for person in itertools.product(range(5), repeat=3)}
    assert max(people.values()) <= 6
    for dataset, cap in enumerate(caps):
        shown = budget.standing(ledger.history, cap)
        for number in range(5):
            period = next((each for each in shown.periods if each.days.covers(day(number))), shown.unread)
            assert period.spent == pytest.approx(max(e for person, e in people.items() if person[dataset] == number))


def test_an_open_job_keeps_its_reservation_until_it_ends(folder):
    ledger = Ledger(folder)
    ledger.admit("one", TERMS, CAP)
    ledger.admit("two", TERMS, CAP, beside={"one"})
    assert code_of(lambda: ledger.admit("three", TERMS, CAP, beside={"one", "two"})) == site_pb2.BUDGET_RESERVED
    ledger.admit("one", TERMS, CAP, beside={"two"})
    ledger.charge("one", ROUND)
    ledger.finish("two")
    ledger.admit("three", TERMS, CAP, beside={"one"})
    assert [job.id for job in ledger.history.open_jobs] == ["one", "three"]


def test_under_a_lowered_cap_the_earlier_of_two_open_jobs_goes_on(folder):
    ledger, lower = Ledger(folder), CAP.model_copy(update={"epsilon": 3.5})
    ledger.admit("one", TERMS, CAP)
    ledger.admit("two", TERMS, CAP, beside={"one"})
    ledger.check_fit("one", lower)
    assert code_of(lambda: ledger.check_fit("two", lower)) == site_pb2.BUDGET_RESERVED


def test_to_drop_an_unused_job_cannot_change_the_order_of_what_was_released_beside_it(folder):
    ledger = Ledger(folder)
    ledger.admit("one", on(day(0, 2), order=4.0), CAP.model_copy(update={"epsilon": 9.0}))
    ledger.admit("two", on(day(0), order=12.0), CAP.model_copy(update={"epsilon": 9.0}), beside={"one"})
    ledger.charge("two", ROUND)
    before = budget.periods(ledger.history, CAP)[0].spent
    ledger.finish("one")
    assert [(each.days, each.jobs, each.spent) for each in budget.periods(ledger.history, CAP)] == [
        (day(0), ("two",), before)
    ]


def test_a_job_on_all_dates_is_charged_to_every_day(folder):
    ledger = Ledger(folder)
    ledger.admit("dated", on(day(0)), CAP)
    ledger.charge("dated", ROUND)
    ledger.admit("undated", on(ALL_DATES), CAP)
    ledger.charge("undated", ROUND)
    shown = budget.standing(Ledger(folder).history, CAP)
    assert [str(each.days) for each in shown.periods] == ["up to 2023-12-31", "2024-01-01", "from 2024-01-02 on"]
    assert shown.periods[1].spent > shown.periods[0].spent == shown.periods[2].spent > 0
    assert not shown.has_unread_days
    assert str(ALL_DATES) == "all dates"
    assert replace(ALL_DATES, first=ORIGIN).widened(timedelta(2)) == Days(date(2023, 12, 30), date.max)


def test_a_write_off_reaches_every_date_of_a_shared_budget(folder):
    ledger = Ledger(folder)
    datasets = {CAP.dataset: {}, OTHER.dataset: {"budget": CAP.budget}}
    ledger.record("write_off", "", {"before": "2024-06-01", "datasets": datasets})
    assert code_of(lambda: ledger.admit("one", terms_of(task=LATER), CAP)) == site_pb2.CAP_EXCEEDED
