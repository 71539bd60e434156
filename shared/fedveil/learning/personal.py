"""The proximal fine-tune of Fed-DN. It adds no noise, so its result must never leave the site or feed a round."""

import torch
from torch import Tensor, nn

from fedveil.learning.weights import count_weights, get_weights, set_weights, trainable
from fedveil.privacy.dpsgd.batches import FETCHED_AT_ONCE
from fedveil.privacy.dpsgd.per_example import Loss
from fedveil.privacy.dpsgd.table import Rows

_BATCH = 1024
_LEARNING_RATE = 0.004
# Steps times parameters. The job comes from the server, which must not be able to keep a site busy for hours.
MAX_WORK = 200_000_000


def fine_tune(
    model: nn.Module,
    losses: Loss,
    rows: tuple[Tensor | Rows, Tensor, Tensor],
    proximity: float,
    steps: int,
    only: nn.Module | None = None,
) -> None:
    """Minimises the summed loss plus proximity * ||weights - first weights||^2, in place.

    `rows` are features, labels, and how many examples each row stands for. Against a sum and not a mean, the same
    proximity holds a small site close and lets a large one go its own way. With `only`, the rest of the model
    stays as it is.
    """
    features, labels, stands_for = rows
    if not len(labels):
        return
    steps, tuned = min(steps, MAX_WORK // count_weights(model)), model if only is None else only
    weights = set_weights(tuned, get_weights(tuned))
    size = _BATCH if isinstance(features, Tensor) else FETCHED_AT_ONCE
    anchor, optimiser = weights.clone(), torch.optim.Adam([weights], _LEARNING_RATE, fused=True)
    pull, shares = 2 * proximity / float(stands_for.sum()), stands_for / stands_for.mean()
    batches = torch.Generator().manual_seed(0)
    for step in range(steps):
        batch = torch.randint(len(labels), (size,), generator=batches)
        loss = (losses(model(features[batch]), labels[batch]) * shares[batch]).mean()
        gradient = nn.utils.parameters_to_vector(torch.autograd.grad(loss, trainable(tuned)))
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
        weights.grad = gradient.add_(weights - anchor, alpha=pull)
        optimiser.step()
