"""FHIR and OMOP both become tables of facts: people, coded values, diagnoses, texts, and days on which one was seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from fedveil.tables.loading import Loaded
from fedveil_tasks.nephropathy.reading.attachments import coded_values, dated_rows, texts_of
from fedveil_tasks.nephropathy.reading.charts import Events, Integers, Numbers, Visits
from fedveil_tasks.nephropathy.reading.patient_table import find_surplus
from fedveil_tasks.nephropathy.reading.reader import Reader
from fedveil_tasks.nephropathy.reading.values import Coded

OTHER_TEST = "of a test that is not in the catalogue"
UNKNOWN_TEST = "with no standard code; say what each of the site's own means under `codes`"
OTHER_DIAGNOSIS = "diagnoses that set no flag of the catalogue"
NOT_UNDERSTOOD = (
    "diagnoses in an unknown system: not SNOMED CT, ICD-10 or ICD-9. They leave the patient's flags missing in place "
    'of "no"; map them under `codes`, and then set all_diagnoses_mapped'
)
VAGUE = "diagnoses that may or may not set a flag, and leave it missing; map them under `codes`"

# Of a flag's events, the one that was taken latest counts. So a diagnosis goes before a doubt, and that before "no".
_ALWAYS, _DOUBTED_SINCE = -1e6, -5e5
_COLUMNS = ("fault", "position", "id", "date", "result_date", "code", "value", "unit")

Kind = Literal["person", "value", "diagnosis", "text", "seen"]
"""A diagnosis has as its code the flags that it sets, and as its value those that it leaves unknown, or * for all."""


@dataclass(frozen=True)
class Export:
    tables: list[tuple[str, Kind, Loaded]]
    """Each with the name that findings give it. The first has the people."""
    same_people: Sequence[Sequence[str]]
    """Groups of ids that are one person, each with the id that stays first."""
    lists_diagnoses: bool
    """Whether a patient without a diagnosis does not have it. That never follows from other patients' rows."""


@dataclass(frozen=True)
class Facts:
    visits: Visits
    measurements: Events
    notes: Events


def facts_table(reader: Reader, name: str, query: str) -> Loaded:
    reader.database.execute(
        f"CREATE TABLE {name} AS SELECT false AS blank, {', '.join(_COLUMNS)}, value AS text, date AS birth_date "
        f"FROM ({query})"
    )
    return Loaded(reader.database, name, {*_COLUMNS, "text", "birth_date"}, unit="id")


def read_facts(reader: Reader, path: Path, export: Export, visits: Visits | None) -> Facts:
    """Fills in what the visits lack. Without visits, each person has one."""
    (where, _, people), *tables = export.tables
    if visits is None:
        reader.patients(people, are_new=True)
    places = reader.merge(export.same_people)
    patients, positions = reader.patients(people), people.fetch("position::BIGINT")
    is_lost = reader.left_out(people, where, positions)
    reader.findings.count(
        where, "patient(s) without an id, or in no row of the table", positions[(patients < 0) & ~is_lost]
    )
    if visits is None:
        visits = _one_each(reader, people, patients, positions)
    else:
        # Each id had its own limit on rows, but a merged patient has one in all.
        merged = places[visits.patient]
        visits = replace(visits, patient=np.where(find_surplus(reader, merged, visits.position), -1, merged))
    (births,) = reader.days(path, people, ["birth_date"], where, positions)
    is_unread = np.isnan(births) & people.fetch("birth_date NOTNULL")
    reader.findings.count(where, "patient(s) with a birth date that cannot be read", positions[is_unread])
    birth = _first_known(reader, patients, births)

    if export.lists_diagnoses:
        reader.findings.tally("diagnoses", lost=0, among=0)

    measurements, notes = [], []
    if (sex := reader.catalogue.features.get("sex")) and sex.kind == "category":
        no_units = Coded(np.zeros(len(patients), np.int64), [""])
        sexes = reader.read("sex", reader.cells(people, "value"), no_units, where, positions, patients)
        measurements.append(_always(reader, "sex", _first_known(reader, patients, sexes)))
    # The last place is that of the patient -1.
    first_seen = np.full(len(reader.ids) + 1, np.nan)
    is_listed = np.isin(np.arange(len(first_seen)), patients) & export.lists_diagnoses
    absent = {
        flag: np.where(is_listed, 0, np.nan) for flag in reader.vocabulary.flags if flag not in reader.layout.ignored
    }
    for where, kind, loaded in tables:
        dated = dated_rows(reader, where, path, loaded)
        np.fmin.at(first_seen, dated.patient[dated.patient >= 0], dated.day[dated.patient >= 0])
        if kind == "value":
            measurements.append(coded_values(reader, where, loaded, dated))
        elif kind == "diagnosis":
            measurements += _diagnoses(reader, where, loaded, dated, absent)
        elif kind == "text":
            notes.append(texts_of(reader, where, loaded, dated))
    measurements += [_always(reader, flag, values) for flag, values in absent.items()]
    visits = replace(
        visits,
        birth_day=np.where(np.isnan(visits.birth_day), birth[visits.patient], visits.birth_day),
        first_seen=np.where(np.isnan(visits.first_seen), first_seen[visits.patient], visits.first_seen),
    )
    return Facts(visits, Events.joined(measurements), Events.joined(notes))


def _diagnoses(reader: Reader, where: str, loaded: Loaded, dated: Events, absent: dict[str, Numbers]) -> list[Events]:
    """An event of 1 for each flag that is set, and of NaN for each that is in doubt from that day on.

    Where such a diagnosis has no date, the patient is taken out of those for whom the flag is `absent`.
    """
    patients, parts = reader.patients(loaded), []
    present, unknown = reader.coded(loaded, "code"), reader.coded(loaded, "value")
    for number, (name, feature) in enumerate(reader.catalogue.features.items()):
        if feature.kind != "flag":
            continue
        is_set = np.array([name in text.split() for text in present.texts])[present.places]
        is_doubted = np.array([name in absent and bool({name, "*"} & set(text.split())) for text in unknown.texts])
        rows = np.flatnonzero(is_set | is_doubted[unknown.places])
        if name in absent:
            absent[name][patients[rows[dated.patient[rows] < 0]]] = np.nan
        rows = rows[dated.patient[rows] >= 0]
        if found := int(is_set[rows].sum()):
            reader.findings.found(name, where).values += found
        events = dated.select(rows)
        taken, content = np.where(is_set[rows], events.taken, _DOUBTED_SINCE), np.where(is_set[rows], 1, np.nan)
        parts.append(replace(events, taken=taken, column=np.full(len(rows), number), content=content))
    return parts


def _first_known(reader: Reader, patients: Integers, values: Numbers) -> Numbers:
    """By patient, with a last place for the patient -1."""
    rows, found = np.flatnonzero((patients >= 0) & ~np.isnan(values)), np.full(len(reader.ids) + 1, np.nan)
    own, firsts = np.unique(patients[rows], return_index=True)
    found[own] = values[rows[firsts]]
    return found


def _always(reader: Reader, name: str, values: Numbers) -> Events:
    """For each patient who has a value, an event that every visit knows of."""
    patients = np.flatnonzero(~np.isnan(values[:-1]))
    days, column = np.full(len(patients), _ALWAYS), list(reader.catalogue.columns).index(name)
    is_relative, columns = np.ones(len(patients), bool), np.full(len(patients), column)
    return Events(patients + 1, patients, days, days, is_relative, columns, values[patients])


def _one_each(reader: Reader, people: Loaded, patients: Integers, positions: Integers) -> Visits:
    own, rows = np.unique(patients, return_index=True)
    rows = rows[own >= 0]
    rows = rows[np.argsort(positions[rows], kind="stable")]
    unknown, empty = np.full(len(rows), np.nan), np.full(len(rows), "", object)
    return Visits(
        np.arange(len(rows)) + 1,
        patients[rows],
        reader.texts(people, "id")[rows],
        empty,
        *(unknown, unknown, unknown),
        np.full((len(rows), len(reader.catalogue.columns)), np.nan),
        *(empty, empty, empty),
    )
