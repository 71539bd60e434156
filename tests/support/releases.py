"""What a site computes on its held-out units, before the noise."""

import torch

from fedveil.privacy.dpsgd.batches import Batches, outputs_for_all
from fedveil.privacy.dpsgd.clipping import Clipper
from fedveil.privacy.randomness import Randomness

CPU = torch.device("cpu")


def exact_scores(task, records, plan, statistics, model, summary):
    return task.scores(*_outputs(task, records.table("evaluation", plan, statistics, CPU), model), summary)


def exact_validation(task, records, plan, statistics, model):
    return task.validation_loss(*_outputs(task, records.table("validation", plan, statistics, CPU), model))


def _outputs(task, table, model):
    return outputs_for_all(model, Batches(table, 1, Clipper(model, task.loss)), Randomness.insecure_from_seed(0))
