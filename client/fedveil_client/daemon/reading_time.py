"""Hides how long an export takes to read."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from fedveil.privacy.timing import Schedule
from fedveil_client.ledger.ledger import Ledger

log = logging.getLogger(__name__)


@contextmanager
def time_for_reading(seconds: float, dataset: str, ledger: Ledger, job_id: str = "") -> Iterator[Schedule]:
    """Makes work whose amount the records decide last for `seconds`, and records it if the work overruns."""
    schedule = Schedule(seconds, doubles=True)
    try:
        with schedule:
            yield schedule
    finally:
        # The server sees a late refusal as well as a late answer.
        if schedule.multiple > 1:
            took = schedule.multiple * seconds
            log.warning("Reading overran, and took %.3g s. Raise datasets.%s.reading_seconds.", took, dataset)
            ledger.record("late", job_id, {"planned": seconds, "seconds": took})
