"""One forward and one backward pass, which give what each layer saw and leave out the gradients of the weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedveil.privacy.dpsgd.layer_gradients import Call

_Losses = Callable[[Tensor, Tensor], Tensor]


def through_any_network(
    model: nn.Module, layers: Sequence[nn.Module], losses: _Losses, features: Tensor, labels: Tensor
) -> list[list[Call]]:
    """The calls of each layer."""
    seen: list[tuple[nn.Module, Tensor, Tensor]] = []

    def note(layer: nn.Module, given: tuple[Any, ...], output: Tensor) -> None:
        seen.append((layer, given[0].detach(), output))

    hooks = [layer.register_forward_hook(note) for layer in layers]
    try:
        result = model(features)
    finally:
        for hook in hooks:
            hook.remove()
    gradients = torch.autograd.grad(losses(result, labels).sum(), [output for _, _, output in seen])
    calls: dict[nn.Module, list[Call]] = {layer: [] for layer in layers}
    for (layer, inputs, _), gradient in zip(seen, gradients, strict=True):
        if inputs.dim() < 2 or inputs.shape[0] != features.shape[0]:
            raise ValueError("cannot clip a layer that does not see one row for each example")
        # Autograd gives one tensor to all the terms of a sum.
        calls[layer].append(Call(inputs, gradient.clone() if gradient.dim() == 2 else gradient))
    if not all(calls.values()):
        raise ValueError("cannot clip a layer that the network does not call")
    return list(calls.values())


def is_tanh_chain(model: nn.Module, layers: Sequence[nn.Module]) -> bool:
    """Whether it is these linear layers, each once, with a tanh between each two."""
    if type(model) is not nn.Sequential:
        return False
    return [type(each) for each in model] == [nn.Linear, nn.Tanh] * (len(layers) - 1) + [nn.Linear]


def through_tanh_chain(layers: Sequence[Any], losses: _Losses, features: Tensor, labels: Tensor) -> list[list[Call]]:
    """The same without hooks, and in place, so that half as many numbers pass through the cache."""
    with torch.no_grad():
        inputs = [features]
        for layer in layers[:-1]:
            inputs.append(_tanh_of(layer, inputs[-1]))
        outputs = nn.functional.linear(inputs[-1], layers[-1].weight, layers[-1].bias)
    gradients = [torch.autograd.grad(losses(outputs.requires_grad_(), labels).sum(), outputs)[0].clone()]
    with torch.no_grad():
        for layer, activations in zip(layers[:0:-1], inputs[:0:-1], strict=True):
            gradient = gradients[0] @ layer.weight
            gradients.insert(0, torch.ops.aten.tanh_backward.grad_input(gradient, activations, grad_input=gradient))
    return [[Call(*pair)] for pair in zip(inputs, gradients, strict=True)]


def _tanh_of(layer: Any, inputs: Tensor) -> Tensor:
    """As 2 * sigmoid(2x) - 1, which is within 2e-7. On AMD processors PyTorch's tanh takes five times as long."""
    bias = inputs.new_zeros(()) if layer.bias is None else layer.bias
    sigmoid = torch.addmm(bias, inputs, layer.weight.T, beta=2, alpha=2).sigmoid_()
    return torch.add(inputs.new_full((), -1), sigmoid, alpha=2, out=sigmoid)
