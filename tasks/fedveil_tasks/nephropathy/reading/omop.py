"""OMOP CDM 5: a folder or zip file with a CSV or Parquet file for each table."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fedveil.errors import FedveilError
from fedveil.tables.format import TableFormat
from fedveil.tables.headers import Wanted
from fedveil.tables.loading import Loaded, Table, load
from fedveil_tasks.nephropathy.reading.reader import Reader

WHERE = "OMOP rows"
MAX_UNPACKED_BYTES = 2**32
_SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".parquet")


def _concept(column: str, part: str = "concept_code") -> str:
    return f"(SELECT any_value({part}) FROM omop_concept WHERE concept_id = {column} AND concept_id != '0')"


def _observed(table: str) -> tuple[str, dict[str, str]]:
    source, standard = f"{table}_source_value", _concept(f"{table}_concept_id")
    value = f"coalesce(value_as_number, value_as_string, {_concept('value_as_concept_id')}, value_source_value)"
    bound = "CASE WHEN operator_concept_id IN ('4171756', '4171754') THEN '<' ELSE '' END"
    return "value", {
        "date": f"{table}_date",
        "code": f"CASE WHEN {standard} IN (FROM known_codes) THEN {standard} ELSE {source} END",
        "value": f"CASE WHEN value_as_number ISNULL THEN '' ELSE {bound} END || {value}",
        "unit": f"coalesce({_concept('unit_concept_id')}, unit_source_value)",
    }


_OBSERVED = ("value_as_number", "value_as_string", "value_as_concept_id", "value_source_value", "operator_concept_id")
_OBSERVED_UNIT = ("unit_concept_id", "unit_source_value")
# For each table: the column that it must have beside person_id, the others that are read, and its facts.
_TABLES: dict[str, tuple[str, tuple[str, ...], tuple[str, Mapping[str, str]]]] = {
    "person": (
        "year_of_birth",
        ("month_of_birth", "day_of_birth", "gender_concept_id"),
        (
            "person",
            {
                "date": "try(make_date(year_of_birth::DOUBLE::INT, coalesce(month_of_birth::DOUBLE::INT, 7), "
                "coalesce(day_of_birth::DOUBLE::INT, 1)))::VARCHAR",
                "value": "CASE gender_concept_id WHEN '8507' THEN 'male' WHEN '8532' THEN 'female' END",
            },
        ),
    ),
    "observation_period": ("observation_period_start_date", (), ("seen", {"date": "observation_period_start_date"})),
    **{
        table: (
            f"{table}_date",
            (f"{table}_concept_id", f"{table}_source_value", *_OBSERVED, *_OBSERVED_UNIT),
            _observed(table),
        )
        for table in ("measurement", "observation")
    },
    "condition_occurrence": (
        "condition_start_date",
        ("condition_concept_id", "condition_source_value"),
        (
            "value",
            {
                "date": "condition_start_date",
                "code": f"coalesce({_concept('condition_concept_id')}, condition_source_value)",
                "value": "'1'",
            },
        ),
    ),
    "drug_exposure": (
        "drug_exposure_start_date",
        ("drug_concept_id", "drug_source_value"),
        (
            "text",
            {
                "date": "drug_exposure_start_date",
                "value": f"coalesce({_concept('drug_concept_id', 'concept_name')}, drug_source_value)",
            },
        ),
    ),
    "note": ("note_date", ("note_text",), ("text", {"date": "note_date", "value": "note_text"})),
}


def is_omop(path: Path) -> bool:
    if path.is_dir():
        return "person" in map(_table_of, path.iterdir())
    return path.suffix.lower() == ".zip"


def load_omop(reader: Reader, path: Path) -> Loaded:
    database, features = reader.database, reader.catalogue.features.values()
    codes = [*(code for each in features for code in (*each.loinc, *each.snomed)), *reader.layout.codes]
    database.execute("CREATE TABLE known_codes AS SELECT unnest(?::VARCHAR[]) AS code", [codes])
    columns = ("kind", "id", "date", "code", "value", "unit")
    database.execute(f"CREATE TABLE facts (blank BOOLEAN, {', '.join(f'{each} VARCHAR' for each in columns)})")
    with _files_of(path) as files:
        if "person" not in files:
            raise FedveilError(f"{path} has no PERSON table, so it is no OMOP export. Unpack any other zip file.")
        if "concept" in files:
            _load_table(reader, "concept", files["concept"], ("concept_id", "concept_code"), ("concept_name",))
        else:
            database.execute("CREATE TABLE omop_concept (concept_id VARCHAR, concept_code TEXT, concept_name TEXT)")
        for table, (needed, optional, (kind, fact)) in _TABLES.items():
            if table in files:
                loaded = _load_table(reader, table, files[table], ("person_id", needed), optional)
                fields = ", ".join(f"{sql} AS {column}" for column, sql in fact.items())
                database.execute(
                    f"INSERT INTO facts BY NAME SELECT blank, '{kind}' AS kind, person_id AS id, {fields} "
                    f"FROM {loaded.name} WHERE NOT blank AND coalesce(fault, 0) <= 0 ORDER BY rowid"
                )
                database.execute(f"DROP TABLE {loaded.name}")
    return Loaded(database, "facts", set(columns), unit="id")


def _load_table(reader: Reader, name: str, file: Path, needed: tuple[str, ...], optional: tuple[str, ...]) -> Loaded:
    def select(table: Table) -> dict[str, str]:
        if lacking := [column for column in needed if not table.has(column)]:
            raise table.lacks(lacking[0], "OMOP names it so.")
        # A column of ids with gaps is often saved as 8507.0.
        spelt = {each: f"patient_of({table.value(each)})" for each in wanted.usual if table.has(each)}
        plain = {each: table.text(each) for each in spelt if not each.endswith("concept_id")}
        return dict.fromkeys(optional, "NULL::VARCHAR") | spelt | plain

    roles = (*needed, *optional)
    figures = [each for each in roles if each.endswith(("_id", "_date", "_of_birth"))]
    wanted = Wanted(
        {each: [each] for each in roles}, {}, [[each] for each in needed], unit="person_id", figures=figures
    )
    layout = TableFormat(encoding=reader.layout.encoding, multiline_cells=reader.layout.multiline_cells)
    loaded = load(reader.database, f"omop_{name}", file, wanted, layout, select, reader.scrutiny)
    reader.left_out(loaded, f"OMOP {name.upper()}", np.arange(len(loaded.fetch("true"))) + 1)
    return loaded


def _table_of(file: Path) -> str | None:
    stem, dot, suffix = file.name.lower().partition(".")
    return stem if dot + suffix in _SUFFIXES and stem in (*_TABLES, "concept") else None


@contextmanager
def _files_of(path: Path) -> Iterator[dict[str, Path]]:
    if path.is_dir():
        yield {table: file for file in sorted(path.iterdir()) if (table := _table_of(file))}
        return
    with tempfile.TemporaryDirectory(prefix="fedveil-") as folder:
        files = {}
        try:
            with zipfile.ZipFile(path) as archive:
                parts = {table: part for part in archive.infolist() if (table := _table_of(Path(part.filename)))}
                if sum(part.file_size for part in parts.values()) > MAX_UNPACKED_BYTES:
                    raise FedveilError(f"{path} unpacks to more than the limit of 4 GiB. Unpack it into a folder.")
                for table, part in parts.items():
                    files[table] = Path(folder) / Path(part.filename).name
                    with archive.open(part) as packed, files[table].open("wb") as unpacked:
                        shutil.copyfileobj(packed, unpacked)
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
            raise FedveilError(f"{path} is missing, damaged, has a password, or is no zip file.") from None
        yield files
