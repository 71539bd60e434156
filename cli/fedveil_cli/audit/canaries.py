"""A lower bound on epsilon from one run (Steinke, Nasr and Jagielski 2023).

Each canary is a unit that a coin puts in or leaves out, built so that its gradient is as easy to see as can be.
If an attacker guesses more coins than (epsilon, delta) allows, the claim is false.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

from fedveil.privacy.accounting import TrainingRound
from fedveil.privacy.dpsgd.table import Table
from fedveil.privacy.plan import Schedule
from fedveil.privacy.randomness import Randomness
from fedveil_cli.audit import target

ROWS_CHANGED = {"patient": None, "trip": 4}
"""A patient is one row, present or not. A trip with three lags changes four rows of a fixed table."""

_CANARIES = 2000
_SCHEDULE = Schedule(max_rounds=3, steps_per_round=30, sample_rate=0.25, clip=1)
# Far past the clip, so that a trainer which fails to clip gives the canary away.
_LOUDNESS = 1000.0
# So small that the model stays undecided, and each canary's gradient stays the same throughout.
_LEARNING_RATE = 1e-7
# The attacker guesses only where it is surest. These are fixed beforehand, and each takes a part of the significance.
_GUESSES = (100, 400, 1000, 2000)


@dataclass(frozen=True)
class Bound:
    epsilon: float
    canaries: int
    guesses: int
    correct: int


def audit_unit(unit: str, seed: int, randomness: Randomness) -> dict[str, Bound]:
    rows_changed = ROWS_CHANGED[unit]
    plans = {"unprotected": target.unprotected(_SCHEDULE), "protected": target.protected(_SCHEDULE, rows_changed)}
    present = np.random.default_rng(seed).random(_CANARIES) < 0.5
    table = _table(present, rows_changed)
    return {name: best_bound(_scores(table, plan, randomness), present) for name, plan in plans.items()}


def best_bound(scores: NDArray[np.floating], present: NDArray[np.bool_]) -> Bound:
    """Guesses that the highest scores are present, and the lowest absent."""
    ranked = present[np.argsort(scores, kind="stable")]
    bounds = []
    for guesses in _GUESSES:
        correct = int((~ranked[: guesses // 2]).sum() + ranked[-guesses // 2 :].sum())
        epsilon = lower_bound(len(present), guesses, correct, target.DELTA, target.SIGNIFICANCE / len(_GUESSES))
        bounds.append(Bound(epsilon, len(present), guesses, correct))
    return max(bounds, key=lambda bound: bound.epsilon)


def lower_bound(canaries: int, guesses: int, correct: int, delta: float, significance: float) -> float:
    """The largest epsilon under which so many correct guesses have less than this chance."""

    def excess_chance(epsilon: float) -> float:
        # At best each guess is right as often as randomised response allows. Delta can lift some near misses.
        accuracy = expit(epsilon)
        as_many = binom.sf(correct - 1, guesses, accuracy)
        shortfalls = np.arange(1, correct + 1)
        near_misses = binom.sf(correct - 1 - shortfalls, guesses, accuracy) - as_many
        return float(as_many + 2 * canaries * delta * (near_misses / shortfalls).max(initial=0) - significance)

    return 0.0 if excess_chance(0) >= 0 else float(brentq(excess_chance, 0, 50))


def _table(present: NDArray[np.bool_], rows_changed: int | None) -> Table:
    """Each canary has a feature to itself, and so its own direction of the gradient."""
    features, coins = _LOUDNESS * torch.eye(_CANARIES), torch.from_numpy(present)
    if rows_changed is None:
        return Table(features[coins], torch.ones(int(coins.sum()), dtype=torch.long), _CANARIES // 2)
    # The rows are always there. The trip turns their labels, and so swings each gradient to its opposite.
    return Table(features.repeat(rows_changed, 1), coins.long().repeat(rows_changed), _CANARIES * rows_changed)


def _scores(table: Table, plan: TrainingRound, randomness: Randomness) -> NDArray[np.float32]:
    model = target.network((_CANARIES, 2), seed=0)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    moved = target.train(model, table, plan, _SCHEDULE.max_rounds, _LEARNING_RATE, randomness)
    against, towards = moved[: 2 * _CANARIES].reshape(2, _CANARIES)
    scores: NDArray[np.float32] = towards - against
    return scores
