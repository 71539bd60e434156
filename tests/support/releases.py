"""What a site computes, before the noise."""

import torch

from fedveil.plugin.scoring import sum_of_scores
from fedveil.privacy.bounds import clipped_sum
from fedveil.privacy.dpsgd.batches import outputs_for_all
from fedveil.privacy.randomness import Randomness

CPU = torch.device("cpu")


def releasing(task, change=lambda name, exact: exact):
    """A Release that gives each clipped sum to `change`, in place of the noise."""
    return lambda name, rows: change(name, clipped_sum(task.sensitivities.by_name[name].bound, rows))


def exact_scores(task, records, plan, statistics, model, summary):
    table = records.table("evaluation", plan, statistics, CPU)
    return _sum(task, task.sensitivities.evaluation, task.scorer(summary), table, model)


def exact_validation(task, records, plan, statistics, model):
    table = records.table("validation", plan, statistics, CPU)
    return _sum(task, task.sensitivities.validation, task.validation_loss, table, model)


def _sum(task, statistic, scorer, table, model):
    outputs = outputs_for_all(model, table, Randomness.insecure_from_seed(0))
    return sum_of_scores(statistic, scorer, *outputs)
