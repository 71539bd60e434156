"""The records of the pooled method."""

from dataclasses import dataclass

import torch

from fedveil.plugin.source import Source
from fedveil.plugin.task import AddNoise, Part, Records, Statistics
from fedveil.privacy.dpsgd.table import Table
from fedveil.privacy.plan import Plan


@dataclass(frozen=True)
class Pooled:
    """One site that holds everything: every site's own table, one after another."""

    parts: list[tuple[Records, Statistics]]

    def statistics(self, plan: Plan, add_noise: AddNoise) -> Statistics:
        return {}

    def table(self, part: Part, plan: Plan, statistics: Statistics, device: torch.device) -> Table:
        return Table.joined([records.table(part, plan, own, device) for records, own in self.parts])

    def follow_opt_outs(self, source: Source) -> None:
        """A study reads the list once, with the file."""
