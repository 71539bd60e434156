"""One site's demand, and all that a job computes from it."""

from dataclasses import dataclass

import torch

from fedveil.plugin.task import Part, Records, Release, Statistics
from fedveil.privacy.dpsgd.table import Table
from fedveil.privacy.plan import Plan
from fedveil_tasks.taxi.features import Rows, build_table
from fedveil_tasks.taxi.grid import Demand, Grid, Integers
from fedveil_tasks.taxi.model import labels_of
from fedveil_tasks.taxi.profile import Profile, take_statistics


@dataclass(frozen=True)
class TaxiRecords(Records):
    grid: Grid
    demand: Demand

    def statistics(self, plan: Plan, release: Release) -> Statistics:
        return take_statistics(self.grid, self.demand, plan, release)

    def table(self, part: Part, plan: Plan, statistics: Statistics, device: torch.device) -> Table:
        rows, levels = self.rows(plan, statistics, getattr(self.grid, part))
        # The size follows from the noised profile and the declared gaps alone. A site that was closed has no rows.
        return Table(
            torch.from_numpy(rows.features).to(device), labels_of(rows, levels).to(device), max(len(levels), 1)
        )

    def profile(self, plan: Plan, statistics: Statistics) -> Profile:
        return Profile.from_statistics(self.grid, plan, statistics, self.demand.open_slots(self.grid.training))

    def rows(self, plan: Plan, statistics: Statistics, slots: range) -> tuple[Rows, Integers]:
        return build_table(self.grid, self.profile(plan, statistics), self.demand, self.demand.open_slots(slots))
