from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedveil.errors import FedveilError
from fedveil_tasks.taxi.reading import traces
from fedveil_tasks.taxi.reading.clock import Stamps

# 10:00 in Chicago.
TEN = 1546358400


def fixes(*rows, header="cab,unix_time,lat,lon,occupied"):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)])


def clock(times):
    return [str(time)[11:] for time in times]


def test_a_trip_runs_from_the_first_occupied_fix_to_the_last(read):
    flags = {"a": [1, 0, 1, 1, 1, 0, 1], "b": ["true", "vacant", "Occupied", "FREE"]}
    rows = [(cab, TEN + 60 * n, 41 + n / 100, -87, flag) for cab in flags for n, flag in enumerate(flags[cab])]
    export = read(fixes(*reversed(rows), ("a", TEN + 1, 41, -87, "?"), ("", TEN, 41, -87, 1)), with_dropoffs=True)
    trips = export.trips
    assert list(zip(clock(trips.times), trips.lat, clock(trips.dropoffs.times), strict=True)) == [
        ("10:02:00", 41.02, "10:02:00"),
        ("10:06:00", 41.06, ""),
        ("10:02:00", 41.02, "10:04:00"),
    ]
    assert export.dropped == {"a fix that begins no trip": 8, "no readable occupancy": 1, "no vehicle": 1}


def test_a_file_can_have_its_own_words(read):
    content = fixes(*(("a", TEN + 60 * n, 41, -87, flag) for n, flag in enumerate([1, 1, 2, 1])))
    with pytest.raises(FedveilError, match="--value occupied=WORD"):
        read(content)
    assert clock(read(content, values={"vacant": "1", "occupied": "2"}).trips.times) == ["10:02:00"]


def test_cabspotting_files_are_one_cab_each(read, tmp_path):
    (tmp_path / "cabs").mkdir()
    for cab, flags in (("a", "0011"), ("b", "1100")):
        lines = (f"37.7 -122.4 {flag} {TEN + 60 * n}\n" for n, flag in enumerate(flags))
        (tmp_path / f"cabs/new_{cab}.txt").write_text("".join(lines))
    export = read(None, name="cabs")
    assert clock(export.trips.times) == ["10:02:00"]
    assert "one vehicle's" in export.notes[0]


def test_the_hour_that_repeats_makes_no_false_trips(read):
    # Vacant through the first 01:00 to 02:00 of 3 November, and on one trip through the second.
    moments = [
        datetime.fromtimestamp(1572760800 + 600 * n + n // 6, ZoneInfo("America/Chicago")) for n in range(-1, 14)
    ]
    rows = [("a", moment, 41, -87, int(moment.fold)) for moment in moments]
    assert len(read(fixes(*rows)).trips) == 1
    local = [(cab, moment.replace(tzinfo=None), *rest) for cab, moment, *rest in rows]
    with pytest.raises(FedveilError, match="daylight saving repeats or skips: 12"):
        read(fixes(*local))


@pytest.mark.parametrize("zone", ["America/Chicago", "Australia/Lord_Howe", "America/Sao_Paulo", "Asia/Kathmandu"])
def test_the_wall_clock_is_zoneinfos(zone):
    seconds = np.arange(1514764800, 1546300800, 1747)
    expected = [datetime.fromtimestamp(each, UTC).astimezone(ZoneInfo(zone)).replace(tzinfo=None) for each in seconds]
    wall = Stamps(seconds.view("datetime64[s]"), np.ones(len(seconds), bool)).on_wall_clock(zone)
    assert wall.tolist() == expected
    back = Stamps(wall, np.zeros(len(seconds), bool)).in_utc(zone)
    assert (back == seconds.view("datetime64[s]"))[~np.isnat(back)].all()
    assert np.isnat(back).sum() <= 5


@pytest.mark.parametrize(
    "events",
    [
        "vehicle,time,type\n7,10:00:00,Pick-up\n7,10:10:00,drop off\n7,10:20:00,pickup\n8,10:00:00,PICKUP\n",
        "Taxi ID,pickup_time,dropoff_time\n7,10:00:00,10:10:00\n7,10:20:00,\n8,10:00:00,\n",
    ],
    ids=["a row for each event", "a row for each trip"],
)
def test_an_event_lies_at_its_vehicles_nearest_fix_within_45_seconds(read, tmp_path, events):
    rows = [("07", -20, 41.1), ("07", 10, 41.2), ("07", 645, 41.3), ("07", 1200 - 46, 41.4), ("9", 0, 41.5)]
    trace = fixes(
        *((cab, TEN + after, lat, -87) for cab, after, lat in rows), ("07", TEN, 0, 0), header="cab,epoch,lat,lon"
    )
    (tmp_path / "gps.csv").write_text(trace)
    export = read(events.replace(",10:", ",2019-01-01 10:"), traces=tmp_path / "gps.csv", with_dropoffs=True)
    assert (export.trips.lat.tolist(), export.trips.dropoffs.lat.tolist()) == ([41.2], [41.3])
    assert export.dropped["no GPS fix within 45 s"] == 2
    assert export.rows_read == events.count("\n") - 1
    assert export.notes == [
        "The traces hold 5 fixes. Rows left out: position 0, 0: 1 (first in row 6 below the header)."
    ]


def test_fixes_are_not_taken_for_trips(read):
    content = fixes(*(("a", TEN + 5 * n, 41, -87, n // 20) for n in range(40)), header="cab,time,lat,lon,status")
    with pytest.raises(FedveilError, match="GPS fixes, and not trips"):
        read(content)
    assert len(read(content, columns={"occupied": "status"}).trips) == 1
    with pytest.raises(FedveilError, match=r"no vehicle column.*vehicle_per_file"):
        read(content.replace("cab,", "box,"), columns={"occupied": "status"})


@pytest.mark.parametrize(
    ("header", "seconds", "values", "advice"),
    [
        ("vehicle,time,lat,lon,type", 600, ("pickup", "dropoff"), "event"),
        ("vehicle,start_time,lat,lon,event", 600, ("pickup", "dropoff"), "event"),
        ("box,time,lat,lon,status", 15, (0, 1), "occupied"),
        ("taxi_id,start_time,lat,lon,occupied", 600, (0, 1), "occupied"),
        ("unit,time,lat,lon,speed", 120, (0, 30), "occupied"),
    ],
)
def test_one_ride_is_not_silently_read_as_many_trips(read, header, seconds, values, advice):
    content = fixes(*(("a", TEN + seconds * n, 41, -87, values[n % 2]) for n in range(40)), header=header)
    with pytest.raises(FedveilError, match=f"not trips.*--column {advice}="):
        read(content)
    assert len(read(content, columns={"pickup_time": header.split(",")[1]}).trips) == 40


def arrays(rows):
    vehicles, flags = np.array([row[1] for row in rows], np.uint64), np.array([row[2] for row in rows], bool)
    return vehicles, np.array([row[0] for row in rows], np.int64).view("datetime64[s]"), flags


def trips_in(rows, find):
    pairs = zip(*find(*arrays(rows)), strict=True)
    return {(rows[first], rows[last] if last != traces.NO_ROW else None) for first, last in pairs}


ROWS = st.lists(st.tuples(st.integers(1, 2), st.booleans()), max_size=25).map(
    lambda rows: [(n, *r) for n, r in enumerate(rows)]
)


@given(ROWS)
def test_to_take_one_trips_events_away_changes_no_other_trip(rows):
    trips = trips_in(rows, traces.pair_events)
    assert len(trips) == sum(row[2] for row in rows)
    for trip in trips:
        start, end = trip
        assert end is None or (end[0] > start[0] and end[1] == start[1] and not end[2])
        assert trips_in([row for row in rows if row not in trip], traces.pair_events) == trips - {trip}


@given(ROWS)
def test_to_take_one_trips_fixes_away_changes_no_other_trip(rows):
    trips = trips_in(rows, traces.occupied_runs)
    for start, end in trips:
        others = [row for row in rows if not (row[1] == start[1] and start[0] <= row[0] <= (end or rows[-1])[0])]
        assert trips_in(others, traces.occupied_runs) == trips - {(start, end)}
