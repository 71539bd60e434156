"""A site's demand profile: noised counts of its training trips, and what follows from them alone."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from fedveil.plugin.task import Release, Statistics, Vector
from fedveil.privacy.bounds import Bins
from fedveil.privacy.plan import Plan
from fedveil_tasks.taxi.grid import Demand, Grid, Integers
from fedveil_tasks.taxi.sensitivity import CELL_HOURS, CELL_TOTALS, LEVEL_COUNTS
from fedveil_tasks.taxi.spec import LEVELS

# The 24 hours of a working day, then the 24 of a weekend day.
HOUR_KINDS = 48
# How far a cell's hours stray from the site's daily rhythm, as a share of what that predicts.
SPREAD = 0.7
MAX_STRAY_RATE = 0.01
_DROPPED_SHARE = 0.15


def hour_kinds(grid: Grid, slots: Integers) -> Integers:
    weekday, hour = grid.clock(slots)
    return np.where(weekday >= 5, hour + 24, hour).astype(np.int64)


def take_statistics(grid: Grid, demand: Demand, plan: Plan, release: Release) -> Statistics:
    in_training = demand.slots < grid.training.stop
    cells, event_slots = demand.cells[in_training], demand.slots[in_training]
    # Every cell of the public grid gets noise, because which cells have any trip is private too.
    statistics = {CELL_TOTALS: release(CELL_TOTALS, Bins(cells, (grid.cells,)))}
    active = _active_cells(statistics[CELL_TOTALS], plan)
    if grid.spec.inputs == "demand":
        bins = np.searchsorted(active, cells) * HOUR_KINDS + hour_kinds(grid, event_slots)
        by_hour = Bins(np.where(np.isin(cells, active), bins, -1), (len(active), HOUR_KINDS))
        statistics[CELL_HOURS] = release(CELL_HOURS, by_hour)
    levels = grid.levels(demand.counts(active, demand.open_slots(grid.training)))
    return statistics | {LEVEL_COUNTS: release(LEVEL_COUNTS, Bins(levels, (len(LEVELS),)))}


@dataclass(frozen=True)
class Profile:
    cells: Integers
    """The active cells, in rising order. A site trains on these alone."""
    mean_rate: Vector
    """Events per slot, by active cell."""
    hourly_rate: Vector
    """Events per slot, by active cell and kind of hour."""
    dropped_rate: float
    """Events per slot to assume in a cell that is not active."""

    @staticmethod
    def from_statistics(grid: Grid, plan: Plan, statistics: Statistics, slots: Integers) -> "Profile":
        """`slots` are the training slots that the site has declared open."""
        totals, length = statistics[CELL_TOTALS], max(len(slots), 1)
        cells = _active_cells(totals, plan)
        mean_rate = np.maximum(totals[cells], 1) / length
        # A dropped cell has fewer trips than the cut-off, and most have far fewer.
        dropped_rate = min(_cut_off(len(totals), plan) * _DROPPED_SHARE / length, MAX_STRAY_RATE)
        if CELL_HOURS not in statistics:
            return Profile(cells, mean_rate, np.repeat(mean_rate[:, None], HOUR_KINDS, axis=1), dropped_rate)

        # A quiet cell's hours are mostly noise, so each is drawn towards the site's overall daily rhythm, by
        # as much as its noise outweighs the spread that real cells show around that rhythm.
        slots_of_kind = np.bincount(hour_kinds(grid, slots), minlength=HOUR_KINDS)
        observed = statistics[CELL_HOURS]
        sigma = _uncertainty(plan, CELL_HOURS)
        weights = mean_rate / (mean_rate + sigma / length * HOUR_KINDS)
        even = (weights @ mean_rate) * slots_of_kind
        rhythm = (np.maximum(weights @ observed, 0) + sigma) / (even + sigma)
        expected = np.outer(mean_rate, rhythm)
        spread = (SPREAD * expected) ** 2
        surprise = observed - expected * slots_of_kind
        correction = (
            spread * slots_of_kind * surprise / (spread * slots_of_kind**2 + expected * slots_of_kind + sigma**2)
        )
        return Profile(cells, mean_rate, np.maximum(expected + correction, 0), dropped_rate)


def _uncertainty(plan: Plan, statistic: str) -> float:
    """At least one trip, so that a job without noise also drops its empty cells."""
    return max(plan.release_of(statistic).sigma, 1)


def _cut_off(cells: int, plan: Plan) -> float:
    """The noised total that about one empty cell of the whole grid reaches by chance."""
    return float(-ndtri(1 / max(cells, 10))) * _uncertainty(plan, CELL_TOTALS)


def _active_cells(noised_totals: Vector, plan: Plan) -> Integers:
    """At least one cell, so that a site without trips behaves like any other."""
    return np.flatnonzero(noised_totals >= min(_cut_off(len(noised_totals), plan), noised_totals.max()))
