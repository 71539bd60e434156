"""Quicker ways to do the work of some kernels under `vmap`. Each saves time in benchmarks/dpsgd.py.

A rewrite computes on one example, as the kernel did, so a mistake in one could cost accuracy and never privacy.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedveil.privacy.dpsgd.arithmetic import takes_ghost_norm
from fedveil.privacy.dpsgd.kernels import Arguments, Kernel

_aten = torch.ops.aten
# `vmap` finds each example's gradient with a convolution in groups, which is slow with fewer channels in each.
_CHANNELS_WORTH_A_GROUP = 8
_MEAN = 1


def rewritten(kernel: Kernel, given: Arguments) -> Any:
    """The kernel's result, from other kernels. None if there is no quicker way."""
    return rule(given) if (rule := _RULES.get(kernel)) else None


def _addmm(given: Arguments) -> Tensor | None:
    """`vmap` would make two more copies of the product."""
    is_plain = given["alpha"] == given["beta"] == 1
    return torch.mm(given["mat1"], given["mat2"]).add_(given["self"]) if is_plain else None


def _ones_like(given: Arguments) -> Tensor | None:
    """The backward pass starts from these. Once they owe nothing to the loss, its value need not be computed."""
    return None if given["self"].dim() else torch.ones((), dtype=given["dtype"] or given["self"].dtype)


def _nll_loss_backward(given: Arguments) -> Tensor | None:
    """`vmap` would run this kernel and its forward one through TorchScript."""
    scores, target = given["self"], given["target"]
    if given["weight"] is not None or scores.dim() != 2 or 0 <= given["ignore_index"] < scores.shape[1]:
        return None
    slope: Tensor = -given["grad_output"].reshape(-1, 1)
    if given["reduction"] == _MEAN and len(scores) > 1:
        slope = slope / given["total_weight"]
    return torch.where(target[:, None] == torch.arange(scores.shape[1]), slope, 0)


def _convolution_backward(given: Arguments) -> tuple[Tensor | None, ...] | None:
    """The weights' gradient as a matrix product of the input's patches, from which a ghost norm can be taken."""
    inputs, weight, gradient = given["input"], given["weight"], given["grad_output"]
    of_inputs, of_weight, of_bias = given["output_mask"]
    is_plain = given["groups"] == 1 and not given["transposed"] and set(given["dilation"]) == {1}
    places = gradient.numel() // len(weight)
    is_quicker = weight.shape[1] < _CHANNELS_WORTH_A_GROUP or takes_ghost_norm(places, len(weight), weight[0].numel())
    if not (of_weight and is_plain and is_quicker):
        return None
    sides = range(weight.dim() - 2)
    strides, paddings = ([given[name][side % len(given[name])] for side in sides] for name in ("stride", "padding"))
    windows = torch.constant_pad_nd(inputs, [each for each in paddings[::-1] for _ in range(2)])
    for side in sides:
        windows = windows.unfold(2 + side, weight.shape[2 + side], strides[side])
    by_weight = [1, *(2 + len(sides) + side for side in sides), 0, *(2 + side for side in sides)]
    patches, by_output = windows.permute(by_weight).reshape(-1, places), gradient.transpose(0, 1).reshape(-1, places)
    others = given | {"output_mask": [True, False, False]}
    return (
        _aten.convolution_backward.default(**others)[0] if of_inputs else None,
        torch.mm(by_output, patches.t()).view(weight.shape),
        by_output.sum(1) if of_bias else None,
    )


_RULES: dict[Kernel, Callable[[Arguments], Any]] = {
    _aten.addmm.default: _addmm,
    _aten.ones_like.default: _ones_like,
    _aten.nll_loss_backward.default: _nll_loss_backward,
    _aten.convolution_backward.default: _convolution_backward,
}
