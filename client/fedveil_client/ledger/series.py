"""Which runs of a recurring job belong together, and which of them an approved series covers."""

from datetime import datetime

from fedveil.errors import FedveilError
from fedveil.job import Job
from fedveil.job.recurrence import due_at, is_later_run
from fedveil_client.ledger.history import History, JobHistory


def series_covering(history: History, job_id: str, job: Job, dataset: str, now: datetime) -> str | None:
    """The approved series of which this job is a later run that is due, if there is one.

    Each run is covered once. Otherwise a server could repeat it under new ids until its days had no budget left.
    """
    on_dataset = (each for each in history.series if history.jobs[each].terms.dataset == dataset)
    first = next((each for each in on_dataset if _follows(job, history.jobs[each])), None)
    if first is None or (due := due_at(job)) is None or due > now:
        return None
    decided = (
        _job_of(other)
        for other in history.jobs.values()
        if other.id != job_id and other.terms.name == job.name and (other.was_let_in or other.ended == "declined")
    )
    return None if any(other and other.to_json() == job.to_json() for other in decided) else first


def series_sharing_runs(history: History, job_id: str) -> list[str]:
    """The approved series that this job begins, belongs to or leads to."""
    job = _job_of(history.jobs[job_id])

    def shares_runs(first: Job | None) -> bool:
        if job is None or first is None:
            return False
        return first.to_json() == job.to_json() or is_later_run(job, first) or is_later_run(first, job)

    return [each for each in history.series if each == job_id or shares_runs(_job_of(history.jobs[each]))]


def earlier_run(history: History, job: Job) -> JobHistory | None:
    """The latest job offered here of which this one is a later run."""
    return next((each for each in reversed(history.jobs.values()) if _follows(job, each)), None)


def _follows(job: Job, earlier: JobHistory) -> bool:
    if job.recur is None or earlier.terms.name != job.name:
        return False
    return (first := _job_of(earlier)) is not None and is_later_run(job, first)


def _job_of(known: JobHistory) -> Job | None:
    """None if its task has since been uninstalled, or no longer reads it."""
    try:
        return Job.from_json(known.terms.job_json)
    except FedveilError:
        return None
