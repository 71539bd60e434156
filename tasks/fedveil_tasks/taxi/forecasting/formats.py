"""A forecast as JSON, CSV or GeoJSON."""

import csv
import io
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from pydantic_core import to_json

from fedveil.tables.cells import as_text
from fedveil_tasks.taxi.forecasting.forecaster import Outlook
from fedveil_tasks.taxi.spec import LEVELS

MEDIA_TYPES = {"json": "application/json", "csv": "text/csv; charset=utf-8", "geojson": "application/geo+json"}
_ROWS_IN_A_PART = 2_000
# Anticlockwise, as GeoJSON asks.
_CORNERS = ((0, 0), (1, 0), (1, 1), (0, 1), (0, 0))


def render(outlook: Outlook, form: str) -> bytes:
    return b"".join(stream(outlook, form))


def stream(outlook: Outlook, form: str) -> Iterator[bytes]:
    """The forecast in parts, so that a large one is never in memory as a whole."""
    if form == "csv":
        return _as_csv(outlook)
    if form == "geojson":
        return _as_json({"type": "FeatureCollection", **about(outlook)}, "features", _features(outlook))
    rows = (row | {"probabilities": dict(zip(LEVELS, chances, strict=True))} for row, chances in forecasts(outlook))
    return _as_json(about(outlook), "forecasts", rows)


def about(outlook: Outlook) -> dict[str, Any]:
    spec = outlook.grid.spec
    return {
        "model": outlook.model,
        "events": spec.events,
        "cell_metres": spec.cell_metres,
        "slot_minutes": spec.slot_minutes,
        "level_starts": spec.level_starts,
        "data_until": outlook.data_until.isoformat(),
        "stale": outlook.is_stale,
        "warnings": outlook.warnings,
    }


def forecasts(outlook: Outlook) -> Iterator[tuple[dict[str, Any], list[float]]]:
    """Slot by slot, and within a slot cell by cell. Each comes with its level probabilities."""
    lat, lon = outlook.grid.position_in(outlook.cells)
    near = outlook.zones.nearest_names(lat, lon) if outlook.zones else [None] * len(lat)
    places = list(zip(outlook.cells.tolist(), lat.round(5).tolist(), lon.round(5).tolist(), near, strict=True))
    for number, time in enumerate(outlook.times):
        start, chances = time.isoformat(), outlook.probabilities[:, number]
        values = chances.argmax(1).tolist(), outlook.expected[:, number].round(3).tolist(), chances.round(6).tolist()
        for (cell, cell_lat, cell_lon, zone), level, expected, each in zip(places, *values, strict=True):
            place = {"time": start, "cell": cell, "lat": cell_lat, "lon": cell_lon, "near": zone}
            yield place | {"level": LEVELS[level], "expected": expected}, each


def _features(outlook: Outlook) -> Iterator[dict[str, Any]]:
    corners = [outlook.grid.position_in(outlook.cells, *corner)[::-1] for corner in _CORNERS]
    rings = np.array(corners).transpose(2, 0, 1).round(6).tolist()
    for (row, chances), ring in zip(forecasts(outlook), rings * len(outlook.times), strict=True):
        properties = row | {f"p_{level}": chance for level, chance in zip(LEVELS, chances, strict=True)}
        yield {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": properties}


def _as_json(head: dict[str, Any], key: str, rows: Iterator[dict[str, Any]]) -> Iterator[bytes]:
    """An object whose last key holds the rows."""
    yield to_json(head | {key: []}).removesuffix(b"]}")
    for number, part in enumerate(_parts(rows)):
        yield b"," * (number > 0) + to_json(part)[1:-1]
    yield b"]}"


def _as_csv(outlook: Outlook) -> Iterator[bytes]:
    header = ["time", "cell", "lat", "lon", "near", "level", "expected", *(f"p_{n}" for n in LEVELS), "stale"]
    rows = (
        [*(row | {"near": as_text(row["near"] or "")}).values(), *chances, str(outlook.is_stale).lower()]
        for row, chances in forecasts(outlook)
    )
    for part in _parts(chain([header], rows)):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(part)
        yield text.getvalue().encode()


def _parts(rows: Iterator[Any]) -> Iterator[list[Any]]:
    while part := list(islice(rows, _ROWS_IN_A_PART)):
        yield part
