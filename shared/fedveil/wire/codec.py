"""Checked conversions between messages and the values that the rest of the code uses."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedveil.learning.weights import ModelSize, get_frozen, get_weights
from fedveil.plugin.estimate import FIGURE_NAME, MAX_FIGURES, Estimate
from fedveil.wire import ProtocolError, site_pb2


@dataclass(frozen=True)
class GlobalModel:
    weights: NDArray[np.float32]
    summary: NDArray[np.float64]
    frozen: bytes = b""

    @staticmethod
    def of(network: nn.Module, summary: NDArray[np.float64]) -> "GlobalModel":
        return GlobalModel(get_weights(network), summary, get_frozen(network))


def encode_model(model: GlobalModel) -> site_pb2.Model:
    weights = model.weights.astype("<f4", copy=False).tobytes()
    return site_pb2.Model(weights=weights, summary=model.summary.tolist(), frozen=model.frozen)


def decode_model(message: site_pb2.Model, size: ModelSize, summary_size: int) -> GlobalModel:
    model_size = len(message.weights) / 4, len(frozen := message.frozen)
    if model_size != size or len(message.summary) != summary_size:
        raise ProtocolError("the model's size is not the job's")
    model = GlobalModel(np.frombuffer(message.weights, "<f4"), np.array(message.summary), frozen)
    if not (np.isfinite(model.weights).all() and np.isfinite(model.summary).all()):
        raise ProtocolError("the model is not finite")
    return model


def decode_released(message: site_pb2.Finish) -> dict[str, Estimate]:
    if len(message.released) > MAX_FIGURES or not all(map(FIGURE_NAME.fullmatch, message.released)):
        raise ProtocolError("the evaluation has too many figures, or one with a strange name")
    figures = {name: (each.value, each.low, each.high) for name, each in sorted(message.released.items())}
    if not np.isfinite(list(figures.values())).all():
        raise ProtocolError("the evaluation is not finite")
    return {name: Estimate(*figure) for name, figure in figures.items()}
