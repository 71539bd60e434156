"""What the page shows: cells, and a value for each in every frame of the slider."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedveil.errors import FedveilError
from fedveil_tasks.taxi.grid import Cells, Integers
from fedveil_tasks.taxi.overview import Overview
from fedveil_tasks.taxi.reading.zones import Zones
from fedveil_tasks.taxi.spec import Area

if TYPE_CHECKING:
    from fedveil_tasks.taxi.forecasting.forecaster import Outlook

MAX_MAP_CELLS = 50_000


def forecast_view(outlook: "Outlook") -> dict[str, Any]:
    spec = outlook.grid.spec
    low = spec.level_starts[0]
    return _geography(outlook.grid, outlook.cells, outlook.zones, spec.area) | {
        "title": "Demand forecast",
        "about": f"Model {outlook.model}. Trips up to {outlook.data_until:%Y-%m-%d %H:%M}.",
        "warnings": outlook.warnings,
        "measure": f"{spec.counted} expected in {spec.slot_minutes} minutes",
        "steps": [low / 10, low / 2, *spec.level_starts],
        "frames": [f"{time:%a %d %b %Y, %H:%M}" for time in outlook.times],
        "values": outlook.expected.T.round(2).tolist(),
        "levels": spec.level_names,
        "percents": (outlook.probabilities.transpose(1, 0, 2) * 100).round().astype(int).tolist(),
    }


def export_view(overview: Overview, name: str) -> dict[str, Any]:
    cells, positions = np.unique(overview.cell_of_trip, return_inverse=True)
    geography = _geography(overview.plane, cells, overview.export.zones, overview.suggested_area)
    times = overview.trips.times
    hours = times.astype("datetime64[h]").view(np.int64) % 24
    by_hour = np.bincount(hours * len(cells) + positions, minlength=24 * len(cells)).reshape(24, -1)
    first, last = (time.astype("datetime64[D]") for time in (times.min(), times.max()))
    return geography | {
        "title": f"Pickups in {name}",
        "about": f"{len(times):,} trips, {first} to {last}. These counts are exact, so keep this page at the site.",
        "warnings": [],
        "measure": "Pickups over all days",
        "steps": _rising_steps(by_hour),
        "frames": ["All hours", *(f"{hour:02}:00 to {hour:02}:59" for hour in range(24))],
        "values": np.vstack([by_hour.sum(0), by_hour]).tolist(),
    }


def _geography(plane: Cells, cells: Integers, zones: Zones | None, area: Area) -> dict[str, Any]:
    """Lengths are in cells, east and south of the area's north-west corner."""
    if len(cells) > MAX_MAP_CELLS:
        raise FedveilError(f"{len(cells):,} cells are past a map's limit of {MAX_MAP_CELLS:,}. Use larger cells.")
    (left, right), (top, bottom) = plane.to_plane(np.array([area.north, area.south]), np.array([area.west, area.east]))
    left, top = np.floor(left), np.ceil(top)

    def outline(ring: NDArray[np.float64]) -> str:
        x, y = plane.to_plane(ring[:, 1], ring[:, 0])
        return " ".join(f"{east - left:.2f},{top - north:.2f}" for east, north in zip(x, y, strict=True))

    row, column = np.divmod(cells, plane.columns)
    lat, lon = plane.position_in(cells)
    return {
        "width": float(right - left),
        "height": float(top - bottom),
        "cell_metres": plane.metres,
        "x": (column - left).tolist(),
        "y": (top - row - 1).tolist(),
        "positions": [f"{north:.4f}, {east:.4f}" for north, east in zip(lat, lon, strict=True)],
        "near": zones.nearest_names(lat, lon) if zones else None,
        "outlines": [outline(ring) for ring in zones.outlines] if zones else [],
    }


def _rising_steps(counts: Integers) -> Sequence[int]:
    """Five round numbers from 1 to about the largest count."""
    steps = np.geomspace(1, max(int(counts.max()), 16), 5)
    return [int(float(f"{step:.1g}")) for step in steps]
