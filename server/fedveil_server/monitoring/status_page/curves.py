"""A job's figures by round, as SVG coordinates. A curve has a bounded number of points, however long the job."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedveil.wire.control_pb2 import JobStatus

MAX_POINTS = 160


@dataclass(frozen=True)
class Curve:
    """Coordinates are in a box of 1000 by 1000."""

    title: str
    line: str
    band: str
    """Where a point stands for several rounds, their extremes, so that one bad round still shows."""
    latest: float
    bottom: float
    top: float
    first_round: int
    last_round: int


def curves_of(job: JobStatus) -> list[Curve]:
    seconds, sites = job.seconds_per_round, job.sites_per_round
    checked = sorted(job.validation_losses)
    losses = [job.validation_losses[number] for number in checked]
    noised = "" if math.isinf(job.epsilon) else ", noised"
    curves = (
        _curve("Seconds per round", range(1, len(seconds) + 1), seconds, from_zero=True),
        _curve("Sites per round", range(1, len(sites) + 1), sites, from_zero=True),
        _curve(f"Validation loss{noised}", checked, losses, from_zero=False),
    )
    return [curve for curve in curves if curve]


def _curve(title: str, rounds: Sequence[int], values: Sequence[float], *, from_zero: bool) -> Curve | None:
    x, y = np.fromiter(rounds, float), np.fromiter(values, float)
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    if not len(y):
        return None
    bottom, top = _axis(0.0 if from_zero else y.min(), y.max())
    starts = np.linspace(0, len(y), min(len(y), MAX_POINTS), endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(y))
    across = (np.add.reduceat(x, starts) / sizes - x[0]) / max(x[-1] - x[0], 1) * 1000

    def points(heights: np.ndarray) -> list[str]:
        return [f"{a:.0f},{b:.0f}" for a, b in zip(across, (top - heights) / (top - bottom) * 1000, strict=True)]

    line = points(np.add.reduceat(y, starts) / sizes)
    band = points(np.maximum.reduceat(y, starts)) + points(np.minimum.reduceat(y, starts))[::-1]
    # The first point comes twice, so that a single round is drawn as a dot.
    return Curve(title, " ".join(line[:1] + line), " ".join(band), y[-1], bottom, top, int(x[0]), int(x[-1]))


def _axis(low: float, high: float) -> tuple[float, float]:
    """Round numbers that enclose both."""
    step = 10.0 ** math.floor(math.log10(max(high - low, abs(high) / 100) or 1))
    bottom = math.floor(low / step) * step
    return bottom, max(math.ceil(high / step) * step, bottom + step)
