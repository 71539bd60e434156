"""What a model's folder says of a taxi job, and its grid for other programs."""

import json
from typing import Any

from fedveil.plugin.spec import Description
from fedveil.privacy.sensitivity import Days
from fedveil_tasks.taxi.grid import Grid
from fedveil_tasks.taxi.spec import LEVELS, TaxiSpec

GRID_FILE = "grid.json"
GRID_VERSION = 1


def describe(spec: TaxiSpec) -> Description:
    return Description(
        predicts=f"{spec.counted} in a cell of {spec.cell_metres:,} m over {spec.slot_minutes} minutes, as the chance "
        f"of each level ({', '.join(spec.level_names)}), within {spec.area}.",
        inputs=_inputs(spec),
        period=str(Days(spec.start, spec.end)),
        table=spec.model_dump(exclude_none=True),
        files={GRID_FILE: json.dumps(_grid(spec), indent=2) + "\n"},
        metrics=f"They score the shared model on the {spec.evaluate_on} part of the period, in each site's active "
        "cells. The intervals cover the noise alone.",
        example='forecast = model.predict("trips.csv", hours=3)',
    )


def _inputs(spec: TaxiSpec) -> tuple[str, ...]:
    place = (
        "The site's usual demand in the cell, overall and at that hour"
        if spec.inputs == "demand"
        else "The cell's position"
    )
    lags = [f"The cell's counts {', '.join(map(str, spec.lags))} slot(s) earlier"] if spec.lags else []
    return (place, f"The time of day and the day of the week, in {spec.timezone}", *lags)


def _grid(spec: TaxiSpec) -> dict[str, Any]:
    grid = Grid(spec)
    x, y = grid.origin
    return {
        "version": GRID_VERSION,
        "area": spec.area.model_dump(),
        "projection": grid.projection,
        "origin": {"x": x, "y": y},
        "cell_metres": spec.cell_metres,
        "rows": grid.rows,
        "columns": grid.columns,
        "cell_numbering": "cell = row * columns + column, where row = floor((y - origin.y) / cell_metres) and "
        "column = floor((x - origin.x) / cell_metres) for a position projected to x and y",
        "timezone": spec.timezone,
        "start": spec.start.isoformat(),
        "end": spec.end.isoformat(),
        "slot_minutes": spec.slot_minutes,
        "slots": spec.slots,
        "slot_numbering": "From 0 at 00:00 on start, by the wall clock",
        "events": spec.events,
        "levels": [{"name": name, "least": least} for name, least in zip(LEVELS, (0, *spec.level_starts), strict=True)],
    }
