"""The tanh network, its loss, and forecasts from it."""

import numpy as np
import torch
from torch import Tensor, nn

from fedveil.learning.networks import tanh_network
from fedveil.plugin.task import Vector
from fedveil_tasks.taxi.features import Rows, feature_count
from fedveil_tasks.taxi.grid import Integers
from fedveil_tasks.taxi.spec import LEVELS, TaxiSpec

ROWS_AT_ONCE = 65_536
_LEAST_PROBABILITY = 1e-15


def build_network(spec: TaxiSpec) -> nn.Sequential:
    network = tanh_network((feature_count(spec), *spec.hidden, len(LEVELS)))
    if spec.inputs == "demand":
        # It corrects the profile, so it starts by changing little.
        for parameter in network[-1].parameters():
            parameter.data *= 0.1
    return network


def labels_of(rows: Rows, levels: Integers) -> Tensor:
    """The level, and beside it the first guess, which the loss needs and the network does not."""
    return torch.from_numpy(np.column_stack([levels.astype(np.float32), rows.first_guess]))


def losses(outputs: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(outputs + labels[:, 1:], labels[:, 0].long(), reduction="none")


@torch.no_grad()
def predict(model: nn.Module, rows: Rows) -> Vector:
    device = next(model.parameters()).device
    outputs = torch.cat([model(part.to(device)).cpu() for part in torch.from_numpy(rows.features).split(ROWS_AT_ONCE)])
    return probabilities_of(outputs, torch.from_numpy(rows.first_guess)).numpy()


def probabilities_of(outputs: Tensor, first_guess: Tensor) -> Tensor:
    """Each row's level probabilities. They are finite and above zero, even where the outputs overflow."""
    return (outputs.nan_to_num().double() + first_guess).softmax(1).clamp(min=_LEAST_PROBABILITY)
