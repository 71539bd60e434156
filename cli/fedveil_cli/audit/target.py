"""What the attacks aim at: the daemon's own training code, under the claim that they put to the test."""

import torch
from torch import Tensor, nn

from fedveil.learning.local import LocalTrainer
from fedveil.learning.networks import tanh_network
from fedveil.learning.weights import Weights, get_weights, set_weights
from fedveil.privacy.accounting import TrainingRound
from fedveil.privacy.dpsgd.table import Table
from fedveil.privacy.plan import Schedule, least_noise
from fedveil.privacy.randomness import Randomness

EPSILON = 3.0
DELTA = 1e-6
# The chance that one test accuses an honest trainer is at most this.
SIGNIFICANCE = 0.05
_NO_CLIP = 1e12


def protected(schedule: Schedule, rows_changed: int | None = None) -> TrainingRound:
    """Training alone takes the whole of epsilon here. In a job it gets less, and so more noise."""
    return least_noise(schedule, rows_changed, EPSILON, DELTA)


def unprotected(schedule: Schedule) -> TrainingRound:
    return TrainingRound(schedule.steps_per_round, schedule.sample_rate, _NO_CLIP, 0, None)


def losses(outputs: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(outputs, labels, reduction="none")


def network(widths: tuple[int, ...], seed: int) -> nn.Sequential:
    torch.manual_seed(seed)
    return tanh_network(widths)


def train(
    model: nn.Sequential, table: Table, plan: TrainingRound, rounds: int, learning_rate: float, randomness: Randomness
) -> Weights:
    """A federation of one site, whose updates no mask hides. Returns how far the weights moved."""
    start = weights = get_weights(model)
    trainer = LocalTrainer(model, losses, table, plan, learning_rate, randomness)
    for _ in range(rounds):
        weights = weights + trainer.update(weights)
    set_weights(model, weights)
    return weights - start
