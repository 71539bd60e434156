"""A job that recurs. Each run is a job of its own, over a period that has moved on by one step."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from functools import partial

from fedveil import config
from fedveil.errors import FedveilError
from fedveil.job.definition import Job

_DAYS = {"day": 1, "week": 7}
_MEAN_MONTH_DAYS = 365.2425 / 12
# Every month has this day.
_LAST_COMMON_DAY = 28


def due_at(job: Job) -> datetime | None:
    if job.recur is None:
        return None
    return datetime.combine(job.task.partitions().end, time(), UTC) + timedelta(hours=job.recur.wait_hours)


def next_run(job: Job) -> Job | None:
    """Raises FedveilError if the moved period makes no valid job."""
    return _later_run(job, 1)


def is_later_run(job: Job, first: Job) -> bool:
    """Whether `job` is `first` with its period moved on by one or more steps, and with nothing else changed."""
    if first.recur is None:
        return False
    days = (job.task.partitions().end - first.task.partitions().end).days
    steps = round(days / _DAYS.get(first.recur.every, _MEAN_MONTH_DAYS))
    try:
        run = _later_run(first, steps) if steps > 0 else None
    except (FedveilError, OverflowError, ValueError):
        return False
    return run is not None and run.to_json() == job.to_json()


def _later_run(job: Job, steps: int) -> Job | None:
    if job.recur is None:
        return None
    table = job.model_dump(mode="json")
    table["task"] |= job.task.moved(partial(_moved_on, every=job.recur.every, steps=steps))
    following = config.check(Job, table, "The next run")
    return None if job.recur.until and following.task.partitions().end > job.recur.until else following


def runs_sharing_days(job: Job) -> Iterator[Job]:
    """The job, and the later runs that may read one of its days."""
    end = job.task.partitions().end
    run: Job | None = job
    while run is not None and run.task.partitions().first < end:
        yield run
        run = next_run(run)


def _moved_on(day: date, every: str, steps: int) -> date:
    if every in _DAYS:
        return day + timedelta(steps * _DAYS[every])
    if day.day > _LAST_COMMON_DAY:
        raise FedveilError(f"recur.every: not every month has a day {day.day}. Use dates up to the 28th.")
    years, month = divmod(day.month - 1 + steps, 12)
    return day.replace(year=day.year + years, month=month + 1)
