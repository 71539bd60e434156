"""The charged evaluation: what a site counts, and what the server makes of the noised sum."""

import numpy as np
import torch
from torch import Tensor

from fedveil.models.file import Estimate
from fedveil.plugin.task import Vector
from fedveil_tasks.taxi.levels import bounded_prior
from fedveil_tasks.taxi.sensitivity import CHECK_WEIGHT
from fedveil_tasks.taxi.spec import LEVELS

# For each level its hits, then for each its misses, then the count of correct rows and the summed loss.
SCORES_SIZE = 2 * len(LEVELS) + 2
MAX_ROW_LOSS = 10.0
_INTERVAL_DRAWS = 20_000


def scores_of(probabilities: Tensor, levels: Tensor, prior: Vector) -> Tensor:
    """What each row adds to the evaluation. `levels` is a column."""
    missed = (probabilities / torch.from_numpy(bounded_prior(prior))).argmax(1, keepdim=True) != levels
    outcome = levels + len(LEVELS) * missed == torch.arange(2 * len(LEVELS))
    correct = probabilities.argmax(1, keepdim=True) == levels
    return torch.cat([outcome, correct, _losses(probabilities, levels) / MAX_ROW_LOSS], 1)


def check_loss(probabilities: Tensor, levels: Tensor) -> Tensor:
    """Each row's loss and weight."""
    losses = _losses(probabilities, levels)
    return torch.cat([losses, torch.ones_like(losses)], 1) * CHECK_WEIGHT


def _losses(probabilities: Tensor, levels: Tensor) -> Tensor:
    return -probabilities.gather(1, levels).log()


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
