"""The arguments that `simulate` and `connect` share."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from fedveil.commands.output import printable, tell
from fedveil.errors import FedveilError
from fedveil.job import Job
from fedveil.models.folder import start_from
from fedveil.models.predictor import PathLike, path_of

JobLike = PathLike | Mapping[str, object]
"""The path of a job's file, or the same tables as a mapping."""

ShowProgress = bool | Callable[[str], object]
"""Whether to print progress to stderr, or a function that takes each line of it."""


def job_of(given: JobLike, from_model: PathLike | None) -> tuple[Job, bytes]:
    """The job, and the file of the model that it starts from, if any. A mapping's paths start in the current folder."""
    if isinstance(given, Mapping):
        job = Job.from_table(_table_of(given), "The job", Path())
    elif isinstance(given, str | os.PathLike):
        job = Job.from_file(path_of(given, "job"))
    else:
        raise FedveilError("job: give the path of a job's file, or its tables as a dict.")
    return (job, b"") if from_model is None else start_from(job, path_of(from_model, "from_model"))


def reporter_of(progress: ShowProgress) -> Callable[[str], object]:
    if callable(progress):
        return progress
    return (lambda line: tell(printable(line))) if progress else (lambda _: None)


def _table_of(given: Mapping[str, object]) -> dict[str, object]:
    return {str(key): _value_of(value) for key, value in given.items()}


def _value_of(value: object) -> object:
    """The value as TOML would give it. A sweep's settings are often NumPy's numbers, and a path is text."""
    if isinstance(value, Mapping):
        return _table_of(value)
    if isinstance(value, list | tuple):
        return list(map(_value_of, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
