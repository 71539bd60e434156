"""Metrics from the sum of the hospitals' noised counts. An interval covers the noise and the choice of patients."""

import numpy as np
from scipy.special import expit, logit

from fedveil.models.file import Estimate
from fedveil.plugin.task import Vector
from fedveil_tasks.nephropathy.evaluation import Counts
from fedveil_tasks.nephropathy.reading.charts import Mask, Numbers
from fedveil_tasks.nephropathy.sensitivity import BINS
from fedveil_tasks.nephropathy.spec import GROUPS, RISK_EDGES, NephropathySpec

INTERCEPT, SLOPE, EVENT_RATIO = "calibration_intercept", "calibration_slope", "observed_over_expected"
BIN_ENDS = np.array([0, *RISK_EDGES, 1])
BIN_MIDDLES = (BIN_ENDS[:-1] + BIN_ENDS[1:]) / 2
# A figure for a group or for one bin of risk is given only if its interval is narrower than this.
WIDEST = 0.4

_DRAWS = 4000
_MOST_UNDEFINED = 0.025
_WIDEST_CALIBRATION = 2.0
_RATIO_RANGE = (0.01, 100.0)
_NEWTON_STEPS = 25


def observed_in(bin_number: int) -> str:
    return f"observed_at_{round(100 * BIN_ENDS[bin_number])}_to_{round(100 * BIN_ENDS[bin_number + 1])}"


def estimate(spec: NephropathySpec, total: Vector, sigma: float) -> dict[str, Estimate]:
    """`sigma` is the noise on each entry of the sum."""
    counts, noise = Counts.of(spec, total), Counts.of(spec, np.full(len(total), sigma))
    random = np.random.default_rng(0)
    found: dict[str, Estimate] = {}

    def redrawn(values: Numbers, spread: Numbers, variance: Numbers) -> Numbers:
        """The values, and then draws of what they might have been."""
        shifts = random.normal(size=(_DRAWS, *values.shape)) * np.sqrt(spread**2 + variance.clip(0))
        return np.concatenate([values[None], values + shifts])

    with np.errstate(all="ignore"):
        if spec.detects:
            everyone, *groups = redrawn(counts.detection, noise.detection, counts.detection).swapaxes(0, 1)
            found |= _intervals(_discrimination(everyone, spec.threshold))
            found |= _calibration(everyone, float(noise.detection[0, 0, 0]))
            for name, own in zip(GROUPS, groups, strict=True):
                metrics = {f"{metric}_{name}": each for metric, each in _discrimination(own, spec.threshold).items()}
                found |= _intervals(metrics, widest=WIDEST)
        if spec.follows:
            course = redrawn(counts.progression, noise.progression, counts.progression)
            events = course[:, 1].sum(1)
            expected = events - redrawn(counts.surprise, noise.surprise, events[:1])[:, 0]
            found |= _intervals({"c_index": _concordance(course)})
            found |= _intervals({EVENT_RATIO: _ratio(events, expected)}, _RATIO_RANGE, _WIDEST_CALIBRATION)
    return found


def _discrimination(counts: Numbers, threshold: float) -> dict[str, Numbers]:
    well, ill, first_called = counts[:, 0], counts[:, 1], RISK_EDGES.index(threshold) + 1
    found, cleared = ill[:, first_called:].sum(1), well[:, :first_called].sum(1)
    return {
        "auc": _concordance(counts),
        "accuracy": _ratio(found + cleared, counts.sum((1, 2))),
        "sensitivity": _ratio(found, ill.sum(1)),
        "specificity": _ratio(cleared, well.sum(1)),
    }


def _concordance(counts: Numbers) -> Numbers:
    """How often one of the second kind lies in a higher bin than one of the first. A tie counts half.

    Counts below zero stay as they are. To clip them would pull every result towards chance.
    """
    first, second = counts[:, 0], counts[:, 1]
    return _ratio(_ratio((second * (first.cumsum(1) - first / 2)).sum(1), first.sum(1)), second.sum(1))


def _calibration(counts: Numbers, sigma: float) -> dict[str, Estimate]:
    patients, ill = counts.sum(1), counts[:, 1]
    # A bin that may well be empty would add only noise.
    is_filled: Mask = patients[0] > max(3 * sigma, 0)
    rates = {observed_in(each): _ratio(ill[:, each], patients[:, each]) for each in range(BINS) if is_filled[each]}
    found = _intervals(rates, widest=WIDEST)
    # The outer bins reach to infinite logits, so their middles stand for nothing.
    is_filled[[0, -1]] = False
    if is_filled.sum() > 1:
        line = _fit_line(logit(BIN_MIDDLES[is_filled]), patients[:, is_filled], ill[:, is_filled])
        both = _intervals({INTERCEPT: line[:, 0], SLOPE: line[:, 1]}, (-10, 10), _WIDEST_CALIBRATION)
        found |= both if len(both) == 2 else {}
    return found


def _fit_line(logits: Numbers, patients: Numbers, ill: Numbers) -> Numbers:
    """For each draw, the logistic regression of the label on the model's logit: its intercept and its slope."""
    design, line = np.column_stack([np.ones(len(logits)), logits]), np.tile([0.0, 1.0], (len(patients), 1))
    for _ in range(_NEWTON_STEPS):
        chances = expit(line @ design.T)
        curvature = (patients.clip(0) * chances * (1 - chances))[:, None] * design.T @ design
        gradient = (ill - patients * chances) @ design
        # The ridge keeps a draw with no patients from being singular.
        line += np.linalg.solve(curvature + 1e-6 * np.eye(2), gradient[..., None])[..., 0].clip(-0.5, 0.5)
    return line


def _ratio(part: Numbers, whole: Numbers) -> Numbers:
    return np.where(whole > 0, part / whole, np.nan)


def _intervals(
    metrics: dict[str, Numbers], limits: tuple[float, float] = (0, 1), widest: float = np.inf
) -> dict[str, Estimate]:
    found = {}
    for name, draws in metrics.items():
        if np.isfinite(draws[0]):
            values = draws.clip(*limits)
            is_vague = np.isnan(values).mean() > _MOST_UNDEFINED
            low, high = limits if is_vague else np.nanquantile(values, [0.025, 0.975])
            if high - low < widest:
                found[name] = Estimate(float(values[0]), float(min(low, values[0])), float(max(high, values[0])))
    return found
