"""What a hospital should know of how its files were read. It holds counts and positions, never an id or a value."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

_POSITIONS_KEPT = 5


@dataclass
class Problem:
    where: str
    what: str
    count: int = 0
    positions: list[int] = field(default_factory=list)
    """The first few, from 1. Titles, headers and blank rows do not count."""

    def __str__(self) -> str:
        more = ", ..." if self.count > len(self.positions) else ""
        return f"{self.where}: {self.count:,} {self.what} (number {', '.join(map(str, self.positions))}{more})"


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
    unused_columns: list[str] = field(default_factory=list)
    refused_columns: list[str] = field(default_factory=list)
    opted_out: int = 0
    has_decimal_commas: bool = False
    has_dotted_numbers: bool = False
    """Such as 1.250."""
    _problems: dict[tuple[str, str], Problem] = field(default_factory=dict)

    @property
    def problems(self) -> list[Problem]:
        return list(self._problems.values())

    def count(self, where: str, what: str, positions: NDArray[Any] | list[int]) -> None:
        if len(positions):
            problem = self._problems.setdefault((where, what), Problem(where, what))
            problem.count += len(positions)
            first = np.unique(positions)[:_POSITIONS_KEPT].tolist()
            problem.positions = sorted({*problem.positions, *first})[:_POSITIONS_KEPT]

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
        return [*self.doubts(), *map(str, self.problems)]

    def doubts(self) -> list[str]:
        """About values that are used, and may be wrong."""
        wrong = [
            f"{name} looks like the wrong unit" + (f". Is it in {each.likely_unit}?" if each.likely_unit else ".")
            for name, each in self.mapped.items()
            if each.looks_wrong
        ]
        if self.has_decimal_commas and self.has_dotted_numbers:
            wrong.append(
                "Some numbers have a decimal comma, so 1.250 may mean 1250. It is read as 1.25; set decimal_comma."
            )
        return wrong
