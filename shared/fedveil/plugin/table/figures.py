"""Turns a table task's report into figures with intervals."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from fedveil.errors import FedveilError
from fedveil.plugin.estimate import MAX_FIGURES, Estimate
from fedveil.plugin.table.contract import TableContract
from fedveil.plugin.table.sums import WHOLE, Sum, sums_in
from fedveil.privacy.bounds import Vector

_DRAWS = 1_000
_TAIL = 0.025


def named_sums(task: TableContract, numbers: Vector, *, has_scores: bool) -> dict[str, Sum]:
    """`numbers` holds the queries' sums and then the scores'."""
    return dict(sums_in(numbers, {**task.queries(), **(task.all_scores() if has_scores else {})}))  # type: ignore[arg-type]


def flattened(report: Mapping[str, Any]) -> dict[str, float]:
    """One number under each name. The entries of an array are numbered from 0."""
    figures = {}
    for title, value in report.items():
        name, values = re.sub(r"[^a-z0-9]+", "_", str(title).lower()).strip("_")[:58], np.asarray(value, np.float64)
        if not name:
            raise ValueError(f"the name {title!r} has no letter from a to z, and no digit")
        for number, each in enumerate(values.ravel().tolist()):
            figures[f"{name}_{number}" if values.ndim else name] = each
    if len(figures) > MAX_FIGURES:
        raise ValueError(f"it has more than the limit of {MAX_FIGURES:,} figures")
    return figures


def check_report(task: TableContract, *, has_scores: bool) -> None:
    """Raises FedveilError if the task's report fails on invented sums, so that no budget is spent to find that out."""
    summands = [*task.queries().values(), *(task.all_scores().values() if has_scores else ())]
    invented = np.concatenate([[*range(1, each.size + 1), 100 * each.size] for each in summands] or [[]]) * WHOLE
    try:
        with np.errstate(all="ignore"):
            flattened(task.report(named_sums(task, invented, has_scores=has_scores)))
    except Exception as error:
        sums = "with" if has_scores else "without"
        raise FedveilError(
            f"The task {task.kind} is faulty: `report` raises {error!r} on invented sums, {sums} the scores."
        ) from error


def figures_from(task: TableContract, sums: Mapping[str, Sum]) -> dict[str, float]:
    """The finite figures of the task's report. If that raises they are the means, so that no release is wasted."""
    with np.errstate(all="ignore"):
        figures = flattened(TableContract.report(task, sums))
        with suppress(Exception):
            figures = flattened(task.report(sums))
    return {name: value for name, value in figures.items() if math.isfinite(value)}


def estimates_from(task: TableContract, noised: Vector, sigmas: Vector, *, has_scores: bool) -> dict[str, Estimate]:
    """Each interval comes from drawing the noise again, so it covers the noise and not the sampling of units.

    A figure is withheld if noise alone often leaves it undefined, as when a count could well be zero.
    """
    figures = figures_from(task, named_sums(task, noised, has_scores=has_scores))
    generator, draws = np.random.default_rng(0), np.empty((_DRAWS, len(figures)))
    for row in draws:
        drawn = figures_from(task, named_sums(task, generator.normal(noised, sigmas), has_scores=has_scores))
        row[:] = [drawn.get(name, np.nan) for name in figures]
    return {
        name: Estimate(value, min(low, value), max(high, value))
        for (name, value), column in zip(figures.items(), draws.T, strict=True)
        if np.isnan(column).mean() <= _TAIL
        for low, high in [np.nanquantile(column, [_TAIL, 1 - _TAIL]).tolist()]
    }
