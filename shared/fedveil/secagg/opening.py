"""What both sides derive from the message that opens a secure sum."""

import hashlib
import json

from fedveil.identity.roster import Roster
from fedveil.secagg.participants import Participants
from fedveil.wire import PROTOCOL_VERSION, ProtocolError, site_pb2


def decode_participants(message: site_pb2.Open, job_json: str, roster: Roster, vector_length: int) -> Participants:
    """Both sides derive the sum's context themselves, from all that the secure sum is about."""
    names = list(message.participants)
    if names != sorted(set(names)) or not set(names) <= roster.sites.keys():
        raise ProtocolError("the participants are not a sorted list of different sites from the roster")
    tensors = message.model.weights + message.model.frozen
    facts = [
        PROTOCOL_VERSION,
        *(message.job_id, message.purpose, message.round, message.attempt, names, message.threshold),
        *(hashlib.sha256(part).hexdigest() for part in (job_json.encode(), message.roster, tensors)),
        list(message.model.summary),
    ]
    context = hashlib.sha256(json.dumps(facts).encode()).digest()
    early = early_context(message.job_id, job_json, message.attempt) if message.adverts else None
    return Participants(context, tuple(roster.sites[name] for name in names), message.threshold, vector_length, early)


def early_context(job_id: str, job_json: str, attempt: int) -> bytes:
    """What is known of a sum while the one before it is still open."""
    return hashlib.sha256(json.dumps([PROTOCOL_VERSION, job_id, job_json, attempt]).encode()).digest()
