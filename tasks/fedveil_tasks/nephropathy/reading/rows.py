"""Patients that come from memory, read by the same rules as a file."""

import csv
import io
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedveil.errors import FedveilError
from fedveil.tables.scratch import naming_a_full_folder
from fedveil_tasks.nephropathy.catalogue import Catalogue
from fedveil_tasks.nephropathy.reading.charts import Charts
from fedveil_tasks.nephropathy.reading.format import ClinicalFormat
from fedveil_tasks.nephropathy.reading.hospital import read_charts
from fedveil_tasks.nephropathy.reading.patient_table import MAX_VISITS


def rows_as_csv(rows: Sequence[Mapping[str, object]]) -> bytes:
    headers = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    # The last column keeps an empty row from reading as a blank line, which would shift the answers.
    table: list[list[object]] = [[*headers, ""]]
    table += [[*map(row.get, headers), "-"] for row in rows]
    csv.writer(text).writerows(map(_as_text, row) for row in table)
    return text.getvalue().encode(errors="replace")


def read_from_memory(
    table: bytes, layout: ClinicalFormat, catalogue: Catalogue, origin: str, most_rows: int = MAX_VISITS
) -> Charts:
    """`table` is CSV, and messages call it `origin`."""
    with naming_a_full_folder(), tempfile.TemporaryDirectory(prefix="fedveil-") as folder:
        path = Path(folder) / "rows.csv"
        path.write_bytes(table)
        try:
            return read_charts(path, layout, catalogue, most_rows=most_rows)
        except FedveilError as error:
            raise FedveilError(str(error).replace(str(path), origin)) from None


def _as_text(cell: object) -> str:
    is_missing = cell is None or (isinstance(cell, float) and math.isnan(cell))
    return "" if is_missing else " ".join(str(cell).split())
