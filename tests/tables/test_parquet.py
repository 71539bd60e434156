"""One value at the limits of its Parquet type costs its own row. DuckDB cannot write these, so the test does."""

import struct

import pytest

from support.exports import read_export, read_patients, trips_in

INT32, INT64, INT96, DOUBLE = 1, 2, 3, 5
SECONDS, DAY, CLOCK = 1615629600, 18699, 36_000


def number(value):
    """As Thrift's compact form writes one that is not negative."""
    value, written = value * 2, b""
    while value > 127:
        written, value = written + bytes([value & 127 | 128]), value >> 7
    return written + bytes([value])


def parquet_of(columns):
    """Two rows. Each column is its name, its physical type, the rest of its schema element, and its plain values."""
    body, chunks, schema = b"PAR1", b"", b"\x48\x04root\x15" + number(len(columns)) + b"\0"
    for name, kind, annotation, values in columns:
        sizes, spelt = (b"\x15" + number(len(values))) * 2, bytes([len(name)]) + name
        page = b"\x15\0" + sizes + b"\x2c\x15\x04\x15\0\x15\x06\x15\x06\0\0" + values
        offset, lengths = b"\x26" + number(len(body)), (b"\x16" + number(len(page))) * 2
        chunks += offset + b"\x1c\x15" + number(kind) + b"\x19\x15\0\x19\x18" + spelt + b"\x15\0\x16\x04"
        chunks += lengths + offset + b"\0\0"
        schema += b"\x15" + number(kind) + b"\x25\0\x18" + spelt + annotation + b"\0"
        body += page
    footer = b"\x15\x02\x19" + bytes([len(columns) + 1 << 4 | 12]) + schema + b"\x16\x04\x19\x1c\x19"
    footer += bytes([len(columns) << 4 | 12]) + chunks + b"\x16" + number(len(body)) + b"\x16\x04\0\0"
    return body + footer + struct.pack("<I", len(footer)) + b"PAR1"


# Each has its physical type, its annotation, and 10:00 on 13 March 2021.
TIMES = {
    "milliseconds": (INT64, b"\x6c\x8c\x12\x1c\x1c\0\0\0\0", SECONDS * 10**3),
    "milliseconds in UTC": (INT64, b"\x25\x12\x4c\x8c\x11\x1c\x1c\0\0\0\0", SECONDS * 10**3),
    "milliseconds with a field id": (INT64, b"\x55\x02\x1c\x8c\x12\x1c\x1c\0\0\0\0", SECONDS * 10**3),
    "microseconds": (INT64, b"\x25\x14", SECONDS * 10**6),
    "nanoseconds": (INT64, b"\x6c\x8c\x12\x1c\x3c\0\0\0\0", SECONDS * 10**9),
    "nanoseconds in UTC": (INT64, b"\x6c\x8c\x11\x1c\x3c\0\0\0\0", SECONDS * 10**9),
    "96 bits": (INT96, b"", (DAY + 2_440_588 << 64) + CLOCK * 10**9),
    "a clock in milliseconds": (INT32, b"\x25\x0e", CLOCK * 10**3),
    "a clock in microseconds": (INT64, b"\x25\x10\x4c\x7c\x12\x1c\x2c\0\0\0\0", CLOCK * 10**6),
    "a clock in nanoseconds": (INT64, b"\x6c\x7c\x12\x1c\x3c\0\0\0\0", CLOCK * 10**9),
}


@pytest.mark.parametrize("is_highest", [True, False])
@pytest.mark.parametrize("name", TIMES)
def test_a_time_at_the_limit_of_its_type(tmp_path, name, is_highest):
    kind, annotation, good = TIMES[name]
    size = {INT32: 4, INT64: 8, INT96: 12}[kind]
    limit = 2 ** (8 * size - 1) - 2 if is_highest else -(2 ** (8 * size - 1))
    times = b"".join(each.to_bytes(size, "little", signed=True) for each in (good, limit))
    columns = [(b"time", kind, annotation, times), (b"date", INT32, b"\x25\x0c", struct.pack("<2i", DAY, DAY))]
    numbers = {b"lat": 41, b"lon": -87, b"age": 50}
    columns += [(header, DOUBLE, b"", struct.pack("<2d", value, value)) for header, value in numbers.items()]
    path = tmp_path / "a.parquet"
    path.write_bytes(parquet_of([*columns, (b"id", INT32, b"", struct.pack("<2i", 1, 2))]))

    export = read_export(path, times_in_utc=True)
    assert (trips_in(export), export.dropped) == ([("2021-03-13T04:00", 41, -87)], {"no readable time": 1})
    assert read_patients(path, columns={"first_seen": "time"}).ids == ["1", "2"]
