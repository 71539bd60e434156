"""What a hospital should know of how its files were read. It holds counts and positions, never an id or a value."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedveil.tables.faults import MUCH

_POSITIONS_KEPT = 5

Positions = NDArray[Any] | list[int]


@dataclass
class Problem:
    where: str
    what: str
    count: int = 0
    positions: list[int] = field(default_factory=list)
    """The first few, from 1. Titles, headers and blank rows do not count."""
    first_at: str | None = None
    """Where the first of them lies, if the positions run through several files."""

    def __str__(self) -> str:
        more = ", ..." if self.count > len(self.positions) else ""
        first = f"; the first is {self.first_at}" if self.first_at else ""
        return f"{self.where}: {self.count:,} {self.what} (number {', '.join(map(str, self.positions))}{more}{first})"


@dataclass
class Mapped:
    """Where one of the catalogue's columns was found."""

    origins: list[str] = field(default_factory=list)
    values: int = 0
    out_of_range: int = 0
    unreadable: int = 0
    likely_unit: str | None = None
    """Only ever advice: a unit that followed from the values would let one patient change how all are read."""
    looks_wrong: bool = False


@dataclass
class Findings:
    mapped: dict[str, Mapped] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    """The headers of the patient table's other columns, such as the id."""
    headers: dict[str, list[str]] = field(default_factory=dict)
    """Every header that was read, by its role. A role in another table than the patients' is such as labs.code."""
    unused_columns: list[str] = field(default_factory=list)
    refused_columns: list[str] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)
    """What only the operator can know, each with the setting that answers."""
    opted_out: int = 0
    has_decimal_commas: bool = False
    has_dotted_numbers: bool = False
    """Such as 1.250."""
    locators: dict[str, Callable[[int], str]] = field(default_factory=dict)
    """For a source of several files: words for where a position lies."""
    _problems: dict[tuple[str, str], Problem] = field(default_factory=dict)
    _passed_over: dict[tuple[str, str], Problem] = field(default_factory=dict)
    _tallies: dict[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def problems(self) -> list[Problem]:
        """What may have been of use, and could not be used."""
        return list(self._problems.values())

    @property
    def passed_over(self) -> list[Problem]:
        """What was understood, and is rightly not used."""
        return list(self._passed_over.values())

    def afresh(self) -> "Findings":
        """Without what was counted by position."""
        return replace(self, _problems={}, _passed_over={})

    def count(self, where: str, what: str, positions: Positions) -> None:
        self._add(self._problems, where, what, positions)

    def pass_over(self, where: str, what: str, positions: Positions) -> None:
        self._add(self._passed_over, where, what, positions)

    def tally(self, what: str, *, lost: int, among: int) -> None:
        """Adds to the figures from which `losses` follow."""
        before = self._tallies.get(what, (0, 0))
        self._tallies[what] = before[0] + lost, before[1] + among

    def has_none(self, what: str) -> bool:
        """Whether these were tallied, and there were none."""
        return self._tallies.get(what) == (0, 0)

    def ask(self, question: str) -> None:
        if question not in self.questions:
            self.questions.append(question)

    def found(self, name: str, origin: str) -> Mapped:
        mapped = self.mapped.setdefault(name, Mapped())
        if origin not in mapped.origins:
            mapped.origins.append(origin)
        return mapped

    def count_many(self, where: str, what: str, count: int, first_positions: list[int]) -> None:
        """For rows that are too many to list."""
        if count:
            self.count(where, what, first_positions)
            self._problems[where, what].count += count - len(first_positions)

    def warnings(self) -> list[str]:
        return [*self.doubts(), *map(str, self.problems), *self.losses(), *map(str, self.passed_over)]

    def doubts(self) -> list[str]:
        """About values that may be wrong, and columns that may be something else."""
        wrong = [
            f"{name} looks like the wrong unit" + (f". Is it in {each.likely_unit}?" if each.likely_unit else ".")
            for name, each in self.mapped.items()
            if each.looks_wrong
        ]
        if self.has_decimal_commas and self.has_dotted_numbers:
            wrong.append(
                "Some numbers have a decimal comma, so 1.250 may mean 1250. It is read as 1.25; set decimal_comma."
            )
        return [*self.questions, *wrong]

    def losses(self) -> list[str]:
        tallies = dict(self._tallies)
        for name, each in self.mapped.items():
            lost = each.out_of_range + each.unreadable
            tallies[f"values of {name}"] = lost, lost + each.values
        return [
            f"Much is lost: {lost:,} of {among:,} {what} are missing or cannot be used."
            for what, (lost, among) in tallies.items()
            if lost and lost >= MUCH * among
        ]

    def _add(self, counted: dict[tuple[str, str], Problem], where: str, what: str, positions: Positions) -> None:
        if not len(positions):
            return
        problem = counted.get((where, what)) or counted.setdefault((where, what), Problem(where, what))
        problem.count += len(positions)
        # A reader may count millions, one at a time and in their order.
        if len(positions) == 1 and len(problem.positions) == _POSITIONS_KEPT and positions[0] >= problem.positions[-1]:
            return
        rising = np.sort(positions, kind="stable")
        first = rising[np.append(True, rising[1:] != rising[:-1])][:_POSITIONS_KEPT].tolist()
        problem.positions = sorted({*problem.positions, *first})[:_POSITIONS_KEPT]
        if locate := self.locators.get(where):
            problem.first_at = locate(problem.positions[0])
