"""What a site computes, before the noise."""

from functools import lru_cache

import numpy as np
import torch

from fedveil.plugin.scoring import ScoreSum
from fedveil.privacy.bounds import clipped_sum
from fedveil.privacy.dpsgd.batches import outputs_for_all
from fedveil.privacy.dpsgd.per_example import output_program
from fedveil.privacy.randomness import Randomness

CPU = torch.device("cpu")


def releasing(task, change=lambda name, exact: exact):
    """A Release that gives each clipped sum to `change`, in place of the noise."""
    return lambda name, rows: change(name, clipped_sum(task.sensitivities.by_name[name].bound, rows))


def exact_scores(task, records, plan, statistics, model, summary):
    table = records.table("evaluation", plan, statistics, CPU)
    return _sum(task, tuple(summary), table, model)


def exact_validation(task, records, plan, statistics, model):
    table = records.table("validation", plan, statistics, CPU)
    return _sum(task, None, table, model)


def _sum(task, summary, table, model):
    score_sum, programs = _traces(task, summary, model)
    programs[:] = programs or [output_program(model, *table.no_rows())]
    return score_sum(*outputs_for_all(model, table, Randomness.insecure_from_seed(0), *programs))


@lru_cache(maxsize=4)
def _traces(task, summary, model):
    """Kept from one neighbour to the next, as a site keeps them for a job."""
    if summary is None:
        return ScoreSum(task.sensitivities.validation, task.validation_loss), []
    return ScoreSum(task.sensitivities.evaluation, task.scorer(np.array(summary))), []
