"""Opacus's per-example clipping, which ours must equal on every device."""

import copy

import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer

from fedveil.privacy.dpsgd.arithmetic import private_arithmetic
from fedveil.privacy.dpsgd.clipping import Clipper

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NO_GPU)]


def clipped_sum(model, losses, features, labels, clip):
    with private_arithmetic():
        return Clipper(model, losses).sum(features.clone(), labels, clip, features.new_ones(len(features))).float()


def opacus_clipped_sum(model, losses, features, labels, clip):
    wrapped = GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    optimiser = DPOptimizer(
        torch.optim.SGD(wrapped.parameters(), lr=0), noise_multiplier=0, max_grad_norm=clip, expected_batch_size=1
    )
    losses(wrapped(features), labels).sum().backward()
    optimiser.clip_and_accumulate()
    return torch.cat([parameter.summed_grad.flatten() for parameter in wrapped.parameters()])


def gradients_one_at_a_time(model, loss, features, labels):
    """By row, from plain autograd."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    totals = (loss(model(features[[row]]), labels[[row]]).sum() for row in range(len(labels)))
    gradients = (torch.autograd.grad(total, trained, materialize_grads=True) for total in totals)
    return torch.stack([torch.cat([part.flatten() for part in each]) for each in gradients])
