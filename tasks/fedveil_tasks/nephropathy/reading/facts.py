"""FHIR and OMOP both become one table of facts: a person, a coded value, a text, or a day on which one was seen."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedveil.errors import FedveilError
from fedveil.tables.loading import Loaded
from fedveil_tasks.nephropathy.reading import fhir, omop
from fedveil_tasks.nephropathy.reading.attachments import coded_values, dated_rows, dated_texts
from fedveil_tasks.nephropathy.reading.charts import Events, Visits
from fedveil_tasks.nephropathy.reading.reader import Reader
from fedveil_tasks.nephropathy.reading.values import Coded


@dataclass(frozen=True)
class Facts:
    visits: Visits
    measurements: Events
    notes: Events


def holds_facts(path: Path) -> bool:
    if omop.is_omop(path):
        return True
    # A folder of tables may hold a JSON file that describes them.
    has_tables = path.is_dir() and any(next(path.glob(f"*.{suffix}"), None) for suffix in ("csv", "parquet", "xlsx"))
    return path.exists() and not has_tables and bool(fhir.fhir_files(path))


def read_facts(reader: Reader, path: Path, visits: Visits | None) -> Facts:
    """Fills in what the visits lack. Without visits, each person has one."""
    if not holds_facts(path):
        raise FedveilError(f"{path} holds neither FHIR files nor OMOP tables.")
    where, facts = (omop.WHERE, omop.load_omop) if omop.is_omop(path) else (fhir.WHERE, fhir.load_fhir)
    loaded = facts(reader, path)

    def of_kind(kind: str) -> Loaded:
        # Most of a hospital's codes are of no interest here, and are not worth a count.
        is_known = "kind != 'value' OR code IN (FROM known_codes)" if where == omop.WHERE else "true"
        place = "" if "position" in loaded.columns else ", rowid + 1 AS position"
        reader.database.execute(
            f"CREATE OR REPLACE TABLE kind AS SELECT *, value AS text, date AS birth_date{place} FROM facts "
            f"WHERE kind = '{kind}' AND ({is_known})"
        )
        return Loaded(reader.database, "kind", loaded.columns | {"text", "birth_date", "position"}, unit="id")

    people = of_kind("person")
    patients = reader.patients(people, are_new=visits is None)
    if visits is None:
        visits = _one_each(reader, people)
    # The last place is that of the patient -1.
    birth = np.full(len(reader.ids) + 1, np.nan)
    positions, no_units = people.fetch("position::BIGINT"), Coded(np.zeros(len(patients), np.int64), [""])
    birth[patients[patients >= 0]] = reader.days(path, people, ["birth_date"], where, positions)[0][patients >= 0]

    # These records list diagnoses that were made, so a patient without one does not have it.
    parts = []
    for number, (name, feature) in enumerate(reader.catalogue.features.items()):
        if feature.snomed or (name == "sex" and feature.kind == "category"):
            values = np.zeros(len(patients))
            if name == "sex":
                values = reader.read(name, reader.cells(people, "value"), no_units, where, positions)
            always, is_relative = np.full(len(patients), -1e6), np.ones(len(patients), bool)
            part = Events(positions, patients, always, is_relative, np.full(len(patients), number), values)
            parts.append(part.select((patients >= 0) & ~np.isnan(values)))

    values_table = of_kind("value")
    dated = dated_rows(reader, where, path, values_table)
    measurements = coded_values(reader, where, values_table, dated)
    notes = dated_texts(reader, where, path, of_kind("text"))
    seen = dated_rows(reader, where, path, of_kind("seen"))
    first_seen = np.full(len(reader.ids) + 1, np.nan)
    for events in (dated, notes, seen):
        np.fmin.at(first_seen, events.patient[events.patient >= 0], events.day[events.patient >= 0])
    visits = replace(
        visits,
        birth_day=np.where(np.isnan(visits.birth_day), birth[visits.patient], visits.birth_day),
        first_seen=np.where(np.isnan(visits.first_seen), first_seen[visits.patient], visits.first_seen),
    )
    return Facts(visits, Events.joined([*parts, measurements]), notes)


def _one_each(reader: Reader, people: Loaded) -> Visits:
    patients, rows = np.unique(reader.patients(people), return_index=True)
    rows = np.sort(rows[patients >= 0])
    unknown, empty = np.full(len(rows), np.nan), np.full(len(rows), "", object)
    return Visits(
        np.arange(len(rows)) + 1,
        reader.patients(people)[rows],
        reader.texts(people, "id")[rows],
        empty,
        *(unknown, unknown, unknown),
        np.full((len(rows), len(reader.catalogue.columns)), np.nan),
        *(empty, empty, empty),
    )
