"""Takes a job whose last checkpoint is damaged back to the one before."""

import logging
from pathlib import Path

from fedveil.errors import FedveilError
from fedveil.models.file import parse_shared_model
from fedveil.storage import LaterFormat
from fedveil_server.store import JobRecord, Store

log = logging.getLogger(__name__)


def at_whole_checkpoint(store: Store, job_id: str) -> JobRecord:
    """The job, once its last accepted round is one whose weights can be read. Raises FedveilError if there is none."""
    record = store.get(job_id)
    last = record.rounds_done
    # To go on would write over it.
    if (newest := store.files.newest_checkpoint(job_id)) > record.trainings:
        path = store.files.checkpoint(job_id, newest)
        raise FedveilError(f"Its database is an older copy, with no record of {path}. That file has the job's model.")

    def is_whole(number: int) -> bool:
        # The first weights follow from the job.
        return not number or store.disk.use(lambda: _is_whole(store.files.checkpoint(job_id, number)))

    if is_whole(last):
        return record
    path = store.files.checkpoint(job_id, last)
    if not is_whole(last - 1):
        raise FedveilError(f"{path} is damaged or missing, and so is the one before. That folder is left as it is.")
    text = f"the checkpoint of round {last} is damaged or missing, so the job goes back to round {last - 1}"
    log.warning("Job %s: %s", job_id, text)
    store.add_event(job_id, text)
    store.forget_round(job_id, last)
    return store.get(job_id)


def _is_whole(path: Path) -> bool:
    try:
        parse_shared_model(path.read_bytes(), str(path))
    except LaterFormat:
        raise
    except (FileNotFoundError, FedveilError):
        return False
    return True
