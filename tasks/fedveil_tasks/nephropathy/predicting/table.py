"""Assesses a whole table, for the command and for Python."""

from collections.abc import Callable, Sequence

from fedveil.errors import FedveilError
from fedveil_tasks.nephropathy.images.store import ImageStore
from fedveil_tasks.nephropathy.predicting.assessor import Assessment, Assessor
from fedveil_tasks.nephropathy.reading.charts import Charts
from fedveil_tasks.nephropathy.reading.patient_table import PATIENTS

_PROGRESS_ROWS = 50_000


def assess_table(
    assessor: Assessor,
    charts: Charts,
    store: ImageStore,
    warnings: Sequence[str],
    tell: Callable[[str], None] | None = None,
) -> list[Assessment]:
    """Adds to the charts' findings. If no row gets a risk, it raises with those and with `warnings`."""
    if not len(charts.visits):
        raise FedveilError("The table has no rows.")
    assessments = []
    for assessment in assessor.assess(charts, store):
        assessments.append(assessment)
        if tell and len(assessments) % _PROGRESS_ROWS == 0:
            tell(f"Assessed {len(assessments):,} of {len(charts.visits):,} rows")
    empty = [each.row for each in assessments if each.risk is None]
    charts.findings.count(PATIENTS, "row(s) with no input, and so no risk", empty)
    if len(empty) == len(assessments):
        raise FedveilError(
            "\n  ".join(["No row has any of the model's inputs.", *charts.findings.warnings(), *warnings])
        )
    return assessments
