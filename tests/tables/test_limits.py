"""Long tables, wide tables and a full temporary folder."""

import gzip
import resource
import tempfile

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedveil.errors import FedveilError
from fedveil.tables import columns, limits, parquet, staging, text
from fedveil.tables.batches import MAX_COLUMNS
from fedveil.tables.columns import read_columns
from fedveil.tables.faults import Scrutiny
from fedveil.tables.format import TableFormat
from fedveil.tables.headers import Wanted
from fedveil.tables.limits import RowLimit
from fedveil.tables.loading import connect, load
from fedveil.tables.schema import ColumnFormat, Schema

WANTED = Wanted({"id": ["id"], "age": ["age"]}, {}, [["age"]], unit="id")


def select(table):
    return {role: table.text(role) for role in ("id", "age") if table.has(role)}


def read(path, scrutiny=Scrutiny.SITE):
    return read_columns(path, Schema({"age": float}, "id"), ColumnFormat(), scrutiny)


@pytest.fixture(scope="module")
def database():
    with connect() as database:
        yield database


@pytest.fixture(scope="module")
def load_limited(database):
    """Loads in batches of a few rows."""

    def load_limited(path, limit):
        database.execute("DROP TABLE IF EXISTS cells")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(text, "MAX_TITLE_LINES", 1)
            patch.setattr(text, "_CHUNK_CHARACTERS", 8)
            patch.setattr(limits, "_SHEET_ROWS", 0)
            for module in (staging, parquet):
                patch.setattr(module, "BATCH_ROWS", 5)
            return load(database, "cells", path, WANTED, TableFormat(), select, Scrutiny.JOB, limit)

    return load_limited


@given(ids=st.lists(st.sampled_from(["7", "007", "x", "X", "y", None]), max_size=16))
@settings(max_examples=15)
def test_each_unit_keeps_its_first_rows_wherever_a_batch_ends(tmp_path_factory, load_limited, ids):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    path.write_text("id,age\n" + "".join(f"{each},{n}\n" if each else ",\n" for n, each in enumerate(ids)))
    rows = [(n, each.lower().lstrip("0")) for n, each in enumerate(ids) if each]
    is_kept = [sum(owner == each for _, each in rows[:place]) < 2 for place, (_, owner) in enumerate(rows)]
    kept = [place for place in range(len(rows)) if is_kept[place]]

    loaded = load_limited(path, RowLimit(6, 2))
    assert loaded.fetch("age::INT").tolist() == [rows[place][0] for place in kept]
    assert loaded.positions().tolist() == [place + 1 for place in kept]
    assert loaded.parts[0].lines.tolist() == [rows[place][0] + 1 for place in kept]
    assert loaded.surplus.count == is_kept.count(False)


@pytest.mark.parametrize("row", ["p{},50", ",50"])
def test_a_table_is_refused_at_the_limit_and_not_at_its_end(tmp_path, load_limited, row):
    """The file breaks off, which a reader that went on would say."""
    content = "id,age\n" + "".join(f"{row.format(n)}\n" for n in range(100_000))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(content.encode())[:-9])
    with pytest.raises(FedveilError, match="limit of 6 rows"):
        load_limited(tmp_path / "a.csv.gz", RowLimit(6, 2))


def test_one_unit_stops_only_a_persons_command(tmp_path, load_limited):
    duckdb.sql("SELECT if(i = 19, 'b', 'a') AS id, i AS age FROM range(20) t(i)").write_parquet(f"{tmp_path}/a.parquet")
    loaded = load_limited(tmp_path, RowLimit(3, 2))
    assert (loaded.fetch("age::INT").tolist(), loaded.surplus.positions) == ([0, 1, 19], [3, 4, 5, 6, 7])
    with pytest.raises(FedveilError, match="limit of 3 rows"):
        load_limited(tmp_path, RowLimit(3, 2, gives_up=True))


def test_the_limits_hold_across_files_whose_repeats_are_still_found(tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "MAX_ROWS", 3)
    monkeypatch.setattr(columns, "MAX_ROWS_OF_ONE", 2)
    (tmp_path / "a.csv").write_text("id,age\np,1\np,2\np,3\n,\nq,4\n")
    (tmp_path / "b.csv").write_text("id,age\np,5\np,6\np,7\n")
    assert read(tmp_path).frame["age"].tolist() == [1, 2, 4]
    monkeypatch.setattr(columns, "MAX_ROWS", 4)
    (tmp_path / "c.csv").write_text("id,age\nq,4\n")
    found = read(tmp_path)
    assert found.frame["age"].tolist() == [1, 2, 4]
    assert "another file are left out. The first is in row 1 below the header of c.csv" in found.notes[0]
    (tmp_path / "d.csv").write_text("id,age\nr,8\n")
    with pytest.raises(FedveilError, match="limit of 4 rows"):
        read(tmp_path)


def test_a_wide_table_with_long_headers(tmp_path):
    headers = [f"Question {n}: {'and so on ' * 9}" for n in range(2_000)]
    (tmp_path / "a.csv").write_text(f"id,{','.join(headers)},age\np1,{'1,' * 2_000}50\n{' ,' * 2_001}\n")
    found = read(tmp_path / "a.csv")
    assert (found.frame["age"].tolist(), found.notes) == ([50], [])
    (tmp_path / "a.csv").write_text("id,age" + ",x" * MAX_COLUMNS)
    with pytest.raises(FedveilError, match="limit of 16,384 columns"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "top", ['"ID\n",age,"Seen at\nthe ward\nby"\n', 'id,"Age\n",note\n', '"Report of May\nid,age,note\n']
)
def test_a_header_may_have_line_breaks_in_its_cells(tmp_path, top):
    (tmp_path / "a.csv").write_text(f'{top}p1,50,1"\np2,60,\n')
    found = read(tmp_path / "a.csv")
    assert (found.frame["age"].tolist(), found.notes) == ([50, 60], [])


def test_a_full_temporary_folder_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("id,age\n" + "p1,50\n" * 200_000)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, before[1]))
    try:
        with pytest.raises(FedveilError, match=f"temporary folder {tempfile.gettempdir()} has no room.*TMPDIR"):
            read(tmp_path / "a.csv")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
