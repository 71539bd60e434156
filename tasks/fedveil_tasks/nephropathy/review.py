"""What an operator should know of an export as a whole. It is only ever advice, and no job depends on it."""

import re
from typing import Any

import numpy as np

from fedveil.tables.headers import simplify
from fedveil_tasks.nephropathy.cases import UNKNOWN, Cases
from fedveil_tasks.nephropathy.catalogue import LABEL
from fedveil_tasks.nephropathy.limits import visits_within_limit
from fedveil_tasks.nephropathy.reading.charts import Charts
from fedveil_tasks.nephropathy.reading.format import ClinicalFormat
from fedveil_tasks.nephropathy.reading.patient_table import PATIENTS
from fedveil_tasks.nephropathy.spec import NephropathySpec

_LIKE_AN_ID = re.compile(r".+(id|no|nr|nbr|num|number|key|ref)|.*(patient|pseudonym).*")


def review(charts: Charts, layout: ClinicalFormat) -> None:
    """Adds to the charts' findings."""
    _tally_labels(charts)
    if "id" not in layout.columns and "id" not in layout.confirmed:
        _question_row_numbers(charts)
    flags = [name for name, each in charts.catalogue.features.items() if each.snomed and name not in layout.ignored]
    if flags and charts.findings.has_none("diagnoses"):
        charts.findings.ask(
            f'The export has no diagnosis at all, so these are "no" for every patient: {", ".join(flags)}. '
            "If it leaves diagnoses out, export them too, or list these under `ignored`."
        )


def _tally_labels(charts: Charts) -> None:
    """Counts the rows that a job with the default settings finds no label for, if the export is meant to give one."""
    if charts.findings.mapped.keys() & {LABEL, *charts.catalogue.defining} and charts.catalogue.detection:
        defaults: dict[str, Any] = {}
        usable = charts.select(visits_within_limit(charts.afresh()) & (charts.visits.patient >= 0))
        is_lost = Cases(usable, NephropathySpec.model_construct(**defaults)).outcomes()[:, 0] == UNKNOWN
        charts.findings.pass_over(PATIENTS, "row(s) with no label", usable.visits.position[is_lost])
        charts.findings.tally("rows' labels", lost=int(is_lost.sum()), among=len(is_lost))


def _question_row_numbers(charts: Charts) -> None:
    header, visits = charts.findings.roles.get("id"), charts.visits.select(charts.visits.patient >= 0)
    other = next((each for each in charts.findings.unused_columns if _LIKE_AN_ID.fullmatch(simplify(each))), None)
    if header and other and len(visits) > 2 and all(each.isdecimal() and len(each) < 10 for each in visits.shown_id):
        offsets = np.array(list(map(int, visits.shown_id))) - visits.position
        if (offsets == offsets[0]).all():
            charts.findings.ask(
                f"The id column {header!r} counts the rows, and {other!r} is not used. If a patient can have several "
                "rows, privacy would protect each row and not the patient. Set columns.id, or pass --column id=HEADER."
            )
