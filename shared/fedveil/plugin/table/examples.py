"""Runs a table task's functions on each unit by itself. Whatever one of them does, it costs only that unit."""

import logging
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedveil.errors import FedveilError
from fedveil.plugin.table.contract import TableContract
from fedveil.plugin.table.sums import WHOLE, Query
from fedveil.plugin.units import Mask
from fedveil.privacy.bounds import Vector
from fedveil.tables.units import Units

log = logging.getLogger(__name__)

Arrays = list[NDArray[Any]]
_SECONDS_BETWEEN_LINES = 10


class _Unusable(Exception):
    """Its message completes "The function ...", and quotes nothing of a record."""


@dataclass(frozen=True)
class Examples:
    """One example for each unit. That of a unit which is not usable is zeros."""

    features: tuple[Tensor, ...]
    labels: Tensor
    is_usable: Mask


class Troubles:
    """Counts the units that a function could not use, by cause."""

    def __init__(self, *, quotes_errors: bool) -> None:
        """An exception's message can quote a record, so a site's log gets only its type."""
        self._quotes_errors = quotes_errors
        self._counts: Counter[str] = Counter()
        self._quotes: dict[str, str] = {}

    @contextmanager
    def excusing(self, function: str) -> Iterator[None]:
        try:
            yield
        except _Unusable as error:
            self.count(f"are left out because {function} {error}")
        except (Exception, SystemExit) as error:
            self.count(cause := f"are left out because {function} raises {type(error).__name__}")
            if self._quotes_errors:
                self._quotes.setdefault(cause, f" The first says: {str(error)[:200]!r}")

    def count(self, cause: str, units: int = 1) -> None:
        self._counts[cause] += units

    @property
    def notes(self) -> list[str]:
        counted = [(cause, count) for cause, count in self._counts.most_common() if count]
        return [f"{count:,} unit(s) {cause}.{self._quotes.get(cause, '')}" for cause, count in counted[:20]]


def blank_example(task: TableContract) -> tuple[tuple[Tensor, ...], Tensor]:
    """A batch of one, of zeros, with the shapes and types that the task gives its invented unit."""
    blanks = []
    for name, function in (("features", task.features), ("label", task.label)):
        try:
            with _quietly():
                arrays = _as_arrays(function(task.example_rows()))
        except Exception as error:
            problem = str(error) if isinstance(error, _Unusable) else f"raises {error!r}"
            raise FedveilError(
                f"The task {task.kind} is faulty: `{name}` {problem} for the invented unit of `example_rows`. "
                "Mend it, or override `example_rows` to return a unit that it can use."
            ) from error
        blanks.append(tuple(torch.from_numpy(np.zeros((1, *each.shape), each.dtype)) for each in arrays))
    features, (labels, *others) = blanks
    if others:
        raise FedveilError(f"The task {task.kind} is faulty: `label` must return one number or array, and no tuple.")
    return features, labels


def examples_of(task: TableContract, units: Units, troubles: Troubles, *, with_labels: bool = True) -> Examples:
    features, labels = blank_example(task)
    tables = [np.zeros((len(units), *each.shape[1:]), each.numpy().dtype) for each in (*features, labels)]
    is_usable = np.zeros(len(units), bool)
    with _quietly():
        for number, rows in _with_progress(units):
            arrays = None
            with troubles.excusing("`features`"):
                arrays = _fitted(task.features(rows.copy()), tables[:-1])
            if arrays is not None:
                with troubles.excusing("`label`"):
                    arrays += _fitted(task.label(rows), tables[-1:]) if with_labels else []
                    for table, array in zip(tables, arrays, strict=False):
                        table[number] = array
                    is_usable[number] = True
    *inputs, outcomes = map(torch.from_numpy, tables)
    return Examples(tuple(inputs), outcomes, is_usable)


def contributions_of(task: TableContract, units: Units, troubles: Troubles) -> dict[str, Vector]:
    """What each unit adds to each query, laid out as `bound_of` says. The core has yet to clip it."""
    queries = task.queries()
    contributions = {name: np.zeros((len(units), query.size + 1)) for name, query in queries.items()}
    with _quietly():
        for number, rows in _with_progress(units) if queries else ():
            for name, query in queries.items():
                with troubles.excusing(f"the query {name}"):
                    contributions[name][number] = _contribution(query, rows.copy())
        for name, each in contributions.items():
            too_long = np.linalg.norm(each[:, :-1], axis=1) > WHOLE * (1 + 1e-9)
            troubles.count(f"exceed the bound of the query {name}, and are clipped to it", int(too_long.sum()))
    return contributions


def _contribution(query: Query, rows: pd.DataFrame) -> Vector:
    # That is how a query asks about some of the units, so it is no trouble.
    if (result := query.function(rows)) is None:
        return np.zeros(query.size + 1)
    values = np.asarray(result, np.float64).ravel() * (WHOLE / query.bound)
    if len(values) != query.size:
        raise _Unusable(f"returns another number of values than its size, {query.size}")
    if not np.isfinite(np.linalg.norm(values)):
        raise _Unusable("returns NaN or infinity")
    return np.append(values, WHOLE)


def _as_arrays(result: Any) -> Arrays:
    if result is None:
        raise _Unusable("returns None")
    arrays = [np.asarray(each) for each in (result if isinstance(result, tuple) else [result])]
    # pandas gives objects for columns of mixed types, and a true or false is a target for a loss that wants floats.
    return [each.astype(np.int64 if each.dtype.kind in "iu" else np.float32) for each in arrays]


def _fitted(result: Any, tables: Sequence[NDArray[Any]]) -> Arrays:
    """The function's result, once it is known to fit the rows of these tables."""
    arrays, shapes = _as_arrays(result), [table.shape[1:] for table in tables]
    if [each.shape for each in arrays] != shapes:
        expected = ", ".join(map(str, shapes))
        raise _Unusable(f"returns another shape than {expected}, that of the invented unit (see `padded`)")
    if not all(np.isfinite(each).all() for each in arrays):
        raise _Unusable("returns NaN or infinity")
    if any((each.astype(table.dtype) != each).any() for each, table in zip(arrays, tables, strict=True)):
        raise _Unusable("returns fractions, where it returns whole numbers for the invented unit")
    return arrays


@contextmanager
def _quietly() -> Iterator[None]:
    """A warning about one record would be printed thousands of times, and could quote it."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def _with_progress(units: Units, clock: Callable[[], float] = time.monotonic) -> Iterator[tuple[int, pd.DataFrame]]:
    shown = clock()
    for number, rows in enumerate(units):
        if clock() - shown > _SECONDS_BETWEEN_LINES:
            shown = clock()
            log.info("Read %s of %s units", f"{number:,}", f"{len(units):,}")
        yield number, rows
