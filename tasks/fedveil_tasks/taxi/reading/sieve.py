"""Keeps count of the rows that are left out, and of where an example of each kind lies."""

from collections import Counter

import numpy as np

from fedveil.tables.faults import MUCH
from fedveil.tables.locator import Locator
from fedveil_tasks.taxi.trips import Mask

_POSITIONS_SHOWN = 5


class Sieve:
    """Counts each row under the first reason that drops it."""

    def __init__(self, rows: int, locator: Locator) -> None:
        self.kept = np.ones(rows, bool)
        self.locator = locator
        self.dropped: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        """For each reason, where its first row lies."""
        self.notes: list[str] = []
        """Where the rows with a fault are. They never quote one."""
        self._lost: Counter[str] = Counter()

    def point_out(self, cause: str, rows: Mask) -> None:
        if len(numbers := np.flatnonzero(rows) + 1):
            shown = ", ".join(map(str, numbers[:_POSITIONS_SHOWN])) + ", ..." * (len(numbers) > _POSITIONS_SHOWN)
            first = f"; the first is {self.locator.place_of(numbers[0])}" if self.locator.names else ""
            self.notes.append(f"{len(numbers):,} row(s) with {cause} (number {shown}{first}).")

    def drop(self, reason: str, rows: Mask) -> None:
        """Leaves out rows that could not be used."""
        self._lost[reason] += self.pass_over(reason, rows)

    def pass_over(self, reason: str, rows: Mask) -> int:
        """Leaves out rows that were understood, and are no trips. Returns how many were still there."""
        if count := int(np.count_nonzero(rows := self.kept & rows)):
            self.dropped[reason] += count
            self.examples.setdefault(reason, self.locator.place_of(int(rows.argmax()) + 1))
            self.kept &= ~rows
        return count

    def losses(self, whose: str) -> list[str]:
        """A warning, if a large share of the rows could not be used."""
        lost, rows = self._lost.total(), len(self.kept)
        if not lost or lost < MUCH * rows:
            return []
        reason, count = self._lost.most_common(1)[0]
        return [
            f"Much is lost: {lost:,} of {rows:,} rows of {whose} cannot be used. The commonest reason, with {count:,}, "
            f"is {reason}, as in {self.examples[reason]}."
        ]
