"""Each row's gradient in one layer, from that layer's inputs and the gradients of its outputs.

Where it is cheaper, a row's gradient is never formed, and its norm comes from the two factors (a ghost norm).
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from fedveil.privacy.dpsgd.arithmetic import squared_norms, sum_of_outer_products, sum_of_rows

# About how many multiplications take as long as it does to write a number of a row's gradient and read it again.
_COST_OF_FORMING = 16
# Convolutions in groups are slow with fewer channels in each.
_CHANNELS_WORTH_A_GROUP = 8
# Added to a ghost norm's square, times what that would be if no place's term cancelled another's. Without it, huge
# terms that cancel would pass unclipped, and leave their rounding errors in the sum.
_CANCELLATION_MARGIN = 2.0**-20
# A square that underflows to zero would hide a huge number that it is multiplied with.
_LEAST_SQUARE = 2.0**-100


class Call(NamedTuple):
    """One use of a layer. A layer that sees each of a row's images has several."""

    inputs: Tensor
    gradients: Tensor
    """Of the loss, by the outputs. A matrix is overwritten, so it shares its memory with nothing."""


class RowGradients(Protocol):
    def squared_norms(self) -> Tensor:
        """One for each row. It is not finite if that row's gradient is not."""

    def weighted_sums(self, weights: Tensor) -> list[Tensor]:
        """Flat and in float64, by the layer's parameters. A row of weight zero adds nothing, whatever it holds.

        This comes last and once, since it overwrites what the norms are taken from.
        """


def is_supported(layer: nn.Module) -> bool:
    """A subclass is not, since it may compute anything."""
    if type(layer) is nn.Conv2d:
        is_padded_with_zeros = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        return is_padded_with_zeros and layer.groups == 1 and layer.dilation == (1, 1)
    if type(layer) is nn.GroupNorm or type(layer) is nn.LayerNorm:
        return layer.weight is not None and layer.bias is not None and layer.weight.dim() == 1
    return type(layer) is nn.Linear


def row_gradients(layer: nn.Module, calls: Sequence[Call]) -> RowGradients:
    """A row's gradient is summed over the calls, and over the places in each, before its norm is taken."""
    if _sees_one_vector(layer, calls):
        return _OuterProducts(layer, calls[0])
    if isinstance(layer, nn.GroupNorm | nn.LayerNorm):
        return _Formed([_summed([_of_normalisation(layer, call) for call in calls])])
    assert isinstance(layer, nn.Linear | nn.Conv2d)
    if _takes_ghost_norm(layer, _places(layer, calls)):
        return _SumsOfOuterProducts(layer, calls)
    parts = [_summed([_of_weights(layer, call) for call in calls])]
    if layer.bias is not None:
        parts.append(_summed([_by_place(layer, call.gradients).sum(2) for call in calls]))
    return _Formed(parts)


def numbers_held(layer: nn.Module, calls: Sequence[Call]) -> int:
    """Roughly, for one row, from the forward pass until the sum."""
    # An output, its activation, and its gradient.
    passes = sum(call.inputs[0].numel() + 3 * call.gradients[0].numel() for call in calls)
    if not isinstance(layer, nn.Linear | nn.Conv2d) or _sees_one_vector(layer, calls):
        return passes
    places = _places(layer, calls)
    patches = places * layer.weight[0].numel()
    if _takes_ghost_norm(layer, places):
        # The patches again in float64, and two matrices of products.
        return passes + 3 * patches + 4 * places**2
    has_patches = layer.weight.shape[1] < _CHANNELS_WORTH_A_GROUP
    return passes + has_patches * patches + len(calls) * layer.weight.numel()


class _OuterProducts:
    """A linear layer that sees a row as one vector. The norm of an outer product is the product of the norms."""

    def __init__(self, layer: nn.Module, call: Call) -> None:
        self._inputs, self._gradients = call
        self._has_bias = layer.bias is not None

    def squared_norms(self) -> Tensor:
        of_inputs, of_gradients = squared_norms(self._inputs), squared_norms(self._gradients).clamp_min_(_LEAST_SQUARE)
        if self._has_bias:
            return torch.addcmul(of_gradients, of_gradients, of_inputs)
        return of_gradients.mul_(of_inputs.clamp_min_(_LEAST_SQUARE))

    def weighted_sums(self, weights: Tensor) -> list[Tensor]:
        # Zero times infinity is NaN, so a weight of zero is not enough to remove a bad row.
        weighted = self._gradients.mul_(weights.unsqueeze(1)).nan_to_num_(0, 0, 0)
        product = sum_of_outer_products(weighted, self._inputs.nan_to_num_(0, 0, 0))
        return [product, sum_of_rows(weighted)] if self._has_bias else [product]


class _SumsOfOuterProducts:
    """A wide layer that sees a row at few places. The norm follows from the products of each two places."""

    def __init__(self, layer: nn.Linear | nn.Conv2d, calls: Sequence[Call]) -> None:
        # In float32 the terms could underflow, or cancel to less than the true norm and leave large errors in the sum.
        self._inputs = torch.cat([_patches(layer, call.inputs) for call in calls], 2).double()
        self._gradients = torch.cat([_by_place(layer, call.gradients) for call in calls], 2).double()
        self._has_bias = layer.bias is not None

    def squared_norms(self) -> Tensor:
        terms = (self._inputs.mT @ self._inputs).add_(int(self._has_bias)).mul_(self._gradients.mT @ self._gradients)
        uncancelled = terms.diagonal(dim1=1, dim2=2).sqrt().sum(1).square_()
        return terms.sum((1, 2)).add_(uncancelled, alpha=_CANCELLATION_MARGIN).float()

    def weighted_sums(self, weights: Tensor) -> list[Tensor]:
        weighted = self._gradients.mul_(weights[:, None, None]).nan_to_num_(0, 0, 0)
        product = torch.einsum("rop,rip->oi", weighted, self._inputs.nan_to_num_(0, 0, 0)).flatten()
        return [product, weighted.sum((0, 2))] if self._has_bias else [product]


class _Formed:
    """The gradients themselves."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self._parts = [part.flatten(1) for part in parts]

    def squared_norms(self) -> Tensor:
        return _summed([squared_norms(part) for part in self._parts])

    def weighted_sums(self, weights: Tensor) -> list[Tensor]:
        return [sum_of_outer_products(weights[:, None], part.nan_to_num_(0, 0, 0)) for part in self._parts]


def _sees_one_vector(layer: nn.Module, calls: Sequence[Call]) -> bool:
    return isinstance(layer, nn.Linear) and len(calls) == 1 and calls[0].inputs.dim() == 2


def _places(layer: nn.Linear | nn.Conv2d, calls: Sequence[Call]) -> int:
    """How often the weights are applied to one row: once for each pixel of the output, or each step of a series."""
    return sum(math.prod(call.gradients.shape[1:]) for call in calls) // layer.weight.shape[0]


def _takes_ghost_norm(layer: nn.Linear | nn.Conv2d, places: int) -> bool:
    weights, outputs = layer.weight.numel(), len(layer.weight)
    return places**2 * (weights // outputs + outputs) < _COST_OF_FORMING * weights


def _by_place(layer: nn.Module, values: Tensor) -> Tensor:
    """By row, channel and place."""
    if isinstance(layer, nn.Conv2d | nn.GroupNorm):
        return values.reshape(len(values), values.shape[1], -1)
    return values.reshape(len(values), -1, values.shape[-1]).mT


def _patches(layer: nn.Linear | nn.Conv2d, inputs: Tensor) -> Tensor:
    """What the weights of one output are multiplied with: by row, weight and place."""
    if isinstance(layer, nn.Linear):
        return _by_place(layer, inputs)
    (height, width), (down, across), (top, left) = layer.kernel_size, layer.stride, map(int, layer.padding)
    # functional.unfold would do the same, one row at a time.
    windows = functional.pad(inputs, (left, left, top, top)).unfold(2, height, down).unfold(3, width, across)
    return windows.permute(0, 1, 4, 5, 2, 3).reshape(len(inputs), layer.in_channels * height * width, -1)


def _of_weights(layer: nn.Linear | nn.Conv2d, call: Call) -> Tensor:
    """Each row's gradient."""
    if isinstance(layer, nn.Linear) or layer.in_channels < _CHANNELS_WORTH_A_GROUP:
        return _by_place(layer, call.gradients) @ _patches(layer, call.inputs).mT
    # As one image, in which each row is a group of channels with weights of its own.
    rows, (inputs, gradients) = len(call.inputs), (each.flatten(0, 1)[None].contiguous() for each in call)
    shape = (rows * layer.out_channels, *layer.weight.shape[1:])
    formed: Tensor = conv2d_weight(inputs, shape, gradients, layer.stride, layer.padding, groups=rows)
    return formed.reshape(rows, -1)


def _of_normalisation(layer: nn.GroupNorm | nn.LayerNorm, call: Call) -> Tensor:
    """Each row's gradient of the scales, and then of the shifts."""
    if isinstance(layer, nn.GroupNorm):
        normalised = functional.group_norm(call.inputs, layer.num_groups, eps=layer.eps)
    else:
        normalised = functional.layer_norm(call.inputs, layer.normalized_shape, eps=layer.eps)
    return torch.cat([_by_place(layer, each).sum(2) for each in (normalised.mul_(call.gradients), call.gradients)], 1)


def _summed(terms: Sequence[Tensor]) -> Tensor:
    """It overwrites the first."""
    return reduce(Tensor.add_, terms)
