"""Each visit as it stood on its index date: what was known by then, and the outcomes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedveil_tasks.nephropathy import kidney
from fedveil_tasks.nephropathy.catalogue import EVENT, FOLLOW_UP, LABEL, Modality
from fedveil_tasks.nephropathy.reading.charts import (
    DAYS_PER_YEAR,
    Charts,
    Events,
    Integers,
    Mask,
    Numbers,
    Texts,
    ranks_of,
)
from fedveil_tasks.nephropathy.reading.findings import Findings
from fedveil_tasks.nephropathy.reading.patient_table import PATIENTS
from fedveil_tasks.nephropathy.spec import NephropathySpec

# A patient's visits times the notes or images that each sees. Past it, a visit sees only its latest.
MAX_LINKS_OF_ONE = 100_000
UNKNOWN = -1.0
"""Of an outcome. NaN would spread through a gradient even where it is masked."""


@dataclass(frozen=True)
class Attached:
    """Notes or image files, and which visits knew of each."""

    contents: Texts
    patients: Integers
    positions: Integers
    in_table: Mask
    """Whether the position counts rows of the patient table."""
    link_visit: Integers
    link_item: Integers
    link_age: Numbers
    """In days before the index date."""

    def with_links(self, kept: Integers) -> "Attached":
        return replace(
            self, link_visit=self.link_visit[kept], link_item=self.link_item[kept], link_age=self.link_age[kept]
        )

    def count(self, findings: Findings, items: Integers, source: str, what: str) -> None:
        """Counts these items as a problem of the patient table, or else of their own `source`."""
        for where, rows in ((PATIENTS, self.in_table[items]), (source, ~self.in_table[items])):
            findings.count(where, what, self.positions[items[rows]])


class Cases:
    """With `are_predicted`, a visit without an index date is taken to be on the day of its patient's latest record."""

    def __init__(self, charts: Charts, spec: NephropathySpec, *, are_predicted: bool = False) -> None:
        self.charts, self.spec, self.visits = charts, spec, charts.visits
        self._ranks = _rows_by_rank(charts.visits.patient)
        self.index_day = self._find_index_days(are_predicted)
        # Days "from the index date" of a patient who has several count from the last, so that none is known too soon.
        last = np.full(len(charts.ids) + 1, np.nan)
        np.fmax.at(last, self.visits.patient, self.index_day)
        self._before_last_visit = np.nan_to_num(self.index_day - last[self.visits.patient])
        self.values, self._is_egfr_later = self._find_values()

    def __len__(self) -> int:
        return len(self.visits)

    def value(self, name: str) -> Numbers:
        is_listed = name in self.charts.catalogue.columns
        return self.values[:, self.charts.column(name)] if is_listed else np.full(len(self), np.nan)

    def is_level(self, name: str, level: str) -> Mask:
        levels = list(feature.levels) if (feature := self.charts.catalogue.features.get(name)) else []
        return np.equal(self.value(name), levels.index(level) if level in levels else np.nan)

    def filtration_rate(self) -> Numbers:
        """From the later test. Of one day's, creatinine counts, since a laboratory may use an older equation."""
        is_female = np.select([self.is_level("sex", "female"), self.is_level("sex", "male")], [1, 0], np.nan)
        computed = kidney.egfr(self.value("creatinine"), self.value("age"), is_female)
        return np.where(np.isnan(computed) | self._is_egfr_later, self.value("egfr"), computed)

    def outcomes(self) -> Numbers:
        """Three columns: the label, whether the event came, and the years to it or to the end of follow-up."""
        spec, detection = self.spec, self.charts.catalogue.detection
        outcomes: Numbers = np.full((len(self), 3), np.nan)
        if spec.detects and detection:
            label = self.value(LABEL)
            if detection.at_least is not None:
                label = np.where(np.isnan(label), np.nan, label >= detection.at_least)
            if detection.rule:
                ruled = kidney.has_kidney_disease(self.filtration_rate(), self.value("uacr"))
                label = np.where(np.isnan(label), ruled, label)
            outcomes[:, 0] = label
        if spec.follows:
            years = self.value(FOLLOW_UP) - spec.landmark_days / DAYS_PER_YEAR
            # Whoever left before the landmark would give that away by the length of their series.
            is_known = ~np.isnan(self.value(EVENT)) & (years > 0 if spec.landmark_days else years >= 0)
            outcomes[is_known, 1:] = np.column_stack([self.value(EVENT), years])[is_known]
        outcomes[np.isnan(outcomes)] = UNKNOWN
        return outcomes

    def series(self, name: str, steps: int, step_days: float) -> Numbers:
        """The mean in each step, the latest first."""
        column, measured = self.charts.column(name), self.charts.measurements
        events = measured.select(measured.column == column)
        sums, counts = np.zeros((len(self), steps)), np.zeros((len(self), steps))
        for visits, rows, ages in self._known(events):
            is_inside = ages < steps * step_days
            places = visits[is_inside], np.minimum(ages[is_inside] / step_days, steps - 1).astype(np.int64)
            np.add.at(sums, places, events.content[rows[is_inside]])
            np.add.at(counts, places, 1)
        means: Numbers = np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0)
        if (step := int(self.spec.landmark_days / step_days)) < steps:
            means[:, step] = np.where(counts[:, step] > 0, means[:, step], self.visits.values[:, column])
        return means

    def latest_record_day(self) -> Numbers:
        return self._latest_day([self.charts.measurements, self.charts.notes, *self.charts.images.values()])

    def notes(self) -> Attached:
        return self._attach(self.charts.notes, self.visits.text)

    def images(self, modality: Modality) -> Attached:
        return self._attach(self.charts.images[modality], getattr(self.visits, modality))

    def with_choices_in_table(self) -> Charts:
        """The same cases, with each visit's flags and categories as its own. A table cannot hold a dated doubt."""
        is_number = np.array([feature.kind == "number" for feature in self.charts.catalogue.columns.values()])
        visits = replace(self.visits, values=np.where(is_number, self.visits.values, self.values))
        events = self.charts.measurements
        return replace(self.charts, visits=visits, measurements=events.select(is_number[events.column]))

    def _attach(self, events: Events, in_table: Texts) -> Attached:
        own = np.flatnonzero(in_table != "")
        links = [(own, len(events) + np.arange(len(own)), np.full(len(own), self.spec.landmark_days))]
        _, patients, visits_of = np.unique(self.visits.patient, return_inverse=True, return_counts=True)
        most = MAX_LINKS_OF_ONE // visits_of[patients]
        for visits, rows, ages in self._known(events):
            order = np.lexsort((ages, visits))
            kept = order[(ranks_of(visits[order]) < most[visits[order]]) & (ages[order] <= self.spec.lookback_days)]
            links.append((visits[kept], rows[kept], ages[kept]))
        return Attached(
            np.concatenate([events.content.astype(object), in_table[own]]),
            np.concatenate([events.patient, self.visits.patient[own]]),
            np.concatenate([events.position, self.visits.position[own]]),
            np.arange(len(events) + len(own)) >= len(events),
            *(np.concatenate(column) for column in zip(*links, strict=True)),
        )

    def _find_index_days(self, are_predicted: bool) -> Numbers:
        charts, visits, detection = self.charts, self.visits, self.charts.catalogue.detection
        measured, days = charts.measurements, visits.index_day
        if are_predicted:
            return np.where(np.isnan(days), self.latest_record_day() - self.spec.landmark_days, days)
        if self.spec.detects and detection and detection.rule:
            # A label that follows from dated tests is as of the last of those.
            defining = [charts.column(name) for name in detection.defined_by]
            is_open = np.isnan(days) & np.isnan(visits.values[:, [*defining, charts.column(LABEL)]]).all(1)
            days = np.where(is_open, self._latest_day([measured.select(np.isin(measured.column, defining))]), days)
        return days

    def _latest_day(self, kinds: list[Events]) -> Numbers:
        # The last place is that of the patient -1, who has no events.
        latest = np.full(len(self.charts.ids) + 1, np.nan)
        for events in kinds:
            np.fmax.at(latest, events.patient[~events.is_relative], events.day[~events.is_relative])
        return latest[self.visits.patient]

    def _find_values(self) -> tuple[Numbers, Mask]:
        """The latest of each, and whether the eGFR is later than the creatinine.

        Of one day's, a number takes the mean and anything else the highest.
        """
        events, own = self.charts.measurements, self.visits.values
        is_number = np.array([feature.kind == "number" for feature in self.charts.catalogue.columns.values()])
        values, is_egfr_later = own.copy(), np.zeros(len(own), bool)
        if len(events):
            least_age = np.where(np.isnan(own), np.inf, self.spec.landmark_days).ravel()
            sums, counts = np.zeros(own.size), np.zeros(own.size, np.int32)
            for visits, rows, ages in self._known(events):
                keys = visits * own.shape[1] + events.column[rows]
                # A diagnosis does not lapse. The table's own value gives way only to a later one.
                is_used = (~is_number[events.column[rows]] | (ages <= self.spec.lookback_days)) & (
                    ages < least_age[keys]
                )
                np.minimum.at(least_age, keys[is_used], ages[is_used])
                is_used &= ages == least_age[keys]
                keys, rows = keys[is_used], rows[is_used]
                averaged = is_number[events.column[rows]]
                np.add.at(sums, keys[averaged], events.content[rows[averaged]])
                np.add.at(counts, keys[averaged], 1)
                # A flag that is in doubt has NaN, which is meant to stay.
                with np.errstate(invalid="ignore"):
                    np.maximum.at(sums, keys[~averaged], events.content[rows[~averaged]])
                counts[keys[~averaged]] = 1
            np.divide(sums.reshape(own.shape), counts.reshape(own.shape), values, where=counts.reshape(own.shape) > 0)
            if {"egfr", "creatinine"} <= self.charts.catalogue.columns.keys():
                rate, level = (least_age.reshape(own.shape)[:, self.charts.column(n)] for n in ("egfr", "creatinine"))
                is_egfr_later = rate < level
        if (feature := self.charts.catalogue.features.get("age")) and feature.kind == "number":
            ages = np.floor((self.index_day - self.visits.birth_day + 1) / DAYS_PER_YEAR)
            # A year of two digits may have been read into the wrong century.
            ages = np.where(ages < 0, ages + 100, ages)
            is_used = np.isnan(own[:, self.charts.column("age")]) & (ages >= feature.range[0])
            is_used &= ages <= feature.range[1]
            values[is_used, self.charts.column("age")] = ages[is_used]
        return values, is_egfr_later

    def _known(self, events: Events) -> Iterator[tuple[Integers, Integers, Numbers]]:
        """Visits, the events that each could know of, and how many days old those were. No visit comes twice."""
        rows, visit_of = np.arange(len(events)), np.full(len(self.charts.ids), -1)
        for ranked in self._ranks:
            visit_of[self.visits.patient[ranked]] = ranked
            rows = rows[visit_of[events.patient[rows]] >= 0]
            visits = visit_of[events.patient[rows]]
            visit_of[self.visits.patient[ranked]] = -1
            # Day 0 is also that of records without a date, which were known at every visit.
            relative_start = np.where(events.day[rows] == 0, 0, self._before_last_visit[visits])
            start = np.where(events.is_relative[rows], relative_start, self.index_day[visits])
            start += self.spec.landmark_days
            is_known = start >= events.day[rows]
            yield visits[is_known], rows[is_known], (start - events.taken[rows])[is_known]


def _rows_by_rank(patients: Integers) -> list[Integers]:
    """The rows of every patient's first visit, then those of their second, and so on."""
    rows = np.flatnonzero(patients >= 0)
    rows = rows[np.argsort(patients[rows], kind="stable")]
    ranks = ranks_of(patients[rows])
    return np.split(rows[np.argsort(ranks, kind="stable")], np.cumsum(np.bincount(ranks))[:-1])
