"""Membership inference: was this patient in the training data?

The attacker holds the model and the records of twice as many patients as it was trained on. It trains models of
its own on random halves of them, and asks whether the real model's confidence about a patient looks more like
that of the models which saw the patient, or of those which did not.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import auc, roc_curve
from torch import Tensor, nn

from fedveil.privacy.accounting import TrainingRound
from fedveil.privacy.dpsgd.table import Table
from fedveil.privacy.plan import Schedule
from fedveil.privacy.randomness import Randomness
from fedveil_cli.audit import target

_MEMBERS = 500
_MEASUREMENTS = 5
_CODES = 3000
_CODES_PER_PATIENT = 6
_HIDDEN = 8
_SHADOW_PAIRS = 6
_SCHEDULE = Schedule(max_rounds=5, steps_per_round=30, sample_rate=0.2, clip=1)
_LEARNING_RATE = 0.01
FALSE_POSITIVES = 0.01


@dataclass(frozen=True)
class Inference:
    auc: float
    true_positives_at_1_percent: float
    model_accuracy: float
    """On patients that it did not train on. A model that learnt nothing would pass for free."""
    false_positive_rates: list[float]
    true_positive_rates: list[float]


def infer_membership(seed: int, randomness: Randomness) -> dict[str, Inference]:
    """Both attacks are on the same generated patients."""
    plans = {"unprotected": target.unprotected(_SCHEDULE), "protected": target.protected(_SCHEDULE)}
    return {name: _attack(plan, seed, randomness) for name, plan in plans.items()}


def _attack(plan: TrainingRound, seed: int, randomness: Randomness) -> Inference:
    generator = torch.Generator().manual_seed(seed)
    features, labels = _generate_patients(2 * _MEMBERS, generator)

    def draw_half() -> NDArray[np.bool_]:
        return (torch.randperm(2 * _MEMBERS, generator=generator) < _MEMBERS).numpy()

    def confidence_after_training_on(members: NDArray[np.bool_]) -> NDArray[np.float32]:
        model = target.network((_MEASUREMENTS + _CODES, _HIDDEN, 2), seed)
        rows = torch.from_numpy(members)
        table = Table(features[rows], labels[rows], _MEMBERS)
        target.train(model, table, plan, _SCHEDULE.max_rounds, _LEARNING_RATE, randomness)
        return _confidence(model, features, labels)

    is_member = draw_half()
    confidence = confidence_after_training_on(is_member)
    if_in, if_out = np.zeros((2, 2 * _MEMBERS))
    for _ in range(_SHADOW_PAIRS):
        half = draw_half()
        first, second = confidence_after_training_on(half), confidence_after_training_on(~half)
        if_in += np.where(half, first, second) / _SHADOW_PAIRS
        if_out += np.where(half, second, first) / _SHADOW_PAIRS
    # The log likelihood ratio of two normal distributions of one width.
    evidence = (confidence - if_out) ** 2 - (confidence - if_in) ** 2

    false_positives, true_positives, _ = roc_curve(is_member, evidence, drop_intermediate=False)
    return Inference(
        auc=float(auc(false_positives, true_positives)),
        true_positives_at_1_percent=float(true_positives[false_positives <= FALSE_POSITIVES].max()),
        model_accuracy=float((confidence[~is_member] > 0).mean()),
        false_positive_rates=false_positives.tolist(),
        true_positive_rates=true_positives.tolist(),
    )


def _generate_patients(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A few measurements set the risk. Rare diagnosis codes mean nothing, and are what a model can memorise."""
    measurements = torch.randn(count, _MEASUREMENTS, generator=generator)
    codes = torch.zeros(count, _CODES)
    codes.scatter_(1, torch.randint(_CODES, (count, _CODES_PER_PATIENT), generator=generator), 1)
    return torch.hstack([measurements, codes]), torch.bernoulli(
        measurements.sum(1).sigmoid(), generator=generator
    ).long()


@torch.no_grad()
def _confidence(model: nn.Module, features: Tensor, labels: Tensor) -> NDArray[np.float32]:
    """The log odds of the true label."""
    outputs = model(features)
    odds: Tensor = (outputs[:, 1] - outputs[:, 0]) * (2 * labels - 1)
    return odds.numpy()
