"""A hospital's records in the catalogue's terms, whatever format they came in."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from datetime import date, timedelta
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedveil.tables.format import DateOrder
from fedveil_tasks.nephropathy.catalogue import Catalogue, Modality
from fedveil_tasks.nephropathy.reading.findings import Findings
from fedveil_tasks.nephropathy.reading.ids import spell_id

Integers = NDArray[np.int64]
Numbers = NDArray[np.float64]
Mask = NDArray[np.bool_]
Texts = NDArray[np.object_]

DAYS_PER_YEAR = 365.25
_FIRST_DAY = date(1970, 1, 1)


def day_of(day: date) -> int:
    return (day - _FIRST_DAY).days


def date_of(day: float) -> date:
    return _FIRST_DAY + timedelta(day)


def ranks_of(rising: Integers) -> Integers:
    """Each number's place among its equals."""
    return np.arange(len(rising)) - np.searchsorted(rising, rising)


@dataclass(frozen=True)
class _Columns:
    def select(self, rows: Mask | Integers) -> Self:
        return replace(self, **{each.name: getattr(self, each.name)[rows] for each in fields(self)})


@dataclass(frozen=True)
class Visits(_Columns):
    """The rows of the patient table. Days count from 1970. What is not known is NaN, or an empty text."""

    position: Integers
    patient: Integers
    """A place in the charts' ids, or -1 for a row that cannot be used."""
    shown_id: Texts
    site: Texts
    index_day: Numbers
    first_seen: Numbers
    birth_day: Numbers
    values: Numbers
    """A column for each of the catalogue's."""
    text: Texts
    fundus: Texts
    histology: Texts

    def __len__(self) -> int:
        return len(self.position)


@dataclass(frozen=True)
class Events(_Columns):
    """Values, notes or images, each with the day on which it became known."""

    position: Integers
    patient: Integers
    day: Numbers
    taken: Numbers
    """The day of the sample or the note, which may be earlier. It decides which event is the latest."""
    is_relative: Mask
    """Whether the days count from the index date."""
    column: Integers
    """Of a value: its place among the catalogue's."""
    content: NDArray[Any]

    def __len__(self) -> int:
        return len(self.position)

    @staticmethod
    def joined(parts: Sequence["Events"]) -> "Events":
        none = np.zeros(0, np.int64)
        parts = parts or [Events(none, none, np.zeros(0), np.zeros(0), np.zeros(0, bool), none, np.zeros(0))]
        return Events(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(Events)))


@dataclass(frozen=True)
class Charts:
    catalogue: Catalogue
    ids: list[str]
    """In one spelling: lower case, and a number without leading zeros."""
    other_ids: dict[str, list[str]]
    """For each patient whose records were merged, the further ids under which the export knows them."""
    has_ids: bool
    """If not, each row stands for one patient."""
    has_first_seen: bool
    modalities: frozenset[Modality]
    """Those that the headers or the settings name, whether or not any patient has an image."""
    visits: Visits
    measurements: Events
    notes: Events
    images: dict[Modality, Events]
    findings: Findings
    date_order: DateOrder | None

    def column(self, name: str) -> int:
        return list(self.catalogue.columns).index(name)

    def all_ids(self, patient: str) -> list[str]:
        return [patient, *self.other_ids.get(patient, ())]

    def rows_of(self, patient: str) -> Integers:
        """Of an id in any spelling."""
        spelt = spell_id(patient)
        places = [place for place, each in enumerate(self.ids) if spelt in self.all_ids(each)]
        return np.flatnonzero(np.isin(self.visits.patient, places))

    def afresh(self) -> "Charts":
        """Without the problems that were counted in other rows."""
        return replace(self, findings=self.findings.afresh())

    def has_any(self, name: str) -> bool:
        """Of a column of the catalogue, a modality, or text."""
        if name in self.catalogue.columns:
            column, is_derived = self.column(name), name == "age" and not np.isnan(self.visits.birth_day).all()
            return bool(
                is_derived or column in self.measurements.column or np.isfinite(self.visits.values[:, column]).any()
            )
        events: dict[str, Events] = {"text": self.notes, **{str(key): each for key, each in self.images.items()}}
        return bool(len(events[name]) or any(getattr(self.visits, name)))

    def select(self, rows: Mask | Integers) -> "Charts":
        """These visits, and the events of their patients alone."""
        visits = self.visits.select(rows)

        def theirs(events: Events) -> Events:
            return events.select(np.isin(events.patient, visits.patient))

        images = {modality: theirs(events) for modality, events in self.images.items()}
        return replace(
            self, visits=visits, measurements=theirs(self.measurements), notes=theirs(self.notes), images=images
        )
