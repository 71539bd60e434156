"""Whatever one row is changed to, the site starts, and a job reads every other row as before."""

from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedveil.tables.headers import Wanted
from fedveil.tables.loading import connect
from fedveil.tables.splitting import Splitter
from fedveil.tables.staging import staged
from fedveil_tasks.nephropathy.reading.hospital import read_site
from fedveil_tasks.taxi.reading.export import read_trips
from support.exports import company, hospital, patients_in, trips_in

# Each of these could close a quote that the changed row opens.
NOTES = [
    "well",
    'ulcer of 1"',
    '"tired, thirsty"',
    '"Seen today.\nFever, cough, no rash, 3 days\n"',
    '"\nsays ""fine"""',
    '", and more"',
    "",
]
PATIENTS = ["id,first_seen,note,age", *(f"p{n},{11 + n}/03/2021,{note},{50 + n}" for n, note in enumerate(NOTES))]
TRIPS = ["time,lat,lon,note", *(f"{11 + n}/03/2021 10:00,41.{n},-87.5,{note}" for n, note in enumerate(NOTES))]

PIECES = [
    b'"',
    b'""',
    b",",
    b", ",
    b" ",
    b"\n",
    b"\r",
    b"\0",
    b"\xe9",
    b"\xff\xfe",
    b"\xef\xbb\xbf",
    b";",
    b"\t",
    b"," * 20,
]
PIECES += [b"03/15/2021", b"03/15/2021 10:00", b"1/2/3", b"infinity", b"1e999", b"x", b"7", b"id,first_seen,note,age"]
PIECES += [b"time,lat,lon,note", b"41.5 -87.5 1 1547413440"]
JUNK = st.lists(st.sampled_from(PIECES) | st.binary(max_size=6), max_size=8).map(b"".join)
# Which row, the span of it to replace, and with what.
CHANGES = st.tuples(st.integers(1, len(NOTES)), st.integers(0, 40), st.integers(0, 80) | st.just(0), JUNK)


def changed(lines, change):
    number, start, length, junk = change
    rows = [line.encode() for line in lines]
    rows[number] = rows[number][:start] + junk + rows[number][start + length :]
    return b"\n".join(rows) + b"\n"


def assert_others_as_before(before, after, number):
    head, tail = before[: number - 1], before[number:]
    assert len(after) >= len(head) + len(tail)
    assert (after[: len(head)], after[len(after) - len(tail) :]) == (head, tail)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "table.csv"

    @cache
    def read(content, *, are_trips):
        path.write_bytes(content)
        if are_trips:
            source = company(path).inspect()
            return trips_in(read_trips(path, source, source.timezone))
        return patients_in(read_site(hospital(path).inspect(), examines=False))

    return read


@pytest.mark.parametrize("lines", [PATIENTS, TRIPS], ids=["patients", "trips"])
@given(change=CHANGES)
@example(change=(1, 0, 0, b'"'))
@example(change=(1, 0, 80, b"\xff\xfe\0"))
@settings(max_examples=20)
def test_a_site_reads_the_other_rows_as_before(read, lines, change):
    before = read(changed(lines, (1, 0, 0, b"")), are_trips=lines is TRIPS)
    assert len(before) == len(NOTES)
    assert_others_as_before(before, read(changed(lines, change), are_trips=lines is TRIPS), change[0])


@pytest.fixture(scope="module")
def split():
    """The cells of each row, by the splitter and DuckDB alone, which is quick enough for many more cases."""
    wanted = Wanted(
        {role: [role] for role in ("id", "first_seen", "age", "time", "lat", "lon")},
        {},
        [],
        unit="id",
        figures=("first_seen", "age", "time", "lat", "lon"),
    )

    def split(content, *, by_line=False):
        header, *lines = content.decode(errors="replace").replace("\r", "\n").split("\n")[:-1]
        chunks = [f"{line}\n" for line in lines]
        with staged(",", 4) as staging:
            Splitter(",", header.split(","), wanted).copy(iter(chunks if by_line else ["".join(chunks)]), staging)
            return [tuple(cell or "" for cell in row) for row in staging.rows(database).fetchall()]

    with connect() as database:
        yield split


@pytest.mark.parametrize("lines", [PATIENTS, TRIPS], ids=["patients", "trips"])
@given(change=CHANGES)
@settings(max_examples=400)
def test_the_other_rows_are_split_as_before_wherever_a_chunk_ends(split, lines, change):
    after = split(changed(lines, change))
    assert_others_as_before(split(changed(lines, (1, 0, 0, b""))), after, change[0])
    assert after == split(changed(lines, change), by_line=True)
