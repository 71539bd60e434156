"""A Stata, SPSS or SAS file reads as its CSV would, and a file of any other format is named as what it is."""

import bz2
import gzip
import io
import pickle
import tarfile
from datetime import date, datetime, time
from pathlib import Path

import openpyxl
import pandas as pd
import pyreadstat
import pytest

from fedveil.errors import FedveilError
from fedveil.tables import staging, statistical
from fedveil.tables.columns import read_columns
from fedveil.tables.faults import Fault, Scrutiny
from fedveil.tables.schema import ColumnFormat, Schema
from fedveil.tables.statistical_dates import date_writer
from support.exports import patients_in, read_export, read_patients, trips_in

WRITERS = {".dta": pyreadstat.write_dta, ".sav": pyreadstat.write_sav, ".xpt": pyreadstat.write_xport}
TEXT = b"id,age\np1,50\n"


def save(path, columns, **options):
    WRITERS[path.suffix](pd.DataFrame(columns), path, **options)
    return path


def read(path, columns, scrutiny=Scrutiny.PERSON, **layout):
    return read_columns(path, Schema(columns, "id"), ColumnFormat(**layout), scrutiny)


@pytest.mark.parametrize("suffix", WRITERS)
def test_numbers_dates_and_text(tmp_path, suffix):
    columns = {
        "unused": [1, 2],
        "note": ['café, "au lait"\nand more', ""],
        "id": [7.0, 12345678901.0],
        "dose": [0.1, None],
        "seen": [date(2021, 3, 13), date(1959, 12, 31)],
    }
    found = read(save(tmp_path / f"a{suffix}", columns), {"dose": float, "seen": date, "note": str})
    assert found.written_ids.tolist() == ["7", "12345678901"]
    assert found.frame["dose"].fillna(-1).tolist() == [0.1, -1]
    assert found.frame["seen"].dt.date.tolist() == columns["seen"]
    assert (found.frame["note"].tolist(), found.notes) == (columns["note"], [])


@pytest.mark.parametrize("suffix", WRITERS)
def test_trips_with_a_time_or_a_date_and_a_clock(tmp_path, suffix):
    place = {"lat": [41.5], "lon": [-87.25]}
    for when in ({"time": [datetime(2019, 1, 13, 15, 4)]}, {"date": [date(2019, 1, 13)], "time": [time(15, 4)]}):
        assert trips_in(read_export(save(tmp_path / f"a{suffix}", when | place))) == [
            ("2019-01-13T15:04", 41.5, -87.25)
        ]


@pytest.mark.parametrize("suffix", [".dta", ".sav"])
def test_a_label_stands_for_its_code_unless_the_settings_say_otherwise(tmp_path, suffix):
    labels = {"id": {1: "Ann", 2: "Bo"}, "größe": {1: "klein", 2: "groß"}, "age": {99: "Unknown"}}
    path = save(tmp_path / f"a{suffix}", {"id": [1, 2], "größe": [2, 1], "age": [50, 99]}, variable_value_labels=labels)
    frame = read(path, {"größe": ("klein", "groß"), "age": float}).frame
    assert (frame["größe"].tolist(), frame["age"].fillna(-1).tolist()) == (["groß", "klein"], [50, -1])
    with pytest.raises(FedveilError, match=r"no number.*value_labels = false"):
        read(path, {"größe": float})
    codes = read(path, {"größe": float}, value_labels=False)
    assert (codes.frame["größe"].tolist(), codes.ids.tolist()) == ([2, 1], ["ann", "bo"])


def test_what_the_file_declares_missing_is_no_value(tmp_path):
    spss = {"missing_ranges": {"age": [{"lo": 97, "hi": 99}]}, "variable_value_labels": {"age": {98: "Refused"}}}
    for path in (
        save(tmp_path / "a.sav", {"id": [1, 2], "age": [50, 98]}, **spss),
        save(tmp_path / "a.dta", {"id": [1, 2], "age": [50, "a"]}, missing_user_values={"age": ["a"]}),
    ):
        found = read(path, {"age": float})
        assert (found.frame["age"].fillna(-1).tolist(), found.notes) == ([50, -1], [])


def test_statas_float_has_the_digits_that_were_typed(tmp_path):
    pd.DataFrame({"id": [1], "dose": pd.Series([7.4], dtype="float32")}).to_stata(tmp_path / "a.dta")
    assert read(tmp_path / "a.dta", {"dose": float}).frame["dose"].tolist() == [7.4]


@pytest.mark.parametrize(
    ("suffix", "shown_as", "day"),
    [(".dta", "%td", 22_000), (".sav", "DATE11", 13_804_560_000), (".xpt", "DATE", 22_000)],
)
def test_a_bad_byte_or_a_date_out_of_range_costs_no_other_row(tmp_path, suffix, shown_as, day):
    columns = {
        "id": ["p1", "p2", "p3"],
        "first_seen": [day, day, 1e15],
        "age": [51, 52, 53],
        "note": ["ZZZZ", "a", "b"],
    }
    path = save(tmp_path / f"a{suffix}", columns, variable_format={"first_seen": shown_as})
    path.write_bytes(path.read_bytes().replace(b"ZZZZ", b"Z\xff\xe9Z"))
    charts = read_patients(path)
    assert patients_in(charts) == [("p2", "52", str(22_000 - 3_653), "a"), ("p3", "53", "nan", "b")]
    assert any(Fault.ENCODING.cause in each.what and each.positions == [1] for each in charts.findings.problems)


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_long_file_is_read_piece_by_piece(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(statistical, "CHUNK_BYTES", 450)
    monkeypatch.setattr(staging, "BATCH_ROWS", 4)
    path = save(tmp_path / f"a{suffix}", {"id": range(12), "age": range(50, 62)})
    assert read(path, {"age": float}).frame["age"].tolist() == list(range(50, 62))


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_file_that_breaks_off_is_refused(tmp_path, suffix):
    path = save(tmp_path / f"a{suffix}", {"id": range(200), "age": range(200)})
    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(FedveilError, match=r"damaged|breaks off"):
        read(path, {"age": float})


def test_a_row_that_a_stata_file_shares_with_a_csv_counts_once(tmp_path):
    save(tmp_path / "a.dta", {"id": [1, 1], "age": [50, 50], "ward": ["x", "y"]})
    (tmp_path / "b.csv").write_text("id,age,ward\n1,50,y\n1,50,z\n")
    found = read(tmp_path, {"age": float})
    assert len(found.frame) == 3
    assert found.notes[0].endswith("The first is in row 1 below the header of b.csv.")


@pytest.mark.parametrize(
    ("program", "shown_as", "count", "text"),
    [
        ("Stata", "%tdCCYY-NN-DD", -1, "1959-12-31"),
        ("Stata", "%tm", 722, "2020-03-01"),
        ("Stata", "%tq", -1, "1959-10-01"),
        ("Stata", "%tcHH:MM", 3_660_000, "01:01:00"),
        ("SPSS", "ADATE10", 86_400, "1582-10-15"),
        ("SPSS", "TIME8", 90_000.0, "90000.0"),
        ("SAS", "YYMMDD10.", 366, "1961-01-01"),
        ("SAS", "E8601DT", 86_401, "1960-01-02 00:00:01"),
        ("SAS", "DTDATE9", 86_400, "1960-01-02 00:00:00"),
    ],
)
def test_each_programs_counts_of_time(program, shown_as, count, text):
    assert date_writer(program, shown_as)(count) == text


def workbook():
    book, content = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["id", "age"])
    book.save(content)
    return content.getvalue()


def tar():
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))
    return content.getvalue()


FOREIGN = {
    "empty": ("a.csv", b"", "is empty"),
    "blank": ("a.csv", b"\xef\xbb\xbf\r\n", "is empty"),
    "empty gzip": ("a.csv.gz", gzip.compress(b""), "is empty"),
    "empty workbook": ("a.xlsx", b"", "is empty"),
    "workbook": ("a.csv", workbook(), "Excel workbook with the wrong ending.*xlsx"),
    "gzip": ("a.csv", gzip.compress(TEXT), "gzip file with the wrong ending"),
    "text": ("a.dta", TEXT, "plain text with the wrong ending"),
    "ARFF": ("a.arff", b"% About\n\n@RELATION a\n@attribute id string\n@data\np1,50\n", "an ARFF file.*as CSV"),
    "R": ("a.rds", gzip.compress(b"X\n\0\0\0\x03\0\x04"), "an R data file"),
    "xls": ("a.csv", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(99), "an xls workbook"),
    "HTML": ("a.csv", b"<html><table><tr><td>id<td>age", "an HTML page"),
    "JSON": ("a.txt", b'[{"id": 1, "age": 50}]', "JSON"),
    "pickle": ("a.pkl", pickle.dumps([1]), "pickle"),
    "bzip2": ("a.csv", bz2.compress(TEXT), "bzip2.*Unpack"),
    "tar": ("a.tar.gz", gzip.compress(tar()), "a tar archive.*Unpack"),
    "damaged": ("a.sav", b"$FL2" + bytes(300), "damaged, has a password, or is no SPSS file"),
}


@pytest.mark.parametrize("case", FOREIGN)
def test_a_file_that_is_no_table_is_named_as_what_it_is(tmp_path, case):
    name, content, cause = FOREIGN[case]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FedveilError, match=cause):
        read(tmp_path / name, {"age": float})


def test_first_bytes_that_are_a_records_refuse_nothing(tmp_path):
    (tmp_path / "a.csv").write_text("%PDF-1,50\np2,60\n")
    assert read(tmp_path / "a.csv", {"age": float}, header="id,age").frame["age"].tolist() == [50, 60]


@pytest.mark.parametrize("suffix", [".dta", ".xpt"])
def test_a_count_without_a_date_format_is_no_date(tmp_path, suffix):
    path = save(tmp_path / f"a{suffix}", {"id": [1, 2, 3], "seen": [21915, 20200101, 2020], "dose": [21915] * 3})
    found = read(path, {"seen": date, "dose": float})
    assert found.frame["seen"].astype(str).fillna("NaT").tolist() == ["NaT", "2020-01-01", "2020-01-01"]
    assert (found.frame["dose"].tolist(), "no date" in found.notes[0]) == ([21915] * 3, True)
    with pytest.raises(FedveilError, match="needs a date format"):
        read(save(path, {"id": [1], "seen": [21915]}), {"seen": date})
    assert trips_in(read_export(save(path, {"time": [21915.5], "lat": [41.5], "lon": [-87.25]}))) == []


def test_a_sas_data_set():
    """ReadStat 1.1.8 wrote the file, from made-up rows."""
    found = read(Path(__file__).with_name("visits.sas7bdat"), {"dose": float, "seen": date, "note": str})
    assert found.written_ids.tolist() == ["7", "12345678901"]
    assert found.frame["dose"].fillna(-1).tolist() == [0.1, -1]
    assert found.frame["seen"].dt.date.tolist() == [date(2021, 3, 13), date(1959, 12, 31)]
    assert (found.frame["note"].tolist(), found.notes) == (["café", ""], [])
