"""Holds a table to a limit on its rows while it loads, so that a huge file never fills the memory."""

from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import numpy as np
from numpy.typing import NDArray

from fedveil.errors import FedveilError

_EXAMPLES = 5
# A spreadsheet may end with this many blank rows.
_SHEET_ROWS = 2**20

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class RowLimit:
    rows: int
    rows_of_one: int
    """A unit's later rows in a file are left out and do not count, so that no unit can get a site's table refused."""
    gives_up: bool = False
    """Whether a file is refused if those rows alone pass the limit. That suits a person's command, and never a site."""


@dataclass
class Surplus:
    """The rows that were never loaded, because they are past the limit for one unit."""

    count: int = 0
    positions: list[int] = field(default_factory=list)
    """The first few, from 1."""


class Trimmer:
    """Takes blank and surplus rows out of a loading table, and keeps track of where the others stood.

    Whether a row is surplus depends on its unit's earlier rows alone, so it does not matter when `trim` is called.
    """

    def __init__(self, database: duckdb.DuckDBPyConnection, name: str, path: Path, limit: RowLimit) -> None:
        self._database, self._name, self._path, self.limit = database, name, path, limit
        self.surplus = Surplus()
        self._rows_seen = self._dropped = 0
        self._positions: list[Integers] = []
        self.begin_part(0)

    def begin_part(self, first: int) -> None:
        """A new file or sheet begins at this `rowid`."""
        self._first, self._lines_seen = first, 0
        self.lines: Integers = np.zeros(0, np.int64)
        """For each row of this part that is kept, its number in the part, with blank rows counted."""
        self._positions.append(self.lines)

    @property
    def positions(self) -> Integers:
        """For each row that is kept, its number among all the rows that are not blank."""
        return np.concatenate(self._positions)

    def trim(self, unit: str | None) -> int:
        """Returns how many rows the table has now, and raises FedveilError if that is too many."""
        old = len(self.lines)
        is_new_row = ~self._fetch(f"SELECT blank AS c FROM {self._name} WHERE rowid >= {self._first + old}")
        lines = np.append(self.lines, self._lines_seen + 1 + np.arange(len(is_new_row)))
        positions = np.append(self._positions[-1], self._rows_seen + np.cumsum(is_new_row))
        self._lines_seen += len(is_new_row)
        self._rows_seen += int(is_new_row.sum())

        is_row = is_kept = np.append(np.ones(old, bool), is_new_row)
        if unit and len(is_row) > self.limit.rows_of_one:
            is_kept = is_row.copy()
            is_kept[self._surplus_rows(unit) - self._first] = False
        surplus = positions[is_row & ~is_kept]
        self.surplus.count += len(surplus)
        self.surplus.positions = [*self.surplus.positions, *surplus[:_EXAMPLES].tolist()][:_EXAMPLES]
        self._dropped += int((~is_kept).sum())
        self.lines, self._positions[-1] = lines[is_kept], positions[is_kept]
        self._refuse_too_many(unit, len(self.lines))
        if not is_kept.all():
            self._keep(np.flatnonzero(is_kept) + self._first)
        return self._first + len(self.lines)

    def _surplus_rows(self, unit: str) -> Integers:
        most = self.limit.rows_of_one
        return self._fetch(
            f"""
            WITH part AS NOT MATERIALIZED (
                SELECT rowid AS place, {unit} AS id FROM {self._name} WHERE rowid >= {self._first} AND NOT blank
            ),
            ids AS (SELECT id, spelling_of(id) AS owner, n FROM (SELECT id, count(*) AS n FROM part GROUP BY id)),
            crowded AS (FROM ids WHERE owner IN (SELECT owner FROM ids GROUP BY owner HAVING sum(n) > {most})),
            ends AS (SELECT owner, list_max(min(place, {most})) AS last FROM part JOIN crowded USING (id) GROUP BY ALL)
            SELECT place AS c FROM part JOIN (FROM crowded JOIN ends USING (owner)) USING (id) WHERE place > last
            """
        )

    def _refuse_too_many(self, unit: str | None, in_part: int) -> None:
        limit, rows = self.limit, self._first + in_part
        if rows > limit.rows and unit and self._first:
            # A unit may have rows in several files, and its limit holds for them together.
            counted = f"CASE WHEN owner ISNULL THEN count(*) ELSE least(count(*), {limit.rows_of_one}) END"
            owners = f"SELECT spelling_of({unit}) AS owner FROM {self._name} WHERE NOT blank"
            rows = self._fetch(f"SELECT {counted} AS c FROM ({owners}) GROUP BY owner").sum()
        too_many = f"{self._path} has more than the limit of {limit.rows:,} rows."
        if rows > limit.rows:
            raise FedveilError(too_many)
        if limit.gives_up and self._dropped > max(limit.rows, _SHEET_ROWS):
            raise FedveilError(f"{too_many} Most are blank, or past the limit of {limit.rows_of_one:,} for one id.")

    def _keep(self, places: Integers) -> None:
        # Deleted rows would keep their memory.
        self._database.register("kept", {"place": places})
        self._database.execute(
            f"CREATE OR REPLACE TABLE {self._name} AS FROM {self._name} "
            f"WHERE rowid < {self._first} OR rowid IN (FROM kept) ORDER BY rowid"
        )
        self._database.unregister("kept")

    def _fetch(self, query: str) -> Integers:
        return np.asarray(self._database.execute(query).fetchnumpy()["c"])
