"""Exact scores, for whoever holds every site's trips. They are outside epsilon."""

from collections.abc import Callable, Mapping

import numpy as np
from torch import nn

from fedveil.plugin.task import Vector
from fedveil.simulation.protocol import Scores
from fedveil_tasks.taxi.features import build_table
from fedveil_tasks.taxi.grid import Demand, Grid, Integers
from fedveil_tasks.taxi.levels import level_prior, stray_chances
from fedveil_tasks.taxi.model import predict
from fedveil_tasks.taxi.profile import Profile
from fedveil_tasks.taxi.spec import LEVELS
from fedveil_tasks.taxi.tally import Tally

# Slots added to each entry of the historical table, so that it never gives a level no chance at all.
_SMOOTHING = 2.0


class Scorer:
    """Scores each site on the same cells, in the held-out slots in which it was open."""

    def __init__(self, grid: Grid, demands: Mapping[str, Demand], cells: Integers) -> None:
        self._grid, self._demands, self.cells = grid, demands, cells
        levels = (self._levels(demand, demand.open_slots(grid.training)).ravel() for demand in demands.values())
        self.prior = level_prior(np.sum([np.bincount(each, minlength=len(LEVELS)) for each in levels], axis=0))

    def score(self, forecast: Callable[[str, Integers], Vector]) -> Scores:
        """`forecast` takes a site and slots, and gives level probabilities by cell and slot."""
        tallies = {}
        for site, demand in self._demands.items():
            slots = demand.open_slots(self._grid.evaluation)
            tallies[site] = Tally.of(self._levels(demand, slots), forecast(site, slots), self.prior)
        return Scores(
            sum(tallies.values(), Tally()).metrics(), {site: each.metrics() for site, each in tallies.items()}
        )

    def historical(self, fitted: range, site: str, slots: Integers) -> Vector:
        """How often each level occurred in each cell at that time of the week, in the `fitted` slots."""
        demand, week = self._demands[site], 7 * self._grid.spec.slots_per_day
        past = demand.open_slots(fitted)
        entries = (np.arange(len(self.cells))[:, None] * week + past % week) * len(LEVELS) + self._levels(demand, past)
        table = np.bincount(entries.ravel(), minlength=len(self.cells) * week * len(LEVELS)).reshape(
            -1, week, len(LEVELS)
        )
        # The added slots follow the cell's own shares. Even ones would make the rarest level the balanced choice.
        by_cell = _shares(table.sum(1, keepdims=True) + _SMOOTHING * self.prior)
        return _shares(table + _SMOOTHING * by_cell)[:, slots % week]

    def _levels(self, demand: Demand, slots: Integers) -> Integers:
        return self._grid.levels(demand.counts(self.cells, slots))


def shared_forecast(
    grid: Grid, demand: Demand, profile: Profile, model: nn.Module, cells: Integers, slots: Integers
) -> Vector:
    """Level probabilities by cell and slot, one slot ahead, from the shared weights and the site's noised profile."""
    probabilities = np.empty((len(cells), len(slots), len(LEVELS)))
    probabilities[:] = stray_chances(grid.spec, profile.dropped_rate)
    active = predict(model, build_table(grid, profile, demand, slots)[0]).reshape(-1, len(slots), len(LEVELS))
    probabilities[np.isin(cells, profile.cells)] = active[np.isin(profile.cells, cells)]
    return probabilities


def _shares(counts: Vector) -> Vector:
    shares: Vector = counts / counts.sum(-1, keepdims=True)
    return shares
