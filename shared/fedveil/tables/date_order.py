"""Finds whether dates such as 01/02/2019 have the day or the month first, by a vote of the units that show it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedveil.errors import FedveilError
from fedveil.tables.dates import WEEKDAY
from fedveil.tables.faults import Scrutiny
from fedveil.tables.format import DateOrder
from fedveil.tables.loading import Loaded

_MARK = r"[-/.,\s\p{Z}年月日]"
# A date whose day and month could be either way round. It must match all that an order makes readable, or one row
# that showed the order would decide whether the others are read.
_NUMERIC_DATE = rf"(?i)^(?:{_MARK}*{WEEKDAY})?{_MARK}*(?:FIRST){_MARK}+(?:SECOND){_MARK}+\d{{1,4}}(?:\D|$)"
_MONTH, _NOT_MONTH, _ANY = "0?[1-9]|1[0-2]", r"1[3-9]|2\d|3[01]", r"\d{1,2}"
_SHORT_DATE = r"^(\d\d)[-/.]\d\d?[-/.](\d\d?)(?:[ T,]|$)"
_SETTING = "in the site's settings, or pass --date-order."


def _matches(column: str, first: str, second: str) -> str:
    return f"regexp_matches({column}, '{_NUMERIC_DATE.replace('FIRST', first).replace('SECOND', second)}')"


def out_of_order(loaded: Loaded, column: str, order: DateOrder | None) -> tuple[str, NDArray[np.bool_]]:
    """The rows whose date cannot be read in this order, and words for that which can follow "rows with"."""
    if order is None:
        cause, condition = (
            "a date that could be day first or month first (set `date_order`)",
            _matches(column, _ANY, _ANY),
        )
    else:
        parts = (_MONTH, _NOT_MONTH) if order == "day-first" else (_NOT_MONTH, _MONTH)
        cause = f"a date that is not {order} (see `date_order`)"
        condition = "false" if order == "year-first" else _matches(column, *parts)
    return cause, loaded.fetch(f"coalesce({condition}, false)")


@dataclass
class DateVote:
    """A count of the units whose dates show each order. A stated order always stands."""

    stated: DateOrder | None
    show: Callable[[str], str] = repr
    """Quotes a date in a message."""
    _votes: Counter[str] = field(default_factory=Counter)
    _unsure: list[tuple[Path, str, int, int, int]] = field(default_factory=list)
    """For each column: its file, one of its numeric dates, the units that have one, all units, and
    by how many its last parts outnumber its first."""

    def count(self, path: Path, loaded: Loaded, column: str) -> None:
        if self.stated or column not in loaded.columns:
            return
        database, is_numeric = loaded.database, _matches(column, _ANY, _ANY)
        example = database.execute(f"SELECT {column} FROM {loaded.name} WHERE {is_numeric} LIMIT 1").fetchall()
        if not example:
            return
        conditions = (_matches(column, _NOT_MONTH, _MONTH), _matches(column, _MONTH, _NOT_MONTH), is_numeric)
        day_first, month_first, numeric, units = loaded.count_units(*conditions, "true")
        self._votes.update({"day-first": day_first, "month-first": month_first})
        first, last = (f"count(DISTINCT regexp_extract({column}, '{_SHORT_DATE}', {part}))" for part in (1, 2))
        spread = f"SELECT {last} - {first} FROM {loaded.name} WHERE regexp_matches({column}, '{_SHORT_DATE}')"
        lead = 0 if month_first > day_first else database.execute(spread).fetchall()[0][0]
        self._unsure.append((path, example[0][0], numeric, units, lead))

    @property
    def order(self) -> DateOrder | None:
        """It is None while nothing shows the order, and after a tie."""
        lead = self._votes["day-first"] - self._votes["month-first"]
        return self.stated or ("day-first" if lead > 0 else "month-first" if lead < 0 else None)

    def require_order(self, scrutiny: Scrutiny) -> None:
        """Refuse a table in which most units' dates would be lost, or misread, for want of the setting."""
        for path, example, numeric, units, lead in self._unsure:
            if not scrutiny.refuses(numeric, units):
                continue
            # Of dates such as 24/03/13, the part that varies more is seldom the year.
            if lead > scrutiny.spared and self.order != "month-first":
                raise FedveilError(
                    f"The dates in {path}, such as {self.show(example)}, may have the year first. Set date_order to "
                    f'"year-first", "day-first" or "month-first" {_SETTING}'
                )
            # A tie of one against one may be a good file with one odd row.
            votes = self._votes["day-first"]
            if self.order is None and (votes == 0 or votes > scrutiny.spared):
                how = "are both day first and month first" if votes else "could be month first or day first"
                raise FedveilError(
                    f"The dates in {path}, such as {self.show(example)}, {how}. "
                    f'Set date_order to "month-first" or "day-first" {_SETTING}'
                )
