"""A row that two files of one export share counts once."""

import logging

import duckdb
import openpyxl
import pytest

from fedveil.errors import FedveilError
from fedveil.tables import repeats
from fedveil.tables.faults import Fault
from support.exports import company, patients_in, read_export, read_patients, trips_in
from support.hospital import problems_in

HEADER = "receipt,pickup_time,pickup_lat,pickup_lon,fare,paid\n"
A, B, C = (f"{n},2021-03-1{n} 15:04:00,41.88099{n},-87.5,12.50,2021-03-2{n} 00:00:00\n" for n in (3, 4, 5))
REPEAT = Fault.REPEAT.cause


@pytest.fixture
def folder(tmp_path):
    def folder(*contents, name="all"):
        (tmp_path / name).mkdir(exist_ok=True)
        for number, content in enumerate(contents):
            (tmp_path / name / f"{number}.csv").write_text(content)
        return tmp_path / name

    return folder


def days_of(export):
    return sorted(int(time[8:10]) for time, *_ in trips_in(export))


def test_a_shared_row_counts_once_and_the_log_says_so(folder, caplog):
    with caplog.at_level(logging.INFO):
        export = read_export(folder(HEADER + A + "\n,,\n" + B, HEADER + "\n" + B + C))
    assert (days_of(export), export.dropped, export.rows_read) == ([13, 14, 15], {REPEAT: 1}, 4)
    assert f"{REPEAT}, which counts once (number 3; the first is row 1 below the header of 1.csv)." in caplog.text


def test_a_row_counts_as_often_as_the_file_with_most_of_it_has_it(folder):
    without_fare = (HEADER + A * 4 + B).replace(",fare", "").replace(",12.50", "")
    assert days_of(read_export(folder(HEADER + A * 2 + B * 2, HEADER + A * 3, HEADER + B))) == [13] * 3 + [14] * 2
    assert days_of(read_export(folder(HEADER + A * 2 + B * 2, HEADER + A * 3, without_fare))) == [13] * 4 + [14] * 2


@pytest.mark.parametrize(
    "other",
    [
        "Paid;Fare;Start Lng;Start Lat;Start Time;Receipt\n24.03.2021;12,5;-87,50;41,880994;14.03.2021 15:04;004\n",
        ",time,pickup_point,receipt,tip\n0,1615752240,POINT (-87.5 41.880994),4.0,1\n",
        "date\ttime\tlat\tlon\n14 Mar 2021\t3:04 PM\t41.880994\t-87.5\n",
    ],
)
def test_the_files_may_differ_in_layout_and_spelling(folder, other):
    export = read_export(folder(HEADER + A + B, other))
    assert (days_of(export), export.dropped) == ([13, 14], {REPEAT: 1})


def test_one_trip_never_stands_for_several_that_differ(folder):
    place, header = "2021-03-13 15:04:00,41.88,-87.5", "pickup_time,pickup_lat,pickup_lon"
    others = [f"{header},receipt,own{n}\n{place},{n},x\n" for n in range(5)]
    bare = f"{header},dropoff_time,trip_seconds\n2021-03-14 09:00:00,41.9,-87.6,,\n"
    without, with_one = (read_export(folder(bare + row, *others, name=str(len(row)))) for row in ("", f"{place},,\n"))
    assert abs(len(with_one.trips) - len(without.trips)) <= 1


def test_parquet_beside_csv(folder):
    path = folder(HEADER + A + B, HEADER + B + C)
    rows = duckdb.read_csv(str(path / "1.csv")).project(
        "* REPLACE (pickup_lat::FLOAT AS pickup_lat, paid::DATE AS paid)"
    )
    rows.write_parquet(str(path / "1.parquet"))
    (path / "1.csv").unlink()
    assert days_of(read_export(path)) == [13, 14, 15]


@pytest.mark.parametrize("other", ["9" + A[1:], A.replace("12.50", "12.51"), A.replace("03-23", "03-24")])
def test_rows_that_differ_in_a_shared_column_are_two_trips(folder, other):
    assert days_of(read_export(folder(HEADER + A, HEADER + other))) == [13, 13]
    # Only the columns of every file are compared, or the third file's row would stand for both.
    bare = "time,lat,lon\n" + A.split(",", 1)[1][:35] + "\n"
    assert read_export(folder(HEADER + A, HEADER + other, bare)).dropped == {REPEAT: 2}


def test_the_same_row_in_two_vehicles_files_is_two_trips(folder):
    fixes = "".join(f"41.5 -87.5 {int(n == 1)} {1615651200 + n}\n" for n in range(3))
    assert len(read_export(folder(fixes, fixes, name="cabs")).trips) == 2
    assert len(read_export(folder(HEADER + A, HEADER + A), vehicle_per_file=True).trips) == 2


def test_shared_events_count_once(folder):
    events = "cab,time,lat,lon,event\na,2021-03-13 10:00,41,-87,pickup\nb,2021-03-13 10:00,41,-87,pickup\n"
    export = read_export(folder(events, events.replace("\nb,", "\nc,")))
    assert (len(export.trips), export.dropped) == (3, {REPEAT: 1})


def test_two_sheets_are_two_files(tmp_path):
    book = openpyxl.Workbook()
    for name, rows in (("one", HEADER + A + A), ("two", HEADER + B + A)):
        sheet = book.create_sheet(name)
        for row in rows.splitlines():
            sheet.append(row.split(","))
    book.save(tmp_path / "a.xlsx")
    assert days_of(read_export(tmp_path / "a.xlsx", sheets=("one", "two"))) == [13, 13, 14]


def test_a_file_that_changes_between_its_two_readings_is_an_error(folder, monkeypatch):
    path = folder(HEADER + A, HEADER + A)
    define_stamp = repeats.define_stamp

    def changing(*arguments):
        folder(HEADER + B + A)
        define_stamp(*arguments)

    monkeypatch.setattr(repeats, "define_stamp", changing)
    with pytest.raises(FedveilError, match="changed while it was being read"):
        company(path).inspect()


def test_a_hospitals_tables(folder):
    patients = folder(
        "id,first_seen,age\n7,2021-03-13,51\n8,2021-03-13,51\n",
        "Age;MRN;registered\n51,0;007;13.03.2021\n52;7;13.03.2021\n",
    )
    bun = "id,date,bun\n7,2021-01-01,20\n"
    labs = folder(bun, bun + "7,2021-01-02,20\n", "id,date,hba1c\n7,2021-01-01,7\n", name="labs")
    charts = read_patients(patients, labs={"path": labs})
    assert [row[:2] for row in patients_in(charts)] == [("7", "51"), ("8", "51"), ("7", "52")]
    assert sorted(charts.measurements.content) == [7, 20, 20]
    assert [(each.where, each.positions) for each in charts.findings.problems] == [
        ("patient table", [3]),
        ("labs", [2]),
    ]
    assert list(problems_in(charts)) == [f"row(s) with {REPEAT}, which counts once"]
