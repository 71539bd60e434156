"""Hands a Parquet file to DuckDB, so that no single value stops the reading.

DuckDB converts times as it scans, and stops at one that is out of range. If a file has such a time, DuckDB is given a
copy whose footer calls those columns plain integers, and each value is converted by itself afterwards.
"""

import glob
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import duckdb

from fedveil.tables.batches import BATCH_ROWS, Batches, OpenTable
from fedveil.tables.scratch import scratch_file

# Each column whose values may be out of range, and how many nanoseconds its unit is.
_CHECKED_COLUMNS = """
SELECT name, CASE WHEN contains(kind, 'MILLI') THEN 1000000 WHEN contains(kind, 'MICRO') THEN 1000 ELSE 1 END
FROM (
    SELECT name, coalesce(converted_type, regexp_replace(upper(logical_type), '\\w+=<NULL>', '', 'g')) AS kind
    FROM parquet_schema(getvariable('parquet'))
)
WHERE regexp_matches(kind, '^TIME(_|TYPE|STAMP.*MILLI)')
"""
_NANOSECONDS_A_DAY = 86_400 * 10**9
# The footer ends with its own length and the word PAR1.
_TAIL_BYTES = 8
# In Thrift's compact form, what may follow a column's name: its converted type, its field id, and its logical type.
_AFTER_THE_NAME = rb"(\x25[\x0e\x10\x12])?((?:[\x35\x55][\x80-\xff]*[\x00-\x7f])?)([\x1c\x4c\x6c](?=[\x7c\x8c]))?"
# TIME_MILLIS becomes INT_32, and TIME_MICROS and TIMESTAMP_MILLIS become INT_64.
_AS_INTEGER = {b"": b"", b"\x25\x0e": b"\x25\x22", b"\x25\x10": b"\x25\x24", b"\x25\x12": b"\x25\x24"}
# This moves the logical type to a field that Parquet does not have, and that readers therefore skip.
_TO_UNKNOWN_FIELD = 0x90


@contextmanager
def open_parquet(database: duckdb.DuckDBPyConnection, path: Path, *, is_limited: bool) -> Iterator[OpenTable]:
    """A time that is out of range is NULL, and a byte that is not UTF-8 is `?`."""
    rows = _scan(database, glob.escape(str(path.absolute())))
    headers, units = rows.columns, dict(database.execute(_CHECKED_COLUMNS).fetchall())
    checked = {
        number: (header, str(kind))
        for number, (header, kind) in enumerate(zip(headers, rows.types, strict=True), start=1)
        if header in units and str(kind).startswith("TIME")
    }
    if _can_read(rows, checked):
        yield _table(rows, headers, is_limited)
        return
    with scratch_file() as copy:
        with path.open("rb") as file:
            shutil.copyfileobj(file, copy)
        _call_integers(copy, [header for header, _ in checked.values()])
        times = {number: _as_time(f"#{number}", kind, units[header]) for number, (header, kind) in checked.items()}
        columns = (f"{times.get(number, f'#{number}')} AS field{number}" for number in range(1, len(headers) + 1))
        yield _table(_scan(database, f"/dev/fd/{copy.fileno()}").project(", ".join(columns)), headers, is_limited)


def _table(rows: duckdb.DuckDBPyRelation, headers: list[str], is_limited: bool) -> OpenTable:
    def batches() -> Batches:
        rows.create_view("parquet_rows")
        if not is_limited:
            yield "parquet_rows"
            return
        for offset in range(0, max(len(rows), 1), BATCH_ROWS):
            yield f"(FROM parquet_rows LIMIT {BATCH_ROWS} OFFSET {offset})"

    return OpenTable(headers, list(map(str, rows.types)), batches())


def _scan(database: duckdb.DuckDBPyConnection, pattern: str) -> duckdb.DuckDBPyRelation:
    database.execute("SET VARIABLE parquet = ?", [pattern])
    # As nanoseconds, the old 96-bit times become infinite when they are out of range.
    options = "hive_partitioning = false, utf8_validation = 'replace', int96_as = 'timestamp_ns'"
    return database.sql(f"FROM read_parquet(getvariable('parquet'), {options})")


def _can_read(rows: duckdb.DuckDBPyRelation, columns: Iterable[int]) -> bool:
    try:
        if digests := ", ".join(f"bit_xor(hash(#{number}))" for number in columns):
            rows.aggregate(digests).fetchall()
    except (duckdb.ConversionException, duckdb.InvalidInputException):
        return False
    return True


def _as_time(column: str, kind: str, nanoseconds: int) -> str:
    if kind.startswith("TIMESTAMP"):
        return f"try(epoch_ms({column}))::{kind}"
    clock = f"(make_timestamp_ns({column}::BIGINT * {nanoseconds})::VARCHAR)[12:]::{kind}"
    return f"CASE WHEN {column} BETWEEN 0 AND {_NANOSECONDS_A_DAY // nanoseconds - 1} THEN try({clock}) END"


def _call_integers(file: IO[bytes], names: list[str]) -> None:
    """Change the type of these columns in the file's footer, which keeps its length."""

    def as_integer(found: re.Match[bytes]) -> bytes:
        name, converted, field_id, logical = found.groups(b"")
        return name + _AS_INTEGER[converted] + field_id + bytes(mark + _TO_UNKNOWN_FIELD for mark in logical)

    file.seek(-_TAIL_BYTES, os.SEEK_END)
    length = int.from_bytes(file.read(4), "little")
    start = file.seek(-_TAIL_BYTES - length, os.SEEK_END)
    footer = file.read(length)
    for name in names:
        spelt = rb"(\x18[\x80-\xff]?[\x00-\x7f]" + re.escape(name.encode()) + b")"
        footer = re.sub(spelt + _AFTER_THE_NAME, as_integer, footer)
    file.seek(start)
    file.write(footer)
    file.flush()
