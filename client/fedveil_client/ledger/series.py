"""Which runs of a recurring job an approved series covers."""

from datetime import datetime

from fedveil.job import Job
from fedveil.job.recurrence import due_at, is_later_run
from fedveil_client.ledger.history import History


def series_covering(history: History, job_id: str, job: Job, now: datetime) -> str | None:
    """The approved series of which this job is a later run that is due, if there is one.

    Each run is covered once. Otherwise a server could repeat it under new ids until its days had no budget left.
    """
    first = next((each for each in history.series if is_later_run(job, job_of(history, each))), None)
    if first is None or (due := due_at(job)) is None or due > now:
        return None
    decided = (
        other.id
        for other in history.jobs.values()
        if other.id != job_id and other.terms.name == job.name and (other.was_let_in or other.ended == "declined")
    )
    return None if any(job_of(history, other).to_json() == job.to_json() for other in decided) else first


def series_sharing_runs(history: History, job_id: str) -> list[str]:
    """The approved series that this job begins, belongs to or leads to."""
    job = job_of(history, job_id)

    def shares_runs(first: Job) -> bool:
        return first.to_json() == job.to_json() or is_later_run(job, first) or is_later_run(first, job)

    return [each for each in history.series if shares_runs(job_of(history, each))]


def job_of(history: History, job_id: str) -> Job:
    return Job.from_json(history.jobs[job_id].terms.job_json)
