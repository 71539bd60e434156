"""Hands CSV text to DuckDB, whatever its separator, its line ends or the title above it."""

import codecs
import csv
import gzip
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

import duckdb

from fedveil.tables.faults import MAX_ROW_BYTES
from fedveil.tables.format import TableFormat
from fedveil.tables.headers import MAX_TITLE_LINES, Wanted
from fedveil.tables.splitting import UNDECODABLE, Splitter
from fedveil.tables.staging import staged

_SEPARATORS = ",;\t|"
_MAX_HEADER_CHARACTERS = 100_000
_CHUNK_CHARACTERS = 2**18

# Unlike "replace", this tells a bad byte from a replacement character that the file really holds.
_MARK_BAD_BYTES = "fedveil-mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (UNDECODABLE, error.end))


@contextmanager
def open_text(
    database: duckdb.DuckDBPyConnection, path: Path, wanted: Wanted, layout: TableFormat
) -> Iterator[tuple[duckdb.DuckDBPyRelation, list[str]]]:
    """The rows, as `Staging` lays them out, and the headers."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=layout.encoding, errors=_MARK_BAD_BYTES) as text:
        top = [read_line(text, MAX_ROW_BYTES) for _ in range(MAX_TITLE_LINES + 1)]
        top[0] = top[0].removeprefix("\ufeff")
        separator, headers, skipped = _find_header([line[:_MAX_HEADER_CHARACTERS] for line in top], wanted, layout)
        with staged(separator, len(headers)) as staging:
            chunks = chain(["".join(top[skipped:]) or "\n"], _chunks(text))
            Splitter(separator, headers, wanted, layout.multiline_cells).copy(chunks, staging)
            yield staging.rows(database), headers


def read_line(text: IO[str], limit: int) -> str:
    """The next line with its end, or nothing after the last. One past the limit is cut, but stays past it."""
    line = rest = text.readline(limit + 1)
    while rest and not rest.endswith("\n"):
        rest = text.readline(_CHUNK_CHARACTERS)
    return line if not line or line.endswith("\n") else f"{line}\n"


def _chunks(text: IO[str]) -> Iterator[str]:
    while chunk := text.read(_CHUNK_CHARACTERS):
        yield chunk if chunk.endswith("\n") else chunk + (read_line(text, MAX_ROW_BYTES) or "\n")


def _find_header(top: list[str], wanted: Wanted, layout: TableFormat) -> tuple[str, list[str], int]:
    """The separator, the headers, and how many lines lie above the first row."""
    if layout.header:
        return *_split_header(layout.header), 0
    (separator, number), headers = wanted.find_header(
        ((separator, number), next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(top, start=1)
        for separator in _SEPARATORS
    )
    is_met, lines = wanted.is_met(headers), [line.strip() for line in top if line.strip()]
    for pattern, header in wanted.implied_headers.items():
        # In a file without a header, one row that looks like a header is outvoted.
        fitting = sum(bool(re.fullmatch(pattern, line)) for line in lines)
        if fitting > (len(lines) / 2 if is_met else 0):
            return *_split_header(header), 0
    if wanted.implied_headers and not is_met and len(lines) < 2:
        return separator, [header.replace(UNDECODABLE, "?") for header in headers], number
    doubted = top[number - 1] if is_met else "".join(top)
    if UNDECODABLE in doubted or ("\0" in doubted and not is_met) or doubted.count("\0") > len(doubted) / 3:
        raise UnicodeError
    return separator, headers, number


def _split_header(line: str) -> tuple[str, list[str]]:
    separator = next((mark for mark in _SEPARATORS if mark in line), " ")
    return separator, line.split(separator)
