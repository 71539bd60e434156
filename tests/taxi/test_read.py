import gzip
from dataclasses import replace
from datetime import date, datetime, time

import duckdb
import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedveil.errors import FedveilError
from fedveil_tasks.taxi.reading.export import read_trips
from fedveil_tasks.taxi.reading.format import TripFormat
from fedveil_tasks.taxi.trips import Trips, write_trips

CLEAN = (
    "company,pickup_time,pickup_lat,pickup_lon\nAce,2019-01-13 15:04:00,41.5,-87.25\nBee,2019-02-01 00:30:00,42,-87.5\n"
)
TIMES = np.array(["2019-01-13T15:04", "2019-02-01T00:30"], "datetime64[us]")
HEADER = "time,lat,lon\n"


def assert_clean(export):
    np.testing.assert_array_equal(export.trips.times, TIMES)
    assert (export.trips.lat.tolist(), export.trips.lon.tolist()) == ([41.5, 42], [-87.25, -87.5])
    assert not export.dropped


SAVED_AS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r", 1).replace("\n", "\r\n", 1),
    "title": 'sep=,\n"Trips, by time",,\n\n' + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "upper case": CLEAN.replace("pickup_", "PICKUP ").replace("company", "Company"),
    "full-width digits": CLEAN.translate({ord(narrow): ord(narrow) + 0xFEE0 for narrow in "0123456789.-:"}),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "\n".join(",".join(f'"{field}"' for field in line.split(",")) for line in CLEAN.splitlines()),
    "surplus fields": CLEAN.replace("25\n", "25,,\n"),
    "line break in a field": CLEAN.replace("lon\n", "lon,note\n").replace("25\n", '25,"2 lines,\nor, if not, 3"\n'),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form):
    export = read(SAVED_AS[form], site_column="company")
    assert_clean(export)
    assert [export.site_names[site] for site in export.site_of_trip] == ["Ace", "Bee"]


@pytest.mark.parametrize(
    "times",
    [
        ("2019-01-13T15:04", "2019-02-01T00:30:00.000"),
        ("2019/1/13 15:04", "2019.02.01 0:30"),
        ("1/13/2019 3:04 PM", "02/01/2019 12:30:00 am"),
        ("13.01.2019 15:04", "01.02.2019 00:30"),
        ("13/1/19 15:04", "1/2/19 0:30"),
        ("13-Jan-2019 15:04", "February 1, 2019 12:30 AM"),
        ("2019-01-13T21:04:00Z", "2019-02-01 06:30:00 UTC"),
        ("2019-01-13 22:04:00+01:00", "2019-02-01T00:30:00-0600"),
        ("1547413440", "1549002600000"),
        ("1547413440000000", "1549002600000000000"),
        ("2019年1月13日15時4分", "2019年2月1日 0時30分00秒"),
        ("13/01/2019 3:04:00 p. m.", "01/02/2019 12:30 a.m."),
        ("2019-01-13 21:04:00 +0000 UTC", "2019-02-01 01:30:00.5 -0500 EST m=+0.001"),
        ("2019-01-14 00:04:00 +0300 +03", "2019-02-01T07:30+01:00[Europe/Paris]"),
        ("Sun Jan 13 2019 22:04:00 GMT+0100 (Central European Time)", "Fri, 01 Feb 2019 06:30:00 GMT"),
        ("Sun Jan 13 21:04:00 +0000 2019", "Fri Feb  1 00:30:00 CST 2019"),
        ("2019-01-13 23:04 UTC+2", "2019-02-01 12:00 GMT+5:30"),
        ("Sunday, January 13, 2019 at 3:04 PM", "2019-02-01 1:30 AM CDT"),
        ("Sun 13/01/2019 15:04", "Fri. 01/02/2019 00:30"),
        ("13-Jan-19 03.04.00.000 PM", "01-Feb-19 00.30"),
        ("201901131504", "20190201003000"),
        ("43478.6277778", "43497,0208333"),
        ("2019年1月13日 15:04", "2019年02月01日 00:30"),
    ],
    ids=lambda times: times[0],
)
def test_times_in_any_spelling(read, times):
    assert_clean(read(f'{HEADER}"{times[0]}",41.5,-87.25\n"{times[1]}",42,-87.5\n'))


def test_another_zones_abbreviation_is_not_guessed(read):
    export = read(HEADER + "2019-01-13 15:04 CST,41,-87\n2019-01-13 15:04 IST,41,-87\n")
    assert (len(export.trips), export.dropped) == (1, {"no readable time": 1})


def test_offsets_follow_daylight_saving(read):
    export = read(f"{HEADER}2019-03-10T07:59Z,41,-87\n2019-03-10T08:00Z,41,-87\n")
    assert export.trips.times.astype("datetime64[m]").astype(str).tolist() == ["2019-03-10T01:59", "2019-03-10T03:00"]


def test_gzip_and_a_name_that_looks_like_a_pattern(read):
    assert_clean(read(gzip.compress(CLEAN.encode()), name="it's [2019]*.CSV.GZ"))


@pytest.mark.parametrize("when", ["pickup_time", "pickup_time::VARCHAR", "timezone('America/Chicago', pickup_time)"])
def test_parquet(read, tmp_path, when):
    (tmp_path / "a.csv").write_text(CLEAN)
    rows = duckdb.read_csv(str(tmp_path / "a.csv")).project(f"{when} AS time, pickup_lat::FLOAT AS lat, pickup_lon")
    rows.write_parquet(str(tmp_path / "[a].parquet"))
    assert_clean(read(None, name="[a].parquet"))


def test_trips_written_for_a_local_site_come_back_the_same(read, tmp_path):
    ends = Trips(
        np.array(["NaT", "2019-02-01T01:00"], "datetime64[s]"), np.array([41, np.nan]), np.array([-87, np.nan])
    )
    write_trips(tmp_path / "a.parquet", replace(read(CLEAN).trips, dropoffs=ends))
    export = read(None, name="a.parquet", with_dropoffs=True)
    assert_clean(export)
    np.testing.assert_equal(vars(export.trips.dropoffs), vars(ends))


def test_a_date_and_a_clock_in_columns_of_their_own(read):
    assert_clean(read("Date,Time,Lat,Lng\n13/01/2019,3:04 PM,41.5,-87.25\n01/02/2019 00:00,0:30,42,-87.5\n"))


def test_the_seconds_of_a_twelve_hour_time_count(read):
    assert read(f"{HEADER}13-Jan-2019 3:04:59 PM,41,-87\n").trips.times[0] == np.datetime64("2019-01-13T15:04:59")


def test_a_clock_with_a_spreadsheets_first_day_or_its_half_in_another_column(read):
    rows = "2019-01-13 00:00:00,1899-12-30 03:04:00,PM,41.5,-87.25\n2019-02-01,12:30,am,42,-87.5\n"
    assert_clean(read("Datum,Uhrzeit,AM/PM,lat,lon\n" + rows))


def test_a_short_year_that_comes_first_needs_the_setting(read):
    content = f"{HEADER}19/01/13 15:04,41.5,-87.25\n19/02/01 00:30,42,-87.5\n"
    with pytest.raises(FedveilError, match="year-first"):
        read(content)
    assert_clean(read(content, date_order="year-first"))


def test_bare_times_can_be_utc(read):
    assert_clean(read("Pickup Time (UTC),lat,lon\n2019-01-13 21:04,41.5,-87.25\n2019-02-01 06:30,42,-87.5\n"))
    assert_clean(read(f"{HEADER}2019-01-13 21:04,41.5,-87.25\n2019-02-01 06:30,42,-87.5\n", times_in_utc=True))


def test_shift_jis(read):
    content = CLEAN.replace("company,pickup_time,pickup_lat,pickup_lon", "会社,乗車日時,乗車緯度,乗車経度").encode(
        "cp932"
    )
    with pytest.raises(FedveilError, match="--encoding"):
        read(content)
    assert_clean(read(content, site_column="会社", encoding="shift_jis"))


def test_a_file_without_a_header(read):
    rows = CLEAN.split("\n", 1)[1]
    assert_clean(read(rows, header="firm,time,lat,lon"))
    # Its first row does not decide how the others are split.
    assert len(read("a,b,c,d,e\n" + rows.replace(",", ";"), header="firm;time;lat;lon").trips) == 2


def test_a_folder_is_one_export_whose_files_may_differ(read, tmp_path):
    (tmp_path / "all/2019").mkdir(parents=True)
    (tmp_path / "all/2019/a.csv").write_text(f"{HEADER}13/01/2019 15:04,41.5,-87.25\n")
    # Alone, this one could be month first.
    (tmp_path / "all/b.csv.gz").write_bytes(gzip.compress(b"lon;lat;start time\n-87,5;42;01/02/2019 00:30\n"))
    for name in ("notes.pdf", ".hidden.csv", "~$open.xlsx"):
        (tmp_path / "all" / name).write_text("x")
    export = read(None, name="all")
    assert_clean(export)
    assert [note.split("/")[-1] for note in export.notes] == ["notes.pdf is no table, and was not read."]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)


def test_a_workbook_with_a_cover_sheet_and_a_title(read, tmp_path):
    rows = [
        ["Trips"],
        [],
        ["Date", "Time", "Lat", "Lon", "Note"],
        [date(2019, 1, 13), time(15, 4), 41.5, -87.25, 'a\n"b'],
    ]
    workbook(tmp_path / "a.xlsx", about=[["Exported today"]], trips=[*rows, [], ["2019-02-01", "00:30", "42", "-87,5"]])
    assert_clean(read(None, name="a.xlsx"))


def test_a_workbook_with_several_sheets_of_trips_needs_them_named(read, tmp_path):
    header = ["time", "lat", "lon"]
    first, second = (
        [header, [datetime(2019, 1, 13, 15, 4), 41.5, -87.25]],
        [header, [datetime(2019, 2, 1, 0, 30), 42, -87.5]],
    )
    workbook(tmp_path / "a.xlsx", Jan=first, Feb=second, Copy=second)
    with pytest.raises(FedveilError, match=r"'Jan', 'Feb', 'Copy'.*sheets"):
        read(None, name="a.xlsx")
    with pytest.raises(FedveilError, match="no sheet 'Mar'"):
        read(None, name="a.xlsx", sheets=("Mar",))
    assert_clean(read(None, name="a.xlsx", sheets=("Jan", "Feb")))
    with pytest.raises(FedveilError, match="is plain text with the wrong ending"):
        read(CLEAN, name="b.xlsx")


def test_a_row_with_nothing_in_the_wanted_columns_is_counted(read):
    assert read(CLEAN + "Total,,,\n").dropped == {"no readable time": 1}


@pytest.mark.parametrize(
    ("header", "place", "last"),
    [
        ("POLYLINE", "[[-87.25,41.5],[-87.3,41.6],[-87.4, 41.7]]", "2019-01-13T15:04:30"),
        ("polyline", "LINESTRING (-87.25 41.5, -87.4 41.7)", "2019-01-13T15:04:15"),
    ],
)
def test_a_polyline_gives_both_ends(read, header, place, last):
    export = read(f'TIMESTAMP,{header}\n1547413440,"{place}"\n1547413440,[]\n', with_dropoffs=True)
    trips, ends = export.trips, export.trips.dropoffs
    assert (trips.lat[0], trips.lon[0], ends.lat[0], ends.lon[0], str(ends.times[0])) == (
        41.5,
        -87.25,
        41.7,
        -87.4,
        last,
    )
    assert export.dropped == {"no readable position": 1}


def test_a_point_in_one_column(read):
    assert_clean(read('time,pickup_point\n2019-01-13 15:04,POINT (-87.25 41.5)\n2019-02-01 00:30,"(42, -87.5)"\n'))


def test_where_drop_offs_count_either_end_is_enough(read):
    content = "pickup_time,trip_seconds,pickup_lat,pickup_lon,dropoff_lat,dropoff_lon\n" + "".join(
        f"2019-01-13 15:04,{rest}\n" for rest in ("60,0,0,41,-87", ",41,-87,41,-87", "60,,,,")
    )
    export = read(content, with_dropoffs=True)
    assert export.trips.dropoffs.times.astype(str).tolist() == ["2019-01-13T15:05:00", "NaT"]
    assert export.dropped == {"no readable position": 1}
    assert len(read(content).trips) == 1
    with pytest.raises(FedveilError, match="counts drop-offs"):
        read(CLEAN, with_dropoffs=True)


HOSTILE = ["", "nan", "inf", "-1e999", "9" * 30, "9999999999", "0000-00-00 00:00", "99999", "5877642-06-25 10:00"]
HOSTILE += ["1/1/0000 1:00", "2019-01-01 24:00:00", "1 Jan 2019 13:00 PM", "9999-12-31 23:59:59-23", "\0", "[[", "١٢٣"]


@given(st.lists(st.lists(st.sampled_from([*HOSTILE, "2019-01-01 10:00", "41"]), min_size=8, max_size=8), max_size=40))
@settings(max_examples=12)
def test_during_a_job_no_value_stops_the_reading(tmp_path_factory, rows):
    """A failure would reach the server, and tell it of that one row."""
    path = tmp_path_factory.mktemp("f") / "trips.csv"
    every = [[value] * 8 for value in HOSTILE if value] + [row for row in rows if any(row)]
    for header in (
        "time,lat,lon,dropoff_time,dropoff_lat,dropoff_lon,x,y",
        "date,time,polyline,trip_seconds,w,x,y,z",
        "time,lat,lon,vehicle,occupied,x,y,z",
        "time,lat,lon,vehicle,event,x,y,z",
    ):
        path.write_text("\n".join([header, *map(",".join, every)]))
        assert read_trips(path, TripFormat(date_order="day-first"), "Asia/Tehran", with_dropoffs=True).rows_read == len(
            every
        )


def test_columns_can_be_named(read):
    assert_clean(read(CLEAN.replace("pickup_time", '"x""; --"'), columns={"pickup_time": 'x"; --'}))


def test_ambiguous_dates_need_the_setting(read):
    content = f"{HEADER}01/02/2019 10:00,41,-87\n"
    with pytest.raises(FedveilError, match="date_order"):
        read(content)
    assert read(content, date_order="day-first").trips.times[0] == np.datetime64("2019-02-01T10:00")
    assert read(content, date_order="month-first").trips.times[0] == np.datetime64("2019-01-02T10:00")


def test_during_a_job_no_row_decides_how_another_is_read(tmp_path):
    path = tmp_path / "trips.csv"
    path.write_text(f"{HEADER}01/02/2019 10:00,41,-87\n13/02/2019 10:00,41,-87\n")
    export = read_trips(path, TripFormat(date_order="month-first"), "UTC")
    assert export.trips.times[0] == np.datetime64("2019-01-02T10:00")
    assert export.dropped == {"no readable time": 1}


def test_every_row_is_used_or_counted(read):
    bad_times = ["soon", "2019-02-30 10:00:00", "2019-01-01 25:00", "0001-01-01 10:00", "2019-01-01 10:00+99:99:99", ""]
    rows = [f"Ace,{text},41,-87" for text in bad_times]
    rows += [f"Ace,2019-01-01 10:00,{place}" for place in (",", "nan,1", "91,1", "1,inf", "0,0")]
    export = read(CLEAN + "\n".join([*rows, ",2019-01-01 10:00,41,-87"]), site_column="company")
    assert len(export.trips) == 2
    assert export.dropped == {"no readable time": 6, "no readable position": 4, "position 0, 0": 1, "no site name": 1}


def test_a_company_is_one_with_any_spaces_or_unseen_characters(read):
    names = ["Ace Cabs", "Ace\u00a0Cabs", "Ace \t Cabs\0", '"Ace\nCabs"', "\u200bAce Cabs"]
    rows = "".join(f"{name},2019-01-01 10:00,41,-87\n" for name in names)
    assert read(f"company,{HEADER}{rows}", site_column="company").site_names == ["Ace Cabs"]


def test_a_company_is_one_in_any_letter_case(read):
    export = read(CLEAN + "ACE ,2019-01-01 10:00,41,-87\nAce,2019-01-01 10:00,41,-87\n", site_column="Company")
    assert export.site_names == ["Ace", "Bee"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no file"),
        ("", "is empty"),
        (CLEAN.replace("pickup_lat", "y"), "no pickup_lat column.*'y'"),
        (CLEAN.replace("company", "Pickup Time"), "more than one column"),
        (CLEAN.encode("utf-16"), "not utf-8 text.*encoding"),
        ("time,locationID\n2019-01-01 10:00,\n", "No row .* has a location.*'locationID'"),
        ("time,PULocationID\n2019-01-01 10:00,4\n", "zone ids.*--zones"),
        ("time,base\n2019-01-01 10:00,B1\n", "no pickup_lat column.*'base'"),
        (f"{HEADER}2019-01-01 10:00,0,0\n", "no usable trip.*position 0, 0: 1"),
        (f"{HEADER}Tuesday 10:00,41,-87\n", "no readable time: 1. Its times look like 'Tuesday 10:00'"),
        (f"{HEADER}2019-01-13,41,-87\n", "no time of day"),
        (HEADER + "13/01/2019 10:00,41,-87\n01/13/2019 10:00,41,-87\n" * 2, "both day first"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_read_names_its_cause(read, content, cause):
    with pytest.raises(FedveilError, match=cause):
        read(content)
