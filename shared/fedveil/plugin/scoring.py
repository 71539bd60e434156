"""Sums a task's scores over held-out examples. The task sees one example at a time, and the core clips each."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from fedveil.plugin.task import Scorer
from fedveil.privacy.bounds import Bound, Vector
from fedveil.privacy.dpsgd.arithmetic import private_arithmetic
from fedveil.privacy.sensitivity import Statistic

_NUMBERS_AT_ONCE = 2**19


@torch.no_grad()
def sum_of_scores(
    statistic: Statistic, scorer: Scorer, outputs: Tensor, labels: Tensor, is_filled: Tensor, *, is_vectorised: bool
) -> Vector:
    """The statistic's exact value. A slot that is not filled adds nothing, and takes as much work as any other."""
    bound = statistic.bound
    assert isinstance(bound, Bound)
    total, step = np.zeros(bound.size), max(_NUMBERS_AT_ONCE // bound.size, 1)
    score_all = _all_at_once if is_vectorised else score_each
    with private_arithmetic():
        for *examples, counts in zip(outputs.split(step), labels.split(step), is_filled.split(step), strict=True):
            total += (
                bound.clip(score_all(scorer, examples[0], examples[1], bound.size)) * counts.numpy()[:, None]
            ).sum(0)
    return total


def score_each(scorer: Scorer, outputs: Tensor, labels: Tensor, size: int) -> Vector:
    """Each example's scores, unclipped. They are NaN where the scorer raises or gives another number of values."""
    rows = np.full((len(outputs), size), np.nan)
    for row, output, label in zip(rows, outputs, labels, strict=True):
        with suppress(Exception):
            row[:] = scorer(output[None].clone(), label[None].clone()).reshape(size).numpy()
    return rows


def _all_at_once(scorer: Scorer, outputs: Tensor, labels: Tensor, size: int) -> Vector:
    try:
        return torch.vmap(lambda output, label: scorer(output[None], label[None]).reshape(size))(
            outputs, labels
        ).numpy()
    except Exception:
        return score_each(scorer, outputs, labels, size)
