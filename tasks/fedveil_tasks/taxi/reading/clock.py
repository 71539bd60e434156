"""Converts between a zone's wall clock and UTC, across changes of daylight saving."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from fedveil_tasks.taxi.trips import Mask, Times

_DAY, _QUARTER_HOUR = 86_400, 900
_EPOCH = datetime(1970, 1, 1)


@dataclass(frozen=True)
class Stamps:
    """Times as they were written: each is UTC, or else on the local wall clock."""

    values: Times
    is_utc: Mask

    def on_wall_clock(self, zone: str) -> Times:
        if not self.is_utc.any():
            return self.values
        times = self.values.copy()
        times[self.is_utc] = to_wall_clock(times[self.is_utc], zone)
        return times

    def in_utc(self, zone: str) -> Times:
        """A wall-clock time that daylight saving repeats or skips is NaT."""
        times, local = self.values.copy(), ZoneInfo(zone)
        wall = times[~self.is_utc]
        earlier = _offsets(wall, lambda moment: moment.replace(tzinfo=local).utcoffset())
        later = _offsets(wall, lambda moment: moment.replace(tzinfo=local, fold=1).utcoffset())
        times[~self.is_utc] = np.where(earlier == later, wall - earlier, np.datetime64("NaT"))
        return times


def to_wall_clock(times: Times, zone: str) -> Times:
    local = ZoneInfo(zone)
    return times + _offsets(times, lambda moment: moment.replace(tzinfo=UTC).astimezone(local).utcoffset())


def _offsets(times: Times, offset_at: Callable[[datetime], timedelta | None]) -> NDArray[np.timedelta64]:
    """Asks once for each day, and for each quarter hour of the days on which the clocks change."""

    def ask(starts: NDArray[np.int64]) -> NDArray[np.timedelta64]:
        return np.array([offset_at(_EPOCH + timedelta(seconds=start)) for start in starts.tolist()], "timedelta64[s]")

    seconds = np.where(np.isnat(times), 0, times.astype("datetime64[s]").view(np.int64))
    first_day = seconds.min(initial=0) // _DAY
    days = seconds // _DAY - first_day
    used = np.flatnonzero(np.bincount(days))
    at_start, at_end = np.zeros((2, days.max(initial=0) + 1), "timedelta64[s]")
    at_start[used], at_end[used] = ask((used + first_day) * _DAY), ask((used + first_day + 1) * _DAY - 1)
    offsets: NDArray[np.timedelta64] = at_start[days]
    changing = (at_start != at_end)[days]
    quarters, positions = np.unique(seconds[changing] // _QUARTER_HOUR, return_inverse=True)
    offsets[changing] = ask(quarters * _QUARTER_HOUR)[positions]
    return offsets
