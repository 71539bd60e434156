"""A bad row costs that row alone, when a site starts and when it reads for a job."""

import gzip
import json
import struct
import zipfile

import duckdb
import openpyxl
import pytest

from fedveil.errors import FedveilError
from fedveil.tables.faults import Fault
from fedveil.tables.splitting import Splitter
from fedveil_tasks.nephropathy.reading import fhir_files
from fedveil_tasks.nephropathy.reading.hospital import read_site
from fedveil_tasks.taxi.reading.export import read_trips
from support.commands import fedveil
from support.exports import company, hospital, patients_in, read_export, read_patients, trips_in
from support.hospital import problems_in

PATIENTS = [b"id,first_seen,age,note", *(b"p%d,%d/03/2021,5%d,well" % (n, 12 + n, n) for n in range(1, 5))]
TRIPS = [b"time,lat,lon,note", *(b"%d/03/2021 10:00,4%d,-87,cash" % (12 + n, n) for n in range(1, 5))]
ALL_PATIENTS = [(f"p{n}", f"5{n}", str(18698 + n), "well") for n in range(1, 5)]
ALL_TRIPS = [(f"2021-03-{12 + n}T10:00", 40 + n, -87) for n in range(1, 5)]

SPOILT = {
    Fault.QUOTE: lambda row, header: row + b',"and, more',
    Fault.ENCODING: lambda row, header: row + b" caf\xe9",
    Fault.SURPLUS: lambda row, header: row + b"," * 5000 + b"x",
    Fault.LENGTH: lambda row, header: row + b"x" * 5_000_000,
    Fault.FRAGMENT: lambda row, header: b"see above, and below",
    Fault.HEADER: lambda row, header: header,
}


@pytest.fixture
def write(tmp_path):
    def write(lines, name="table.csv"):
        content = b"\n".join(lines) + b"\n"
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return tmp_path / name

    return write


def with_row(lines, number, row):
    return [*lines[:number], row, *lines[number + 1 :]]


@pytest.mark.parametrize("fault", SPOILT, ids=lambda fault: fault.name)
def test_a_bad_row_is_left_out_under_its_cause(write, fault):
    charts = read_patients(write(with_row(PATIENTS, 1, SPOILT[fault](PATIENTS[1], PATIENTS[0]))))
    assert patients_in(charts) == ALL_PATIENTS[1:]
    assert problems_in(charts) == {f"row(s) with {fault.cause}": [1]}

    export = read_export(write(with_row(TRIPS, 4, SPOILT[fault](TRIPS[4], TRIPS[0])), "trips.csv.gz"))
    assert (trips_in(export), export.dropped) == (ALL_TRIPS[:3], {fault.cause: 1})
    assert export.notes == [f"1 row(s) with {fault.cause} (number 4)."]


def test_a_cell_that_is_too_long_in_bytes_alone_and_a_few_surplus_fields(write):
    rows = [
        PATIENTS[0],
        PATIENTS[1] + "語".encode() * 700_000,
        PATIENTS[2] + b",x",
        PATIENTS[3] + b"," * 50,
        PATIENTS[4],
    ]
    charts = read_patients(write(rows))
    assert patients_in(charts) == ALL_PATIENTS[2:]
    assert list(problems_in(charts).values()) == [[2], [1]]


def test_a_nul_byte_is_a_space_and_a_replacement_character_is_no_fault(write):
    charts = read_patients(write([PATIENTS[0], PATIENTS[1] + b"\0now", PATIENTS[2] + "\ufffd".encode()]))
    assert charts.visits.text.tolist() == ["well now", "well\ufffd"]
    assert problems_in(charts) == {f"row(s) with {Fault.NUL.cause}": [1]}


@pytest.mark.parametrize("separator", [",", ", ", "\t"], ids=repr)
def test_two_stray_quotes_in_any_columns_hide_no_row(write, separator):
    """One file has every pair of columns, each in adjacent rows and with a row between."""
    rows, opened = [], []
    for first in range(4):
        for second in range(4):
            for gap in (0, 1):
                group = [[f"p{len(rows) + n}", "2021-03-13", "50", "well"] for n in range(gap + 2)]
                group[0][first], group[-1][second] = f'"{group[0][first]}', f'{group[-1][second]}"'
                opened.append(len(rows) + 1)
                rows += group
    lines = [separator.join(row).encode() for row in [["id", "first_seen", "age", "note"], *rows]]
    charts = read_patients(write(lines))
    assert [each.rstrip('"') for each, *_ in patients_in(charts)] == [f"p{n}" for n in range(len(rows))]
    (problem,) = (each for each in charts.findings.problems if Fault.STRAY_QUOTE.cause in each.what)
    assert (problem.count, problem.positions) == (len(opened), opened[:5])


@pytest.mark.parametrize("header", ["id,first_seen,age,note", "id,note,first_seen,age", "note,id,age", "id,note"])
def test_a_quoted_cell_of_several_lines_reads_whole(write, header):
    note = 'Seen on 3 May, tired.\n\nFever, cough, no rash, and no pain\nOn March 3, 2020, he said "no, thanks"\n'
    note += "ECG, 12/26/2020.\nStop, now"
    cells = {"id": "p1", "first_seen": "2021-03-13", "age": "51", "note": '"' + note.replace('"', '""') + '"'}
    row = ",".join(cells[name] for name in header.split(","))
    charts = read_patients(write([header.encode(), row.encode(), row.replace("p1", "p2").encode()]))
    assert (charts.ids, charts.visits.text.tolist()) == (["p1", "p2"], [note, note])
    assert not charts.findings.problems


def test_a_note_reads_whole_even_if_lines_within_it_look_like_rows(tmp_path):
    note = "\n".join(["pasted:", *(f"q{n},14/03/2021,52,well" for n in range(50)), "the end"])
    (path := tmp_path / "patients.csv").write_text(f'id,first_seen,age,notes\np1,13/03/2021,51,"{note}"\n')
    assert patients_in(read_patients(path, date_order="day-first")) == [("p1", "51", "18699", note)]


@pytest.mark.parametrize("line", [b'a,b,c,"d', b'a","b', b'"', b'x y, "a', b"x y"])
def test_no_line_is_looked_at_more_than_a_few_times(write, monkeypatch, line):
    looks, join = [], Splitter._join

    def counting(self, first, following, taken):
        cells = join(self, first, following, taken)
        looks.append(len(taken))
        return cells

    monkeypatch.setattr(Splitter, "_join", counting)
    charts = read_site(
        hospital(write([PATIENTS[0], b'"', *[line] * 2000, *PATIENTS[1:]]), date_order="day-first"), examines=False
    )
    assert patients_in(charts)[-4:] == ALL_PATIENTS
    assert 0 < sum(looks) <= 6 * 2000


@pytest.mark.parametrize("stated", [None, "day-first"])
def test_a_date_in_the_other_order_is_counted(write, stated):
    charts = read_patients(write(with_row(PATIENTS, 1, b"p1,03/15/2021,51,well")), date_order=stated)
    assert patients_in(charts) == [("p1", "51", "nan", "well"), *ALL_PATIENTS[1:]]
    assert problems_in(charts)["row(s) with a date that is not day-first (see `date_order`)"] == [1]

    export = read_export(write(with_row(TRIPS, 1, b"03/15/2021 10:00,41,-87,")), date_order=stated)
    assert (trips_in(export), export.dropped) == (ALL_TRIPS[1:], {"no readable time": 1})
    assert export.notes == ["1 row(s) with a date that is not day-first (see `date_order`) (number 1)."]


def test_a_stated_order_stands_against_every_row(write):
    assert read_export(write(TRIPS), date_order="month-first").dropped == {"no readable time": 4}


def test_one_ambiguous_date_among_iso_ones_is_counted(write):
    export = read_export(write([TRIPS[0], b"2021-03-13 10:00,41,-87,", b"01/02/2021 10:00,42,-87,"]))
    assert trips_in(export) == ALL_TRIPS[:1]
    assert "could be day first or month first" in export.notes[0]


def test_a_patient_has_one_vote_and_a_later_table_can_outvote_an_earlier(write):
    patients = write([PATIENTS[0], *[b"p1,03/15/2021,51,well"] * 9, b"p2,01/04/2021,52,well"])
    labs = write([b"id,date,bun", b"p2,14/03/2021,20", b"p3,15/03/2021,30"], "labs.csv")
    charts = read_patients(patients, labs={"path": labs})
    assert (charts.date_order, patients_in(charts)[-1]) == ("day-first", ("p2", "52", "18718", "well"))


ODD_TRIPS = [b"", b"2021-03-13,41,-87,", b"2021-03-13 10:00,,,", b"01/02/2021 10:00,41,-87,", b"21/03/13 10:00,41,-87,"]
ODD_TRIPS += [b"2021-03-13 10:00,0,0,", b"\xff\xfe", b"never,41,-87,"]


@pytest.mark.parametrize("row", ODD_TRIPS, ids=repr)
def test_a_site_starts_on_one_row_whatever_it_holds(write, row):
    assert company(write([TRIPS[0], row])).inspect().date_order in (None, "day-first")


def test_a_hospital_starts_on_one_patient_whatever_their_rows_hold(write):
    for row in (b"p1,01/02/2021,51,well", b"p1,2021-03-13,51,caf\xe9"):
        assert read_patients(write([PATIENTS[0], *[row] * 3])).findings.problems[0].count == 3


def test_a_file_of_no_use_is_a_warning_at_a_site(write, caplog):
    company(write([TRIPS[0], *[b"2021-03-13,,,"] * 3])).inspect()
    assert "has a location" in caplog.text
    assert "no usable trip" in caplog.text


def test_one_odd_status_does_not_make_fixes_of_trips(write):
    rows = [b"time,lat,lon,status", *[b"2021-03-13 10:00,41,-87,hired"] * 3, b"2021-03-13 10:00,41,-87,free"]
    assert len(read_export(write(rows)).trips) == 4
    with pytest.raises(FedveilError, match="seem to be GPS fixes"):
        company(write([*rows, rows[-1]])).inspect()


def test_a_row_that_looks_like_a_header_does_not_take_over_a_file_without_one(write):
    fixes = [b"41.5 -87.5 %d %d" % (n in (1, 2), 1615651200 + 60 * n) for n in range(4)]
    export = read_export(write([b"time,lat,lon", *fixes], "cab.txt"))
    assert trips_in(export) == [("2021-03-13T10:01", 41.5, -87.5)]


@pytest.mark.parametrize("row", [b"", b"41.5 \xe9"])
def test_a_vehicles_file_that_holds_nothing_or_one_bad_row_is_passed_over(write, row):
    write([b"41.5 -87.5 0 1615651200", b"41.5 -87.5 1 1615651260"], "cabs/a.txt")
    path = write([row], "cabs/b.txt")
    export = read_export(path.parent)
    assert (len(export.trips), export.notes[0]) == (1, f"{path} is no table, and was not read.")


@pytest.mark.parametrize("encoding", ["cp932", "utf-16", "utf-16-le"])
def test_a_file_in_another_encoding_is_refused_at_the_start(write, encoding):
    path = write([])
    for lines, source in ((PATIENTS, hospital), (TRIPS, company)):
        path.write_bytes(b"\n".join(lines).decode().replace("well", "良好").replace("cash", "現金").encode(encoding))
        with pytest.raises(FedveilError, match=r"not utf-8 text.*--encoding"):
            source(path).inspect()
    assert trips_in(read_export(path, encoding=encoding)) == ALL_TRIPS


def test_a_job_counts_rows_in_another_encoding_however_many(write):
    path = write([TRIPS[0], *(row + b"\xe9" for row in TRIPS[1:])])
    assert read_trips(path, company(path), "UTC").dropped == {Fault.ENCODING.cause: 4}


def test_a_gzip_file_that_breaks_off_is_refused(write):
    path = write(TRIPS, "trips.csv.gz")
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(FedveilError, match="Cannot read"):
        read_trips(path, company(path), "UTC")


def test_tables_of_labs_notes_and_traces(write):
    labs = write([b"id,date,bun", b"p1,2021-01-01,\xe9", b'p2,2021-01-01,"20', b"p3,2021-01-01,30"], "labs.csv")
    notes = write(
        [b"id,date,text", b'p1,2021-01-01,"tired', b'p2,2021-01-01,5 ft 2"', b"p3,2021-01-01,a,b"], "notes.csv"
    )
    charts = read_patients(write(PATIENTS), labs={"path": labs}, notes={"path": notes})
    assert (charts.measurements.content.tolist(), charts.notes.content.tolist()) == ([20, 30], ["tired", '5 ft 2"'])
    assert [(each.where, each.positions) for each in charts.findings.problems] == [
        ("labs", [2]),
        ("labs", [1]),
        ("notes", [1]),
        ("notes", [3]),
    ]

    traces = write([b"cab,time,lat,lon", b'"a,\xe9', b"a,2021-03-13 10:00:05,41,-87"], "gps.csv")
    export = read_export(write([b"cab,pickup_time", b"a,2021-03-13 10:00"]), traces=traces)
    assert trips_in(export) == ALL_TRIPS[:1]
    assert export.notes[-1] == f"In the traces: 1 row(s) with {Fault.ENCODING.cause} (number 1)."


def test_the_bad_row_of_a_patient_who_opted_out_is_gone_too(write):
    charts = read_patients(write([*PATIENTS, PATIENTS[1] + b",x"]), opt_out=write([b"p1"], "out.txt"))
    assert (charts.visits.shown_id.tolist(), charts.findings.opted_out) == (["p2", "p3", "p4"], 1)


def test_a_bad_row_of_zones_is_refused_because_it_would_cost_many_trips(write):
    trips, zones = write([b"time,zone", b"2021-03-13 10:00,1"]), [b"id,lat,lon,name", b"1,41,-87,a", b"2,42,-87,b"]
    assert trips_in(read_export(trips, zones=write([*zones, b"Source: the city"], "zones.csv"))) == ALL_TRIPS[:1]
    with pytest.raises(FedveilError, match=r"Row 3 of .*zones.csv has bytes"):
        read_export(trips, zones=write([*zones, b"3,43,-87,\xe9"], "zones.csv"))


def test_omop_tables(write):
    write([b"person_id,year_of_birth", b"1,1960", b"2,19\xe9", b"3,1970"], "omop/person.csv")
    write([b"concept_id\tconcept_name\tconcept_code", b'5\t"Odd name\tx', b'6\tUrea 1"\t3094-0'], "omop/concept.csv")
    header = b"person_id,measurement_date,measurement_concept_id,value_as_number"
    path = write([header, b"1,2021-01-01,6,20,1", b"3,2021-01-01,6,30"], "omop/measurement.csv")
    charts = read_patients(path.parent)
    is_urea = charts.measurements.column == charts.column("bun")
    assert (charts.ids, charts.measurements.content[is_urea].tolist()) == (["1", "3"], [30])
    found = {each.where: each.positions for each in charts.findings.problems}
    assert found == {"OMOP CONCEPT": [1], "OMOP PERSON": [2], "OMOP MEASUREMENT": [1]}


def person(name, **more):
    return json.dumps({"resourceType": "Patient", "id": name, **more}, ensure_ascii=False).encode()


def test_a_line_of_fhir_that_is_too_long_or_broken_counts_once(write, monkeypatch):
    monkeypatch.setattr(fhir_files, "MAX_BUNDLE_CHARACTERS", 100)
    lines = [person("a"), b" " * 303 + person("b"), b'{"resourceType": "\xe9\0', person("c")]
    charts = read_patients(write(lines, "all.ndjson"))
    assert (charts.ids, problems_in(charts)) == (["a", "c"], {"that cannot be read": [2, 3]})


def test_a_huge_fhir_value_costs_that_value(write):
    huge = "\U0001f600" * 300_000
    value = {
        "resourceType": "Observation",
        "subject": {"reference": "Patient/a"},
        "code": {"coding": [{"code": "3094-0"}]},
    }
    value |= {"effectiveDateTime": huge, "issued": huge, "valueString": huge}
    charts = read_patients(write([person("a"), json.dumps(value).encode(), person("c")], "all.ndjson"))
    assert (charts.ids, problems_in(charts)) == (["a", "c"], {"row(s) with no date that can be read": [2]})


def test_a_folder_of_fhir_is_refused_only_if_most_files_are_damaged(write):
    folder = write([b"{"], "fhir/a.json").parent
    assert read_patients(folder).ids == []
    write([person("b")], "fhir/b.json")
    assert read_patients(folder).ids == ["b"]
    write([b"\xff"], "fhir/c.json")
    with pytest.raises(FedveilError, match="FHIR file number 1"):
        hospital(folder).inspect()
    assert read_site(hospital(folder), examines=False).ids == ["b"]


def patched_parquet(path, query, old, new):
    duckdb.sql(query).write_parquet(str(path), compression="uncompressed")
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    return path


@pytest.mark.parametrize("limit", [2**63 - 1, 2**63 - 2, -(2**63)])
@pytest.mark.parametrize(
    ("kind", "per_second"), [("TIMESTAMP_MS", 10**3), ("TIMESTAMP", 10**6), ("TIMESTAMPTZ", 10**6)]
)
def test_a_parquet_time_at_the_limits_of_its_type(tmp_path, kind, per_second, limit):
    rows = (
        "(VALUES ('p1', '2021-03-13 10:00:00+00'), ('p2', '2021-03-14 10:00:00+00'), ('p3', '2021-03-15 10:00:00+00'))"
    )
    query = f"SELECT id, t::{kind} AS time, time AS first_seen, 41 AS lat, -87 AS lon, 50 AS age FROM {rows} v(id, t)"
    old, new = struct.pack("<q", 1615716000 * per_second), struct.pack("<q", limit)
    path = patched_parquet(tmp_path / "a.parquet", query, old, new)
    export = read_export(path, times_in_utc=True)
    assert [time for time, *_ in trips_in(export)] == ["2021-03-13T04:00", "2021-03-15T05:00"]
    assert export.dropped == {"no readable time": 1}
    assert [day for _, _, day, _ in patients_in(read_patients(path))] == ["18699", "nan", "18701"]


def test_a_parquet_text_that_is_not_utf8(tmp_path):
    query = "FROM (VALUES ('p1', 'cafX'), ('p2', 'well')) v(id, note)"
    path = patched_parquet(tmp_path / "a.parquet", query, b"cafX", b"caf\xe9")
    assert read_patients(path).visits.text.tolist() == ["caf?", "well"]


def test_a_workbook_with_a_cell_that_is_not_of_its_type_or_too_long(tmp_path):
    book = openpyxl.Workbook()
    for row in (["id", "age", "note"], ["p1", 777], ["p2", 52, "LONG"], ["id", "age", "note"], ["p3", 53, '"well']):
        book.active.append(row)
    book.save(tmp_path / "clean.xlsx")
    with zipfile.ZipFile(tmp_path / "clean.xlsx") as clean, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as spoilt:
        for name in clean.namelist():
            spoilt.writestr(name, clean.read(name).replace(b">777<", b">NaN<").replace(b"LONG", b"x" * 3_000_000))
    charts = read_patients(tmp_path / "a.xlsx")
    assert patients_in(charts) == [("p1", "nan", "nan", ""), ("p3", "53", "nan", '"well')]
    assert sorted(problems_in(charts).values()) == [[1], [2], [3]]


def test_the_commands_name_the_cause_and_the_position_but_not_the_row(write):
    for command, lines in ((("site", "check"), PATIENTS), (("taxi", "grid"), TRIPS)):
        done = fedveil(*command, write(with_row(lines, 2, lines[2] + b" secret\xe9")))
        assert done.returncode == 0
        assert f"1 row(s) with {Fault.ENCODING.cause} (number 2)" in done.stdout
        assert "secret" not in done.stdout + done.stderr


@pytest.mark.parametrize(("stated", "ids"), [(True, ["p1", "p4"]), (False, ["p1", "p2", "p3", "p4"])])
def test_the_operator_can_say_whether_lines_that_look_like_rows_are_one_cell(tmp_path, stated, ids):
    (path := tmp_path / "patients.csv").write_text('id,age,notes\np1,51,"pasted:\np2,52,x\np3,53,y"\np4,54,z\n')
    assert [each[0] for each in patients_in(read_patients(path, multiline_cells=stated))] == ids
