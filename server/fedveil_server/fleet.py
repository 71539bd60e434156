"""All that the round loop needs from the network."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from fedveil.wire.site_pb2 import Reply, Request

OFFLINE = "offline"
LATE = "late with its last answer"

Take = Callable[[str, Reply], Reply]
"""Sees each reply as it arrives, and returns what to keep of it."""


def keep_whole(site: str, reply: Reply) -> Reply:
    return reply


@dataclass(frozen=True)
class Quorum:
    """Ends an exchange before its deadline, so that a slow site does not hold up the others."""

    is_met: Callable[[Mapping[str, Reply]], bool]
    """Whether the replies so far are enough to go on with."""
    seconds: float
    """How much longer the other sites then have."""


class Fleet(Protocol):
    bytes_sent: int
    bytes_received: int

    def online(self) -> set[str]:
        """The sites that could answer now."""

    def absence(self, site: str) -> str:
        """Why a site is not among them."""

    def exchange(
        self,
        requests: Mapping[str, Request],
        seconds: float,
        abandon: threading.Event,
        take: Take = keep_whole,
        quorum: Quorum | None = None,
    ) -> dict[str, Reply]:
        """Sends each named site its request. A site that is offline, late or garbled has no reply."""
