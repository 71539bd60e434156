"""Epsilon for each day's records, over all jobs.

Jobs are chosen after earlier results are seen, so the cap is a Renyi filter for each record (Feldman and Zrnic
2021): its costs add up at one order. The first job to read a day fixes that day's order. Nothing released before
then depends on the day's records, so the choice reveals nothing about them.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import pairwise

import numpy as np

from fedveil.privacy import accounting
from fedveil.privacy.accounting import ORDERS, Costs
from fedveil.privacy.sensitivity import Days
from fedveil_client.ledger.history import History
from fedveil_client.ledger.terms import Cap, Terms


@dataclass(frozen=True)
class Period:
    """Days whose records have all been read by the same releases."""

    days: Days
    jobs: tuple[str, ...]
    spent: float
    committed: float
    """What is spent, and all that the running job may yet spend."""
    room: float
    """An estimate of the largest epsilon that one more job could have."""


@dataclass(frozen=True)
class _Claim:
    job: str
    scope: tuple[Days, ...]
    orders: Costs
    first_order: float
    spent: Costs
    committed: Costs


def periods(history: History, cap: Cap) -> list[Period]:
    """In order of time. Days that no job has read are left out: their whole cap is free."""
    return _divide(_recorded_claims(history, cap, count_reserves=True), cap)


def periods_after(history: History, cap: Cap, job_id: str, terms: Terms) -> list[Period]:
    """The days that a job reads, were it to spend its whole plan. To admit it ends any other open job."""
    others = [claim for claim in _recorded_claims(history, cap, count_reserves=False) if claim.job != job_id]
    claims = [*others, *_claims(job_id, terms, {}, terms.whole_plan)]
    return [period for period in _divide(claims, cap) if job_id in period.jobs]


def _recorded_claims(history: History, cap: Cap, *, count_reserves: bool) -> Iterator[_Claim]:
    if history.written_off_before:
        everything = np.full(len(ORDERS), np.inf)
        yield _Claim("", (Days(date.min, history.written_off_before),), ORDERS, ORDERS[0], everything, everything)
    for job in history.jobs.values():
        if job.admitted and job.terms.dataset == cap.dataset:
            committed = job.terms.whole_plan if count_reserves and job.is_open else job.charges
            yield from _claims(job.id, job.terms, job.charges, committed)


def _claims(job_id: str, terms: Terms, spent: Mapping[str, int], committed: Mapping[str, int]) -> Iterator[_Claim]:
    for part, scope in terms.reach.parts.items():
        names = {name for name, item in terms.items.items() if item.part == part}
        if names & committed.keys():
            costs = (
                terms.cost({name: counts[name] for name in names & counts.keys()}) for counts in (spent, committed)
            )
            yield _Claim(job_id, scope, np.array(terms.orders), terms.order, *costs)


def _divide(claims: Iterable[_Claim], cap: Cap) -> list[Period]:
    claims = list(claims)
    edges = sorted({edge for claim in claims for days in claim.scope for edge in (days.first, days.end)})
    found: list[Period] = []
    for first, end in pairwise(edges):
        days = Days(first, end)
        if not (readers := [claim for claim in claims if any(span.covers(days) for span in claim.scope)]):
            continue
        period = _period(days, readers, cap)
        if found and found[-1].days.end == first and replace(found[-1], days=days) == period:
            period = replace(period, days=Days(found.pop().days.first, end))
        found.append(period)
    return found


def _period(days: Days, claims: Sequence[_Claim], cap: Cap) -> Period:
    order = claims[0].first_order
    spent = math.fsum(_at(order, claim.orders, claim.spent) for claim in claims)
    committed = math.fsum(_at(order, claim.orders, claim.committed) for claim in claims)
    # The next job is taken to cost in proportion to the order, as a Gaussian does. DP-SGD comes close to that,
    # unless it has much less noise than the job that fixed the order.
    free = max(accounting.allowance(cap.epsilon, cap.delta, np.array([order]))[0] - committed, 0)
    return Period(
        days,
        tuple(dict.fromkeys(claim.job for claim in claims if claim.job)),
        spent=accounting.epsilon(np.array([spent]), cap.delta, np.array([order])),
        committed=accounting.epsilon(np.array([committed]), cap.delta, np.array([order])),
        room=accounting.epsilon(free / order * ORDERS, cap.delta),
    )


def _at(order: float, orders: Costs, costs: Costs) -> float:
    """A cost never falls as the order rises, so the next order up is safe where this one was not stored."""
    position = int(np.searchsorted(orders, order))
    return float(costs[position]) if position < len(orders) else math.inf
