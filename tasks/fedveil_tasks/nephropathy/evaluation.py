"""The charged evaluation: what a hospital counts. `estimates` makes metrics of the noised sum."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedveil.plugin.task import Vector
from fedveil_tasks.nephropathy.examples import GROUPS
from fedveil_tasks.nephropathy.model import by_year, losses, risks
from fedveil_tasks.nephropathy.reading.charts import Integers, Numbers
from fedveil_tasks.nephropathy.spec import GROUP_WEIGHT, MAX_CHECK_LOSS, RISK_EDGES, UNITS, NephropathySpec

BINS = len(RISK_EDGES) + 1
_DETECTION_SHAPE = (1 + len(GROUPS), 2, BINS)
_MAX_SURPRISE = 2.0


@dataclass(frozen=True)
class Counts:
    """In patients. The vector's parts, any of which may be empty."""

    detection: Numbers
    """For everyone and then for each group: by label and by bin of risk."""
    progression: Numbers
    """By bin of the whole period's risk: the share of that period at risk, and then the events."""
    surprise: Numbers
    """One sum: the events, less those that the model expected."""

    @staticmethod
    def weights(spec: NephropathySpec) -> "Counts":
        """What one patient counts as, in each entry."""
        by_group = np.array([1, *(GROUP_WEIGHT for _ in GROUPS)])[:, None, None] * np.ones(_DETECTION_SHAPE)
        return Counts(
            UNITS * by_group[: len(by_group) * spec.detects],
            np.full((2 * spec.follows, BINS), float(UNITS)),
            np.full(int(spec.follows), UNITS / _MAX_SURPRISE),
        )

    @staticmethod
    def of(spec: NephropathySpec, vector: Vector) -> "Counts":
        weights = Counts.weights(spec)
        ends = np.cumsum([weights.detection.size, weights.progression.size])
        detection, progression, surprise = np.split(vector / weights.flat(), ends)
        return Counts(detection.reshape(-1, 2, BINS), progression.reshape(-1, BINS), surprise)

    def flat(self) -> Vector:
        return np.concatenate([self.detection.ravel(), self.progression.ravel(), self.surprise])


def count_scores(spec: NephropathySpec, outputs: Tensor, labels: Tensor, shares: Numbers) -> Vector:
    """Of one visit for each patient. `labels` are the outcomes and then the groups. A blank slot's share is zero."""
    chances, nothing = risks(outputs), np.zeros(0)
    detection = progression = surprise = nothing
    if spec.detects:
        label = labels[:, 0].numpy()
        members = [np.ones(len(label), bool), *(labels[:, -len(GROUPS) :].numpy() == 1).T]
        bins = _bins(chances[:, 0])
        detection = np.array([[_sums(bins, shares * (own & (label == y))) for y in (0, 1)] for own in members])
    if spec.follows:
        came, at_risk = (each.double().numpy() for each in by_year(labels, spec.years))
        bins = _bins(chances[:, -1])
        progression = np.array([_sums(bins, shares * at_risk.mean(1)), _sums(bins, shares * came.sum(1))])
        unexpected = (came - at_risk * outputs[:, 1:].sigmoid().numpy()).sum(1)
        surprise = np.array([shares @ unexpected.clip(-_MAX_SURPRISE, _MAX_SURPRISE)])
    return Counts(detection, progression, surprise).flat() * Counts.weights(spec).flat()


def check_loss(outputs: Tensor, labels: Tensor, shares: Numbers) -> Vector:
    each = losses(outputs, labels.double()).numpy().clip(0, MAX_CHECK_LOSS)
    scaled: Vector = np.array([shares @ each, shares.sum()]) * (UNITS / MAX_CHECK_LOSS)
    return scaled


def _bins(chances: Numbers) -> Integers:
    return np.searchsorted(RISK_EDGES, chances, side="right")


def _sums(bins: Integers, weights: Numbers) -> Numbers:
    return np.bincount(bins, weights, minlength=BINS).astype(float)
