"""What an export holds, for its owner to see before joining anything. It is exact, and stays at the site."""

from collections import Counter
from dataclasses import dataclass
from datetime import date, datetime

import numpy as np

from fedveil.errors import FedveilError
from fedveil_tasks.taxi.grid import Cells, Grid, Integers
from fedveil_tasks.taxi.reading.export import Export, describe_dropped
from fedveil_tasks.taxi.source import Coverage, Gap
from fedveil_tasks.taxi.spec import Area
from fedveil_tasks.taxi.trips import Mask, Times, Trips, usual_span

# No job's area spans more than twice this.
_FURTHEST_DEGREES = 10
# Cells go on beyond the suggested area, far enough to hold every trip that is not too far.
_MARGIN_METRES = 2_500_000
_SHORTEST_GAP_HOURS = 3
# An empty stretch is a gap if so many trips would usually have come in it.
_TRIPS_MISSED = 30
_LEAST_SHARE_OF_A_DAY = 0.05
_MAX_GAPS = 100


@dataclass(frozen=True)
class Overview:
    export: Export
    trips: Trips
    dropped: Counter[str]
    examples: dict[str, str]
    """For each reason, where its first row lies."""
    plane: Cells
    cell_of_trip: Integers
    suggested_area: Area
    suggested: Coverage

    @staticmethod
    def of(export: Export, coverage: Coverage, cell_metres: int, grid: Grid | None) -> "Overview":
        """On the job's grid if there is one, and else on cells around the trips."""
        trips = export.trips
        is_used, reasons = grid.reasons(trips, coverage) if grid else _reasons(trips, coverage)
        dropped = Counter({reason: int(rows.sum()) for reason, rows in reasons.items()}) + export.dropped
        examples = export.sieve.examples | {
            reason: export.place_of(int(rows.argmax())) for reason, rows in reasons.items() if rows.any()
        }
        if not is_used.any():
            raise FedveilError(f"No trip is left. Rows left out: {describe_dropped(dropped)}.")
        trips = trips if is_used.all() else trips.select(is_used)
        # A sample is as good for finding the area, and far quicker.
        sample = trips.select(np.arange(0, len(trips), len(trips) // 200_000 + 1))
        area = _area_around(sample)
        plane = grid or Cells(area, cell_metres, margin=_MARGIN_METRES // cell_metres)
        cells = plane.cell_of(trips.lat, trips.lon)
        suggested = _suggest_coverage(export.trips.times, coverage)
        return Overview(export, trips, dropped, examples, plane, cells, area, suggested)


def _reasons(trips: Trips, coverage: Coverage) -> tuple[Mask, dict[str, Mask]]:
    if not len(trips):
        return np.zeros(0, bool), {}
    in_gap = np.zeros(len(trips), bool)
    for start, end in coverage.spans_without_records():
        if start != end:
            in_gap |= (trips.times >= np.datetime64(start, "s")) & (trips.times < np.datetime64(end, "s"))
    is_far = np.zeros(len(trips), bool)
    for degrees in (trips.lat, trips.lon):
        is_far |= np.abs(degrees - np.quantile(degrees, 0.5, method="lower")) > _FURTHEST_DEGREES
    return ~(in_gap | is_far), {"in a declared gap": in_gap, "far from all other trips": is_far & ~in_gap}


def _area_around(trips: Trips) -> Area:
    """It holds nearly all the trips, and its edges are round numbers."""
    (south, north), (west, east) = (np.quantile(degrees, [0.001, 0.999]) for degrees in (trips.lat, trips.lon))
    low, high = np.floor(np.array([south, west]) * 20 - 0.2) / 20, np.ceil(np.array([north, east]) * 20 + 0.2) / 20
    low, high = low.clip([-85, -180], [84.95, 179.95]), high.clip([-84.95, -179.95], [85, 180])
    (south, west), (north, east) = low.tolist(), np.minimum(high, low + 2 * _FURTHEST_DEGREES - 0.5).round(2).tolist()
    return Area(south=south, west=west, north=north, east=east)


def _suggest_coverage(times: Times, declared: Coverage) -> Coverage:
    first, last = (time.astype("datetime64[D]") for time in usual_span(times))
    hours = (times - first) // np.timedelta64(1, "h")
    length = ((last - first).item().days + 1) * 24
    by_day = np.bincount(hours[(hours >= 0) & (hours < length)], minlength=length).reshape(-1, 24)

    # A month's export often has a few trips from the days around it.
    totals = by_day.sum(1)
    full_days = np.flatnonzero(totals >= _LEAST_SHARE_OF_A_DAY * np.median(totals[totals > 0]))
    first, last, by_day = first + full_days[0], first + full_days[-1], by_day[full_days[0] : full_days[-1] + 1]

    # What is usual for each hour of each weekday, on the days that have trips. A firm that never works on Sundays
    # has no gap then.
    usual = np.zeros(by_day.shape)
    for weekday in range(min(7, len(by_day))):
        days = by_day[weekday::7]
        usual[weekday::7] = np.median(days[days.any(1)] if days.any(1).mean() > 0.25 else days, axis=0)
    if len(by_day) < 14:
        usual[:] = np.median(by_day, axis=0)
    edges = np.flatnonzero(np.diff(by_day.ravel() == 0, prepend=False, append=False)).reshape(-1, 2)
    missed = np.diff(np.append(0, usual.cumsum())[edges], axis=1).ravel()
    is_gap = (missed >= _TRIPS_MISSED) & (edges[:, 1] - edges[:, 0] >= _SHORTEST_GAP_HOURS)

    def moment(hour: int) -> datetime:
        return datetime.fromisoformat(str(first + np.timedelta64(hour, "h")))

    found = [Gap(start=moment(start), end=moment(end)) for start, end in edges[is_gap].tolist()]
    new = [gap for gap in found if not any(old.start <= gap.start and gap.end <= old.end for old in declared.gaps)]
    opened, closed = (date.fromisoformat(str(day)) for day in (first, last + 1))
    return Coverage(opened=opened, closed=closed, gaps=tuple(new[:_MAX_GAPS]))
