"""What a site computes on its held-out units, before the noise."""

import torch

from fedveil.privacy.batches import Batches, outputs_for_all
from fedveil.privacy.clipping import Clipper
from fedveil.privacy.randomness import Randomness

CPU = torch.device("cpu")


def exact_scores(task, records, plan, survey, model, summary):
    return task.scores(*_outputs(task, records.table("evaluation", plan, survey, CPU), model), summary)


def exact_validation(task, records, plan, survey, model):
    return task.validation_loss(*_outputs(task, records.table("validation", plan, survey, CPU), model))


def _outputs(task, table, model):
    return outputs_for_all(model, Batches(table, 1, Clipper(model, task.losses)), Randomness.insecure_from_seed(0))
