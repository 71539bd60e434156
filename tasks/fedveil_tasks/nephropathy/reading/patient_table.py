"""The patient table: a row for each patient or visit, and a column for each feature."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedveil.errors import FedveilError
from fedveil.plugin.source import Source
from fedveil.tables.faults import Scrutiny
from fedveil.tables.headers import simplify
from fedveil.tables.limits import RowLimit
from fedveil.tables.loading import Loaded, Table, load
from fedveil.tables.totals import is_total
from fedveil_tasks.nephropathy.catalogue import MODALITIES, Modality
from fedveil_tasks.nephropathy.reading.charts import Integers, Mask, Numbers, Texts, Visits, ranks_of
from fedveil_tasks.nephropathy.reading.columns import (
    ClinicalHeaders,
    check_id,
    note_headers,
    sign_question,
    split_unit,
    urine_question,
)
from fedveil_tasks.nephropathy.reading.image_files import within
from fedveil_tasks.nephropathy.reading.reader import Reader
from fedveil_tasks.nephropathy.reading.values import Coded

PATIENTS = "patient table"
MAX_VISITS = 2_000_000
# Each of a patient's rows is matched with each of their records.
MAX_VISITS_OF_ONE = 1_000
_DATES = ("index_date", "first_seen", "birth_date")


def load_patient_table(reader: Reader, path: Path, site_column: str | None, most_rows: int) -> Loaded:
    catalogue, findings = reader.catalogue, reader.findings
    named = reader.layout.columns | ({"site": site_column} if site_column else {})
    # A column that the settings give one role has no other.
    taken = set(map(simplify, reader.layout.columns.values()))
    usual = {
        role: [h for h in headers if simplify(h) not in taken]
        for role, headers in catalogue.usual_headers.items()
        if role not in reader.layout.ignored
    }
    telling = [*catalogue.columns, "index_date", "text", *MODALITIES]
    needs = [telling, *([role] for role in named)]
    figures = [*_DATES, *(name for name, feature in catalogue.columns.items() if feature.kind == "number")]
    wanted = ClinicalHeaders(
        {**usual, **catalogue.unit_headers}, named, needs, unit="id", figures=figures, dates=_DATES, units=reader.units
    )

    def select(table: Table) -> dict[str, str]:
        if table.seems_headless and not table.has("id"):
            raise table.lacks("id")
        if not table.first_of(*telling):
            raise FedveilError(
                f"{table.path} has none of the columns of the catalogue {catalogue.name}, such as "
                f"{', '.join(list(catalogue.columns)[:4])}. Name them under `columns`, or pass --column NAME=HEADER."
            )
        check_id(table, named, reader.layout.confirmed.get("id", ()))
        features = select_features(reader, table, list(catalogue.columns), named)
        roles = [role for role in dict.fromkeys((*usual, *named)) if table.has(role)]
        roles = [role for role in roles if role not in catalogue.columns or f"value_{role}" in features]
        used = {table.header_of(role) for role in (*roles, *filter(table.has, catalogue.unit_headers))}
        for header in table.headers:
            listed = findings.refused_columns if catalogue.gives_outcome_away(header) else findings.unused_columns
            if header and header not in used and header not in listed:
                listed.append(header)
        others = {role: table.text(role) for role in roles if role not in catalogue.columns}
        findings.roles |= {role: table.header_of(role) for role in others}
        note_headers(findings, table, [role for role in others if role != "site"])
        is_first_text = table.has("text") and table.value("text") == "#1"
        return others | features | {"is_total": is_total(table, first_is_text=is_first_text)}

    # A file that a person names is no site's export, even where it is read as one.
    gives_up = reader.scrutiny is not Scrutiny.JOB and not isinstance(reader.layout, Source)
    limit = RowLimit(most_rows, MAX_VISITS_OF_ONE, gives_up)
    return load(reader.database, "patients", path, wanted, reader.layout, select, reader.scrutiny, limit)


def select_features(
    reader: Reader, table: Table, names: list[str], named: Mapping[str, str], prefix: str = ""
) -> dict[str, str]:
    """For each that the table has: its cells, the number of the unit that its header states, and any unit by row."""
    columns: dict[str, str] = {}
    for name in filter(table.has, names):
        if name not in named and (question := urine_question(table, name, prefix)):
            reader.findings.ask(question)
            continue
        if question := sign_question(table, name):
            reader.findings.ask(question)
        header = table.header_of(name)
        reader.findings.found(name, header)
        note_headers(reader.findings, table, [name, f"unit_of_{name}"], prefix)
        # By its number, since no text from a file may appear in SQL.
        if (unit := _unit_in(reader, name, header)) not in reader.header_units:
            reader.header_units.append(unit)
        columns |= {f"value_{name}": table.text(name), f"unit_{name}": str(reader.header_units.index(unit))}
        if table.has(f"unit_of_{name}"):
            columns[f"stated_{name}"] = table.text(f"unit_of_{name}")
    return columns


def read_feature(
    reader: Reader, loaded: Loaded, name: str, where: str, positions: Integers, patients: Integers
) -> Numbers:
    units = Coded(loaded.fetch(f"coalesce(unit_{name}, 0)::BIGINT"), reader.header_units)
    if f"stated_{name}" in loaded.columns:
        units = reader.coded(loaded, f"stated_{name}").otherwise(units)
    return reader.read(name, reader.cells(loaded, f"value_{name}"), units, where, positions, patients)


def read_visits(reader: Reader, path: Path, loaded: Loaded) -> Visits:
    positions = loaded.positions()
    is_lost = reader.left_out(loaded, PATIENTS, positions)
    if "id" in loaded.columns:
        patients = reader.patients(loaded, are_new=True)
        reader.findings.count(PATIENTS, "row(s) without an id", positions[(patients < 0) & ~is_lost])
    else:
        patients, reader.ids = positions - 1, {str(position): position - 1 for position in positions.tolist()}
    patients = np.where(is_lost, -1, patients)
    reader.findings.count_many(PATIENTS, _why_surplus(), loaded.surplus.count, loaded.surplus.positions)
    is_surplus = find_surplus(reader, patients, positions)
    reader.findings.tally(
        "rows of the patient table", lost=int(((patients < 0) | is_surplus).sum()), among=len(patients)
    )

    reader.doubt_points(loaded)
    values = np.full((len(positions), len(reader.catalogue.columns)), np.nan)
    for number, name in enumerate(reader.catalogue.columns):
        if f"value_{name}" in loaded.columns:
            values[:, number] = read_feature(reader, loaded, name, PATIENTS, positions, patients)
    days = reader.days(path, loaded, _DATES, PATIENTS, positions)
    for role, column in zip(_DATES, days, strict=True):
        if role in loaded.columns:
            undated = positions[np.isnan(column) & ~is_lost]
            reader.findings.count(PATIENTS, f"row(s) with no {role} that can be read", undated)
            reader.findings.tally(f"values of {role}", lost=len(undated), among=int((~is_lost).sum()))
    index_day, first_seen, birth_day = days
    if "birth_date" in loaded.columns:
        # A year of two digits is moved back a century when the age is worked out. One of four is a mistake.
        is_late = (birth_day > index_day) & loaded.fetch(r"coalesce(regexp_matches(birth_date, '\d{4}'), false)")
        reader.findings.count(PATIENTS, "row(s) with a birth_date after the index date", positions[is_late])
        birth_day = np.where(is_late, np.nan, birth_day)
    return Visits(
        positions,
        np.where(is_surplus, -1, patients),
        reader.texts(loaded, "id"),
        reader.texts(loaded, "site"),
        index_day,
        first_seen,
        birth_day,
        values,
        reader.texts(loaded, "text"),
        *(_image_files(reader, path, loaded, each, positions) for each in MODALITIES),
    )


def find_surplus(reader: Reader, patients: Integers, positions: Integers) -> Mask:
    """Counts and gives the rows past the limit for one patient."""
    order, is_surplus = np.argsort(patients, kind="stable"), np.zeros(len(patients), bool)
    is_surplus[order] = (ranks_of(patients[order]) >= MAX_VISITS_OF_ONE) & (patients[order] >= 0)
    reader.findings.count(PATIENTS, _why_surplus(), positions[is_surplus])
    return is_surplus


def _why_surplus() -> str:
    return f"row(s) past the limit of {MAX_VISITS_OF_ONE:,} for one patient"


def _image_files(reader: Reader, path: Path, loaded: Loaded, modality: Modality, positions: Integers) -> Texts:
    names = reader.texts(loaded, modality)
    if modality not in loaded.columns:
        return names
    given, beside = getattr(reader.layout, modality), path if path.is_dir() else path.parent
    usual = beside / reader.catalogue.folders.get(modality, modality)
    folder = given.path if given and given.path.is_dir() else usual if usual.is_dir() else beside
    files = within(folder, names)
    reader.findings.count(
        PATIENTS, f"{modality} file(s) outside their folder", positions[(files == "") & (names != "")]
    )
    return files


def _unit_in(reader: Reader, name: str, header: str) -> str:
    """The unit that a header states, or nothing."""
    usual = reader.catalogue.columns[name].headers(name)
    if simplify(header) in usual:
        return usual[simplify(header)] or ""
    parts = split_unit(header)
    return parts[1] if parts and name in reader.units and reader.units[name].find(parts[1]) else ""
