"""One site's demand, and all that a job computes from it."""

from dataclasses import dataclass

import torch

from fedveil.privacy.plan import Plan
from fedveil.privacy.table import Table
from fedveil.tasks.protocol import AddNoise, Part, Survey
from fedveil.tasks.spec import Source
from fedveil.tasks.taxi.features import Rows, build_table
from fedveil.tasks.taxi.grid import Demand, Grid, Integers
from fedveil.tasks.taxi.model import labels_of
from fedveil.tasks.taxi.profile import Profile, take_survey


@dataclass(frozen=True)
class TaxiRecords:
    grid: Grid
    demand: Demand

    def survey(self, plan: Plan, add_noise: AddNoise) -> Survey:
        return take_survey(self.grid, self.demand, plan, add_noise)

    def table(self, part: Part, plan: Plan, survey: Survey, device: torch.device) -> Table:
        rows, levels = self.rows(plan, survey, getattr(self.grid, part))
        # The size follows from the noised profile and the declared gaps alone. A site that was closed has no rows.
        return Table(
            torch.from_numpy(rows.features).to(device), labels_of(rows, levels).to(device), max(len(levels), 1)
        )

    def follow_opt_outs(self, source: Source) -> None:
        """A trip has no id by which it could opt out."""

    def profile(self, plan: Plan, survey: Survey) -> Profile:
        return Profile.from_survey(self.grid, plan, survey, self.demand.open_slots(self.grid.training))

    def rows(self, plan: Plan, survey: Survey, slots: range) -> tuple[Rows, Integers]:
        return build_table(self.grid, self.profile(plan, survey), self.demand, self.demand.open_slots(slots))
