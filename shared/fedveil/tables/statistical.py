"""Hands Stata, SPSS and SAS files to DuckDB, as the text that a CSV export of them would hold."""

import codecs
import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyreadstat

from fedveil.errors import FedveilError
from fedveil.tables.batches import Batches, OpenTable
from fedveil.tables.faults import Fault
from fedveil.tables.format import TableFormat
from fedveil.tables.headers import Wanted
from fedveil.tables.splitting import UNDECODABLE
from fedveil.tables.staging import Staging, in_batches
from fedveil.tables.statistical_dates import Program, date_writer, mark_unsure_date
from fedveil.tables.text import MARK_BAD_BYTES

_READERS: dict[str, tuple[Program, Callable[..., Any]]] = {
    ".dta": ("Stata", pyreadstat.read_dta),
    ".sav": ("SPSS", pyreadstat.read_sav),
    ".zsav": ("SPSS", pyreadstat.read_sav),
    ".sas7bdat": ("SAS", pyreadstat.read_sas7bdat),
    ".xpt": ("SAS", pyreadstat.read_xport),
}
# The library stops at a byte that is not in the file's encoding. In this one every byte is, so that we can decode.
_AS_BYTES = "LATIN1"
CHUNK_BYTES = 2**27
# What Python needs for a value, beside its characters.
_VALUE_BYTES = 64
_TRANSPORT_RECORD_BYTES = 80


def open_statistical(path: Path, wanted: Wanted, layout: TableFormat, *, every_column: bool) -> OpenTable:
    """A value that the file declares missing is empty, and one that has a label is that label.

    Without `every_column`, only the first column and those that can have a role are read. The others are NULL.
    """
    file = _File(path, layout)
    positions = wanted.positions(file.headers)
    known = {0}.union(*positions.values(), *wanted.candidates(file.headers).values())
    used, ids = sorted(range(len(file.headers)) if every_column else known), positions.get(wanted.unit, [])
    dates = {position for role in wanted.dates for position in positions.get(role, ())}
    # No setting may change whose a row is, because the unit would get a second budget.
    rows = file.rows(used, labelled=used if layout.value_labels else ids, dates=dates)

    def fill(staging: Staging) -> None:
        for row in rows:
            staging.write(row, Fault.ENCODING if UNDECODABLE in "".join(row) else None)
            if staging.is_full:
                return

    def batches() -> Batches:
        fields = {position: f"#{number}" for number, position in enumerate(used, start=1)}
        columns = ", ".join(f"{fields.get(n, 'NULL::VARCHAR')} AS column{n}" for n in range(len(file.headers)))
        with closing(in_batches(",", len(used), fill)) as staged:
            for source in staged:
                yield f"(SELECT {columns}, fault FROM {source})"

    return OpenTable(file.headers, ["VARCHAR"] * len(file.headers), batches(), fault=f"#{len(file.headers) + 1}")


class _File:
    def __init__(self, path: Path, layout: TableFormat) -> None:
        self._path = path
        self._program, self._reader = _READERS[path.suffix.lower()]
        # The library does not say why it cannot open a file.
        path.open("rb").close()
        # A transport file states no count of rows, so only its length can show that it breaks off.
        if path.suffix.lower() == ".xpt" and path.stat().st_size % _TRANSPORT_RECORD_BYTES:
            raise FedveilError(f"{path} breaks off, or is no SAS transport file.")
        _, self._about = self._read(metadataonly=True)
        if not self._about.column_names:
            raise FedveilError(f"{path} has no columns.")
        self._encoding = self._own_encoding() or layout.encoding
        self.headers = [self._decode(name) for name in self._about.column_names]
        if UNDECODABLE in "".join(self.headers):
            raise UnicodeError

    def rows(
        self, positions: Sequence[int], labelled: Sequence[int], dates: Container[int]
    ) -> Iterator[tuple[str, ...]]:
        names = [self._about.column_names[position] for position in positions]
        writers = [self._writer(name, n in labelled, n in dates) for n, name in zip(positions, names, strict=True)]
        widths = self._about.variable_storage_width
        step, offset = max(CHUNK_BYTES // sum(_VALUE_BYTES + widths[name] for name in names), 1), 0
        while True:
            columns, _ = self._read(usecols=names, row_offset=offset, row_limit=step)
            count = len(columns[names[0]])
            cells = (map(write, columns.pop(name)) for name, write in zip(names, writers, strict=True))
            yield from zip(*cells, strict=True)
            if count < step:
                return
            offset += step

    def _writer(self, name: str, is_labelled: bool, is_date: bool) -> Callable[[Any], str]:
        about = self._about
        labels = about.variable_value_labels.get(name, {}) if is_labelled else {}
        labels = {code: self._decode(label) for code, label in labels.items() if label.strip()}
        as_date = date_writer(self._program, about.original_variable_types[name] or "")
        # Stata's usual type has 32 bits, in which 7.4 is 7.400000095.
        is_narrow = about.readstat_variable_types[name] == "float"

        def write(value: Any) -> str:
            if value in labels:
                return str(labels[value])
            if isinstance(value, str):
                return self._decode(value)
            if value is None or not math.isfinite(value):
                return ""
            if as_date:
                return as_date(value)
            number = str(int(value)) if value == int(value) else str(np.float32(value) if is_narrow else value)
            return mark_unsure_date(self._program, number) if is_date else number

        return write

    def _decode(self, text: str) -> str:
        text = text if text.isascii() else text.encode(_AS_BYTES, "replace").decode(self._encoding, MARK_BAD_BYTES)
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def _own_encoding(self) -> str | None:
        try:
            return codecs.lookup(self._read(metadataonly=True, encoding=None)[1].file_encoding or "").name
        except (FedveilError, LookupError):
            return None

    def _read(self, encoding: str | None = _AS_BYTES, **options: Any) -> Any:
        try:
            # The library's own conversion stops at a date that is out of range.
            return self._reader(
                self._path, output_format="dict", disable_datetime_conversion=True, encoding=encoding, **options
            )
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError):
            raise FedveilError(f"{self._path} is damaged, has a password, or is no {self._program} file.") from None
