"""A private copy of a table's rows, as CSV that DuckDB can always read."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import duckdb

from fedveil.tables.faults import MAX_ROW_BYTES, Fault

# Some exports end each row with empty fields that the header lacks.
SURPLUS_FIELDS = 8
# Of a row that is too long, this many characters of each cell are kept, to show whose it is.
_STUB = 100


class Staging:
    """Each row has the table's columns, then room for surplus fields, and last its fault."""

    def __init__(self, file: IO[bytes], separator: str, width: int) -> None:
        self._file, self._separator, self._fields = file, separator, width + SURPLUS_FIELDS
        self._has_quotes = False
        # DuckDB would take the first row's first character for a byte-order mark.
        file.write(b"\n")

    def write_plain(self, lines: bytes) -> None:
        """Add well-formed lines as they are. None may have enough fields to reach the column of faults."""
        self._has_quotes = self._has_quotes or b'"' in lines
        self._file.write(lines)

    def write(self, cells: Sequence[str], fault: Fault | None = None) -> None:
        line = self._line_of(cells, fault)
        if len(line) > MAX_ROW_BYTES:
            stub = min(_STUB, MAX_ROW_BYTES // (8 * len(cells)))
            line = self._line_of([cell[:stub] for cell in cells], Fault.LENGTH)
        self.write_plain(line)

    def _line_of(self, cells: Sequence[str], fault: Fault | None) -> bytes:
        fields = ['"' + cell.replace('"', '""') + '"' for cell in cells]
        if fault:
            fields += [*[""] * (self._fields - len(cells)), str(fault.value)]
        return (self._separator.join(fields) + "\n").encode(errors="replace")

    def rows(self, database: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyRelation:
        self._file.seek(0)
        return database.read_csv(
            f"/dev/fd/{self._file.fileno()}",
            auto_detect=False,
            header=False,
            sep=self._separator,
            quotechar='"',
            escapechar='"',
            columns={f"field{index}": "VARCHAR" for index in range(self._fields)} | {"fault": "TINYINT"},
            null_padding=True,
            max_line_size=MAX_ROW_BYTES + 2**16,
            # Padding and line breaks within quotes go together only in the serial reader.
            parallel=not self._has_quotes,
        )


@contextmanager
def staged(separator: str, width: int) -> Iterator[Staging]:
    # The file has no name on disk, so that not even a crash leaves private rows behind.
    with tempfile.TemporaryFile() as file:
        yield Staging(file, separator, width)
