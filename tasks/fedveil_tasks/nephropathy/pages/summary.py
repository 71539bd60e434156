"""A page for each patient."""

from collections.abc import Sequence

from fedveil.errors import FedveilError
from fedveil_tasks.nephropathy.pages.templates import fill
from fedveil_tasks.nephropathy.predicting.assessor import Assessment, Assessor

MAX_PAGES = 1000


def render_summaries(assessor: Assessor, assessments: Sequence[Assessment], warnings: Sequence[str]) -> str:
    if len(assessments) > MAX_PAGES:
        raise FedveilError(
            f"HTML has a page for each row, and takes {MAX_PAGES:,} at most. Choose a patient, or use CSV or JSON."
        )
    return fill("summary.html", assessor=assessor, assessments=assessments, warnings=warnings)
