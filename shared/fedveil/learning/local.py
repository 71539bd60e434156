"""One site's work in one round: steps of DP-SGD."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from fedveil.learning.weights import Weights, bind_weights, get_weights, set_weights
from fedveil.privacy.accounting import TrainingRound
from fedveil.privacy.dpsgd.clipping import Clipper
from fedveil.privacy.dpsgd.cuda_graph import recorder_for
from fedveil.privacy.dpsgd.graphed_step import GraphedStep
from fedveil.privacy.dpsgd.per_example import Loss
from fedveil.privacy.dpsgd.step import private_gradients
from fedveil.privacy.dpsgd.table import Table
from fedveil.privacy.randomness import Randomness


class Adam:
    """torch.optim.Adam's defaults on one flat tensor. Using torch's class costs each site 2.5 s of imports."""

    def __init__(self, weights: Tensor, learning_rate: float) -> None:
        self._weights = weights
        self.learning_rate = learning_rate
        self._mean = torch.zeros_like(weights)
        self._square = torch.zeros_like(weights)
        # On the device, since a count in Python would stand still in a recorded step.
        self._steps = weights.new_zeros((), dtype=torch.float32)

    def reset(self) -> None:
        for state in (self._mean, self._square, self._steps):
            state.zero_()

    def step(self, gradient: Tensor) -> None:
        adam(
            params=[self._weights],
            # The fused kernel reads memory in order, whatever the strides.
            grads=[gradient.contiguous()],
            exp_avgs=[self._mean],
            exp_avg_sqs=[self._square],
            max_exp_avg_sqs=[],
            state_steps=[self._steps],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.learning_rate,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )


class Descent:
    """Plain SGD. Where noise outweighs most gradients, Adam would give the noise as long a step as the signal."""

    def __init__(self, weights: Tensor, learning_rate: float) -> None:
        self._weights = weights
        self._learning_rate = learning_rate

    def reset(self) -> None:
        pass

    def step(self, gradient: Tensor) -> None:
        self._weights.add_(gradient, alpha=-self._learning_rate)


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
        self._optimiser = descent = (Adam if optimiser == "adam" else Descent)(weights, learning_rate)

        # Not a method: in a cycle of references, a CUDA graph could be freed while another is being recorded.
        def descend(gradient: Tensor) -> None:
            descent.step(gradient.add_(weights - start, alpha=fedprox) if fedprox else gradient)

        self._descend = descend
        self._recorded = None
        is_fixed = self._clipper.can_be_recorded(*table.no_rows()) and table.is_held
        if is_fixed and (recorder := recorder_for(weights.device)):
            self._recorded = GraphedStep(self._clipper, table, plan, descend, recorder)
            self._restart()

    def update(self, start: Weights) -> Weights:
        """How the weights move. The optimiser sees only noised gradients, so that is private without any mask."""
        self._start.copy_(torch.tensor(start))
        self._restart()
        if self._recorded:
            for _ in range(self._plan.steps):
                self._recorded.take(self._randomness)
        else:
            for gradient in private_gradients(self._clipper, self._table, self._plan, self._randomness):
                self._descend(gradient)
        return (self._weights - self._start).cpu().numpy()

    def _restart(self) -> None:
        # In place, since a recorded step knows its tensors by their addresses.
        bind_weights(self._model, self._weights.copy_(self._start))
        self._optimiser.reset()
