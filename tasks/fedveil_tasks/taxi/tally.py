"""Exact counts of how forecasts fared, which add up over sites and hours. They are outside epsilon."""

from dataclasses import dataclass, field

import numpy as np

from fedveil.plugin.task import Vector
from fedveil_tasks.taxi.grid import Integers
from fedveil_tasks.taxi.levels import balanced_choice
from fedveil_tasks.taxi.spec import LEVELS


@dataclass(frozen=True)
class Tally:
    sums: Vector = field(default_factory=lambda: np.zeros((len(LEVELS), 4)))
    """For each true level: its rows, those where it was likeliest, those where it was the balanced choice, the loss."""

    @staticmethod
    def of(levels: Integers, probabilities: Vector, prior: Vector) -> "Tally":
        levels, probabilities = levels.ravel(), probabilities.reshape(-1, len(LEVELS))
        parts = (
            None,
            probabilities.argmax(1) == levels,
            balanced_choice(probabilities, prior) == levels,
            -np.log(probabilities[np.arange(len(levels)), levels]),
        )
        return Tally(np.column_stack([np.bincount(levels, part, len(LEVELS)) for part in parts]).astype(float))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.sums + other.sums)

    def metrics(self) -> dict[str, float]:
        """As scikit-learn's: balanced accuracy is the mean recall of the levels that occurred."""
        rows, correct, balanced, loss = self.sums.T
        return {
            "accuracy": float(correct.sum() / rows.sum()),
            "balanced_accuracy": float((balanced[rows > 0] / rows[rows > 0]).mean()),
            "log_loss": float(loss.sum() / rows.sum()),
        }
