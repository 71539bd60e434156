"""Trips, however they were exported."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedveil.tables.loading import connect

_LONGEST_BREAK_DAYS = 3
_STRAY_SHARE = 0.002
_MOST_LATE_STRAYS = 20

Times = NDArray[np.datetime64]
Degrees = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Trips:
    """Their pickups. A position that is not known is NaN."""

    times: Times
    """Wall-clock time in the job's zone."""
    lat: Degrees
    lon: Degrees
    dropoffs: "Trips | None" = None
    """The other end of each, if it was asked for and the export has it. A time that is not known is NaT."""

    def __len__(self) -> int:
        return len(self.times)

    def select(self, rows: NDArray[Any]) -> "Trips":
        dropoffs = None if self.dropoffs is None else self.dropoffs.select(rows)
        return Trips(self.times[rows], self.lat[rows], self.lon[rows], dropoffs)


def usual_span(times: Times) -> tuple[np.datetime64, np.datetime64]:
    """The first and last time, but for a few strays that lie days from the rest, as mistyped years do."""
    days = times.astype("datetime64[D]").view(np.int64)
    by_day = np.bincount(days - days.min())
    used = np.flatnonzero(by_day)
    # Stretches of days with no long break in them. Where trips are few, breaks of weeks are usual.
    low, high = np.searchsorted(by_day.cumsum(), [0.05 * len(times), 0.95 * len(times)])
    stretch = np.cumsum(np.diff(used, prepend=0) > max(_LONGEST_BREAK_DAYS, 100 * (high - low) / len(times)))
    sizes = np.bincount(stretch, by_day[used])
    is_stray = sizes < _STRAY_SHARE * len(times)
    # The first trips after an outage are few too.
    is_stray[-1] &= sizes[-1] < _MOST_LATE_STRAYS
    kept = used if is_stray.all() else used[~is_stray[stretch]]
    inside = times[(days >= days.min() + kept[0]) & (days <= days.min() + kept[-1])]
    return inside.min(), inside.max()


def join_trips(parts: Sequence[Trips]) -> Trips:
    ends = [part.dropoffs for part in parts if part.dropoffs is not None]
    times, lat, lon = (np.concatenate([getattr(part, name) for part in parts]) for name in ("times", "lat", "lon"))
    return Trips(times, lat, lon, join_trips(ends) if len(ends) == len(parts) else None)


def write_trips(path: Path, trips: Trips, sites: NDArray[np.str_] | None = None) -> None:
    columns: dict[str, NDArray[Any]] = {} if sites is None else {"company": sites}
    for name, end in (("pickup", trips), ("dropoff", trips.dropoffs)):
        if end is not None:
            columns |= {
                f"{name}_time": end.times.astype("datetime64[us]"),
                f"{name}_lat": end.lat,
                f"{name}_lon": end.lon,
            }
    with connect() as database:
        database.register("trips", columns)
        database.table("trips").write_parquet(str(path.absolute()))
