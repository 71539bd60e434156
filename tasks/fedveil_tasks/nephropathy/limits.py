"""How much of one patient a job takes. No patient can then make its reading overrun, whatever the job asks for.

Each limit keeps the latest records, follows from that patient's own records alone, and counts what it leaves out.
"""

import numpy as np

from fedveil_tasks.nephropathy.cases import Attached, Cases
from fedveil_tasks.nephropathy.catalogue import Modality
from fedveil_tasks.nephropathy.images.decoding import effort_of
from fedveil_tasks.nephropathy.reading.charts import Charts, Integers, Mask, ranks_of
from fedveil_tasks.nephropathy.reading.patient_table import PATIENTS
from fedveil_tasks.nephropathy.text import MAX_NOTE_CHARACTERS

MAX_VISITS_IN_A_JOB = 256
# Each visit is matched with each of the patient's labs, notes and images.
MAX_MATCHES = 4_000_000
MAX_CHARACTERS = 2_000_000
# These two are for each kind of image.
MAX_IMAGES = 128
MAX_PIXELS_OR_BYTES = 200_000_000
# A note takes as long as this many characters, however short it is.
_CHARACTERS_FOR_A_NOTE = 200
_WHY = "past a job's limit for one patient"


def visits_within_limit(charts: Charts) -> Mask:
    visits = charts.visits
    kinds = (charts.measurements, charts.notes, *charts.images.values())
    # The last place is that of the patient -1, who has no events.
    events = np.bincount(np.concatenate([each.patient for each in kinds]), minlength=len(charts.ids) + 1)
    most = np.clip(MAX_MATCHES // np.maximum(events, 1), 1, MAX_VISITS_IN_A_JOB)[visits.patient]
    order = np.lexsort((-visits.position, -np.nan_to_num(visits.index_day), visits.patient))
    is_within = np.ones(len(visits), bool)
    is_within[order] = (ranks_of(visits.patient[order]) < most[order]) | (visits.patient[order] < 0)
    charts.findings.count(PATIENTS, f"row(s) {_WHY}", visits.position[~is_within])
    return is_within


def notes_within_limit(cases: Cases, notes: Attached) -> Attached:
    items = _latest_first(cases, notes)
    sizes = [min(len(notes.contents[item]), MAX_NOTE_CHARACTERS) + _CHARACTERS_FOR_A_NOTE for item in items]
    surplus = items[_running_totals(notes.patients[items], sizes) > MAX_CHARACTERS]
    return _without(cases, notes, surplus, "notes", "note(s)")


def images_within_limit(cases: Cases, images: Attached, modality: Modality, size: int) -> Attached:
    items = _latest_first(cases, images)
    few = items[ranks_of(images.patients[items]) < MAX_IMAGES]
    efforts = [effort_of(images.contents[item], size) for item in few]
    kept = few[_running_totals(images.patients[few], efforts) <= MAX_PIXELS_OR_BYTES]
    return _without(cases, images, np.setdiff1d(items, kept), modality, f"{modality} image(s)")


def _latest_first(cases: Cases, attached: Attached) -> Integers:
    """The items that some visit uses, by patient."""
    days, used = np.full(len(attached.contents), -np.inf), np.unique(attached.link_item)
    np.maximum.at(days, attached.link_item, np.nan_to_num(cases.index_day)[attached.link_visit] - attached.link_age)
    items: Integers = used[np.lexsort((-days[used], attached.patients[used]))]
    return items


def _running_totals(patients: Integers, costs: list[int]) -> Integers:
    """They start again for each patient. The patients rise."""
    totals = np.cumsum([0, *costs])
    own: Integers = totals[1:] - totals[np.searchsorted(patients, patients)]
    return own


def _without(cases: Cases, attached: Attached, items: Integers, source: str, what: str) -> Attached:
    attached.count(cases.charts.findings, items, source, f"{what} {_WHY}")
    return attached.with_links(np.flatnonzero(~np.isin(attached.link_item, items)))
