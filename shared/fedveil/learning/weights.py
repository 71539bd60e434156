"""A model as it travels. Its trainable parameters are one flat vector, and the rest of its state is frozen bytes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Weights = NDArray[np.float32]
"""The trainable parameters. They are all that a site updates, and all that is summed."""


class ModelSize(NamedTuple):
    weights: int
    frozen_bytes: int

    @property
    def parameters(self) -> int:
        """What the limits on a model count: each weight, and each four frozen bytes."""
        return self.weights + math.ceil(self.frozen_bytes / 4)


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def get_weights(model: nn.Module) -> Weights:
    # The empty part is for a task without a model.
    return torch.cat([torch.zeros(0), *(each.detach().flatten().cpu() for each in trainable(model))]).numpy()


def set_weights(model: nn.Module, weights: Weights) -> Tensor:
    """Returns a flat tensor of which the model's trainable parameters are views: changing it changes the model."""
    flat = torch.tensor(weights, device=next(model.parameters(), torch.zeros(0)).device)
    bind_weights(model, flat)
    return flat


def bind_weights(model: nn.Module, flat: Tensor) -> None:
    """Makes the model's trainable parameters views of this tensor."""
    nn.utils.vector_to_parameters(flat, trainable(model))


def get_frozen(model: nn.Module) -> bytes:
    """The frozen parameters and the buffers, each in its own type."""
    return b"".join(
        each.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data for each in _frozen(model)
    )


@torch.no_grad()
def set_frozen(model: nn.Module, frozen: bytes) -> None:
    """Writes what `get_frozen` gave into the model's own tensors, which keep their addresses."""
    tensors, whole = _frozen(model), np.frombuffer(frozen, np.uint8)
    parts = np.split(whole, np.cumsum([each.nbytes for each in tensors], dtype=int))
    for tensor, part in zip(tensors, parts, strict=False):
        values = torch.from_numpy(part.copy())
        # A kernel may do anything with a truth value that is neither 0 nor 1.
        tensor.copy_((values.bool() if tensor.dtype == torch.bool else values.view(tensor.dtype)).view(tensor.shape))


def count_weights(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in trainable(model))


def size_of(model: nn.Module) -> ModelSize:
    return ModelSize(count_weights(model), sum(each.nbytes for each in _frozen(model)))


def size_unbuilt(build: Callable[[], nn.Module]) -> ModelSize:
    # On this device a model has shapes, and takes no memory.
    with torch.device("meta"):
        return size_of(build())


def _frozen(model: nn.Module) -> list[Tensor]:
    """What a model's file holds beside the weights. A tensor with two names comes once."""
    state = {id(each): each for each in model.state_dict(keep_vars=True).values() if isinstance(each, Tensor)}
    return [each for each in state.values() if each.numel() and not each.requires_grad]
