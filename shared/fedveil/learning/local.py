"""One site's work in one round: steps of DP-SGD."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from fedveil.learning.weights import Weights, bind_weights, get_weights, set_weights
from fedveil.privacy.accounting import TrainingRound
from fedveil.privacy.dpsgd.clipping import Clipper
from fedveil.privacy.dpsgd.cuda_graph import recorder_for
from fedveil.privacy.dpsgd.graphed_step import GraphedStep
from fedveil.privacy.dpsgd.per_example import Loss
from fedveil.privacy.dpsgd.step import private_gradients
from fedveil.privacy.dpsgd.table import Table
from fedveil.privacy.randomness import Randomness


class LocalTrainer:
    """Lasts for a job, so that a GPU records its step once. It takes over the model's weights.

    FedProx adds fedprox / 2 * ||weights - start||^2 to the loss. That reads no record, so it follows the noise.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        table: Table,
        plan: TrainingRound,
        learning_rate: float,
        randomness: Randomness,
        *,
        optimiser: Literal["adam", "sgd"] = "adam",
        fedprox: float = 0,
    ) -> None:
        self._model, self._table, self._plan, self._randomness = model, table, plan, randomness
        self._clipper = Clipper(model, loss)
        self._weights = weights = set_weights(model, get_weights(model))
        self._start = start = weights.clone()
        is_fixed = self._clipper.can_be_recorded(*table.no_rows()) and table.is_held
        recorder = recorder_for(weights.device) if is_fixed else None
        # The fused kernel keeps Adam's count of steps on the device. In Python it would stand still in a CUDA graph.
        self._optimiser = descent = (
            torch.optim.Adam([weights], learning_rate, fused=True, capturable=recorder is not None)
            if optimiser == "adam"
            else torch.optim.SGD([weights], learning_rate)
        )

        # Not a method: in a cycle of references, a CUDA graph could be freed while another is being recorded.
        def descend(gradient: Tensor) -> None:
            weights.grad = gradient.add_(weights - start, alpha=fedprox) if fedprox else gradient
            descent.step()

        self._descend = descend
        self._recorded = None
        if recorder:
            self._recorded = GraphedStep(self._clipper, table, plan, descend, recorder)
            self._restart()

    def update(self, start: Weights, after_step: Callable[[], None] = lambda: None) -> Weights:
        """How the weights move. The optimiser sees only noised gradients, so that is private without any mask."""
        self._start.copy_(torch.tensor(start))
        self._restart()
        if self._recorded:
            for _ in range(self._plan.steps):
                self._recorded.take(self._randomness)
                after_step()
        else:
            for gradient in private_gradients(self._clipper, self._table, self._plan, self._randomness):
                self._descend(gradient)
                after_step()
        return (self._weights - self._start).cpu().numpy()

    def _restart(self) -> None:
        # In place, since a recorded step knows its tensors by their addresses.
        bind_weights(self._model, self._weights.copy_(self._start))
        for state in self._optimiser.state[self._weights].values():
            state.zero_()
