"""Writes charts as plain tables that read back the same."""

import csv
import math
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fedveil_tasks.nephropathy.catalogue import MODALITIES, Feature
from fedveil_tasks.nephropathy.reading.charts import Charts, Events, date_of


def write_charts(charts: Charts, folder: Path) -> dict[str, Any]:
    """For a simulation's own daemons, never for a spreadsheet. Returns the keys of a Source that reads them."""
    visits, columns = charts.visits, charts.catalogue.columns
    copies: dict[str, str] = {}

    def copied(file: str) -> str:
        if file and file not in copies:
            copies[file] = f"images/{len(copies)}{Path(file).suffix}"
            (folder / "images").mkdir(exist_ok=True)
            if Path(file).is_file():
                shutil.copyfile(file, folder / copies[file])
        return copies.get(file, "")

    def attach(name: str, events: Events, headers: Sequence[str], cells: Iterable[Sequence[str]]) -> dict[str, Any]:
        if not len(events):
            return {}
        rows = (
            (charts.ids[patient], *(("", "", repr(day)) if is_relative else (_date(taken), _date(day), "")), *rest)
            for patient, day, taken, is_relative, rest in zip(
                events.patient, events.day.tolist(), events.taken.tolist(), events.is_relative, cells, strict=True
            )
        )
        _write(folder / f"{name}.csv", ("id", "date", "result_date", "days", *headers), rows)
        return {name: {"path": f"{name}.csv"}}

    days = {"index_date": visits.index_day, "first_seen": visits.first_seen, "birth_date": visits.birth_day}
    optional = {name: [_date(day) for day in column] for name, column in days.items()} | {"text": list(visits.text)}
    optional |= {modality: [copied(file) for file in getattr(visits, modality)] for modality in MODALITIES}
    # An empty column would be reported as a fault.
    optional = {name: cells for name, cells in optional.items() if any(cells)}
    rows = (
        (charts.ids[patient], *map(_value, columns.values(), own.tolist()), *rest)
        for patient, own, *rest in zip(visits.patient, visits.values, *optional.values(), strict=True)
    )
    _write(folder / "patients.csv", ("id", *columns, *optional), rows)
    names, measured = list(columns), charts.measurements
    values = (
        (names[column], _value(columns[names[column]], value))
        for column, value in zip(measured.column, measured.content.tolist(), strict=True)
    )
    keys = {"path": "patients.csv"} | attach("labs", measured, ("code", "value"), values)
    keys |= attach("notes", charts.notes, ("text",), ((text,) for text in charts.notes.content))
    for modality, events in charts.images.items():
        keys |= attach(modality, events, ("file",), ((copied(file),) for file in events.content))
    return keys


def _write(path: Path, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(headers)
        writer.writerows([" ".join(cell.split()) for cell in row] for row in rows)


def _date(day: float) -> str:
    return "" if math.isnan(day) else str(date_of(day))


def _value(feature: Feature, value: float) -> str:
    return "" if math.isnan(value) else list(feature.levels)[int(value)] if feature.levels else repr(value)
