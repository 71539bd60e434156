"""The charged evaluation: what a hospital counts. `estimates` makes metrics of the noised sum."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from fedveil.plugin.task import Vector
from fedveil_tasks.nephropathy.model import bounded, by_year, losses
from fedveil_tasks.nephropathy.reading.charts import Numbers
from fedveil_tasks.nephropathy.sensitivity import BINS
from fedveil_tasks.nephropathy.spec import GROUP_WEIGHT, GROUPS, MAX_CHECK_LOSS, RISK_EDGES, UNITS, NephropathySpec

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


def scores_of(spec: NephropathySpec, outputs: Tensor, labels: Tensor) -> Tensor:
    """What each visit adds to the Counts. `labels` are the outcomes and then the groups."""
    outputs, labels, parts = bounded(outputs), labels.double(), []
    if spec.detects:
        groups = torch.cat([torch.ones_like(labels[:, :1]), labels[:, -len(GROUPS) :]], 1)
        is_label = labels[:, :1] == torch.arange(2)
        parts.append(
            groups[:, :, None, None] * is_label[:, None, :, None] * _in_bins(outputs[:, :1].sigmoid())[:, None, None]
        )
    if spec.follows:
        came, at_risk = by_year(labels, spec.years)
        in_bins = _in_bins(-torch.expm1(-softplus(outputs[:, 1:]).sum(1, keepdim=True)))
        unexpected = (came - at_risk * outputs[:, 1:].sigmoid()).sum(1, keepdim=True)
        parts += [in_bins * at_risk.mean(1, keepdim=True), in_bins * came.sum(1, keepdim=True)]
        parts.append(unexpected.clamp(-_MAX_SURPRISE, _MAX_SURPRISE))
    return torch.cat([part.flatten(1) for part in parts], 1) * torch.from_numpy(Counts.weights(spec).flat())


def check_loss(outputs: Tensor, labels: Tensor) -> Tensor:
    """Each visit's loss and weight."""
    each = losses(bounded(outputs), labels.double()).clamp(0, MAX_CHECK_LOSS)
    return torch.stack([each, torch.ones_like(each)], 1) * (UNITS / MAX_CHECK_LOSS)


def _in_bins(chances: Tensor) -> Tensor:
    """For a column of chances, whether each lies in each bin."""
    return (chances >= torch.tensor(RISK_EDGES, dtype=torch.float64)).sum(1, keepdim=True) == torch.arange(BINS)
