"""The charged evaluation: what a site counts, and what the server makes of the noised sum."""

import numpy as np

from fedveil.models.file import Estimate
from fedveil.plugin.task import Vector
from fedveil_tasks.taxi.grid import Integers
from fedveil_tasks.taxi.levels import balanced_choice
from fedveil_tasks.taxi.sensitivity import CHECK_UNITS
from fedveil_tasks.taxi.spec import LEVELS
from fedveil_tasks.taxi.trips import Mask

# For each level its hits, then for each its misses, then the count of correct rows and the summed loss.
SCORES_SIZE = 2 * len(LEVELS) + 2
MAX_ROW_LOSS = 10.0
_MAX_CHECK_LOSS = 5.0
_INTERVAL_DRAWS = 20_000


def count_scores(probabilities: Vector, levels: Integers, is_filled: Mask, prior: Vector) -> Vector:
    missed = balanced_choice(probabilities, prior) != levels
    outcomes = np.bincount(levels + len(LEVELS) * missed, is_filled, minlength=2 * len(LEVELS))
    correct = np.count_nonzero(is_filled & (probabilities.argmax(1) == levels))
    return np.array([*outcomes, correct, _summed_loss(probabilities, levels, is_filled, MAX_ROW_LOSS) / MAX_ROW_LOSS])


def check_loss(probabilities: Vector, levels: Integers, is_filled: Mask) -> Vector:
    """The number of rows follows from the noised profile, so a trip moves the loss alone."""
    loss_and_rows = np.array([_summed_loss(probabilities, levels, is_filled, _MAX_CHECK_LOSS), is_filled.sum()])
    scaled: Vector = loss_and_rows * CHECK_UNITS / _MAX_CHECK_LOSS
    return scaled


def _summed_loss(probabilities: Vector, levels: Integers, is_filled: Mask, most: float) -> float:
    losses = -np.log(np.clip(probabilities[np.arange(len(levels)), levels], np.exp(-most), 1))
    return float((losses * is_filled).sum())


def estimate(total: Vector, sigma: float) -> dict[str, Estimate]:
    """`sigma` is the noise on each entry of the sum. Drawing that noise again gives the intervals."""
    redrawn = total + np.random.default_rng(0).normal(0, sigma, (_INTERVAL_DRAWS, SCORES_SIZE))
    estimates = {}
    for name, values in _metrics(np.vstack([total, redrawn])).items():
        low, high = np.quantile(values[1:], [0.025, 0.975])
        estimates[name] = Estimate(float(values[0]), float(min(low, values[0])), float(max(high, values[0])))
    return estimates


def _metrics(scores: Vector) -> dict[str, Vector]:
    hits, misses = np.split(scores[:, :-2], 2, axis=1)
    rows = np.maximum((hits + misses).sum(1), 1)
    recalls = np.clip(hits / np.maximum(hits + misses, 1), 0, 1)
    return {
        "accuracy": np.clip(scores[:, -2] / rows, 0, 1),
        "balanced_accuracy": recalls.mean(1),
        "log_loss": np.clip(scores[:, -1] / rows, 0, 1) * MAX_ROW_LOSS,
    }
