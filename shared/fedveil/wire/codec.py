"""Checked conversions between messages and the values that the rest of the code uses."""

import hashlib
import json
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedveil.identity.roster import Roster
from fedveil.models.file import Estimate, Released
from fedveil.plugin.estimate import FIGURE_NAME, MAX_FIGURES
from fedveil.secagg.participants import Participants, ProtocolError
from fedveil.wire import PROTOCOL_VERSION, site_pb2


@dataclass(frozen=True)
class GlobalModel:
    weights: NDArray[np.float32]
    summary: NDArray[np.float64]


def encode_model(model: GlobalModel) -> site_pb2.Model:
    return site_pb2.Model(weights=model.weights.astype("<f4", copy=False).tobytes(), summary=model.summary.tolist())


def decode_model(message: site_pb2.Model, weights: int, summary_size: int) -> GlobalModel:
    if len(message.weights) != 4 * weights or len(message.summary) != summary_size:
        raise ProtocolError("the model's size is not the job's")
    model = GlobalModel(np.frombuffer(message.weights, "<f4"), np.array(message.summary))
    if not (np.isfinite(model.weights).all() and np.isfinite(model.summary).all()):
        raise ProtocolError("the model is not finite")
    return model


def decode_released(message: site_pb2.Finish) -> Released:
    if len(message.released) > MAX_FIGURES or not all(map(FIGURE_NAME.fullmatch, message.released)):
        raise ProtocolError("the evaluation has too many figures, or one with a strange name")
    figures = {name: (each.value, each.low, each.high) for name, each in sorted(message.released.items())}
    if not np.isfinite(list(figures.values())).all():
        raise ProtocolError("the evaluation is not finite")
    return {name: Estimate(*figure) for name, figure in figures.items()}


def decode_participants(message: site_pb2.Open, job_json: str, roster: Roster, vector_length: int) -> Participants:
    """Both sides derive the sum's context themselves, from all that the secure sum is about."""
    names = list(message.participants)
    if names != sorted(set(names)) or not set(names) <= roster.sites.keys():
        raise ProtocolError("the participants are not a sorted list of different sites from the roster")
    facts = [
        PROTOCOL_VERSION,
        *(message.job_id, message.purpose, message.round, message.attempt, names, message.threshold),
        *(hashlib.sha256(part).hexdigest() for part in (job_json.encode(), message.roster, message.model.weights)),
        list(message.model.summary),
    ]
    context = hashlib.sha256(json.dumps(facts).encode()).digest()
    early = early_context(message.job_id, job_json, message.attempt) if message.adverts else None
    return Participants(context, tuple(roster.sites[name] for name in names), message.threshold, vector_length, early)


def early_context(job_id: str, job_json: str, attempt: int) -> bytes:
    """What is known of a sum while the one before it is still open."""
    return hashlib.sha256(json.dumps([PROTOCOL_VERSION, job_id, job_json, attempt]).encode()).digest()
