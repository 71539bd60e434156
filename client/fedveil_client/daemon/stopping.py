"""Stops a round that nobody wants any more: the server has withdrawn its request, or the operator has declined.

The server chooses the moment, so the answer must not show how far the work had come. The site therefore stays quiet
for a pause that outlasts a step, and then sends the same code whether or not the work was done.
"""

import math
import random
from collections.abc import Callable
from typing import Self

from fedveil.privacy import timing
from fedveil.privacy.timing import Schedule
from fedveil.wire import site_pb2
from fedveil_client.refusal import Refused

_LOOK_EVERY_SECONDS = 0.25
# Random, because a withdrawal is noted a little later while the work is still going on.
_PAUSE_SECONDS = (0.5, 1.5)


class Withdrawal:
    """Whether the server still waits for the answer to one request. Another thread notes it when it does not."""

    def __init__(self) -> None:
        self.noted_at: float | None = None

    def note(self) -> None:
        if self.noted_at is None:
            self.noted_at = timing.now()


class StoppableSchedule(Schedule):
    """The schedule of work that calls `check` after each of its steps, which all take the same time."""

    def __init__(self, seconds: float, steps: int, withdrawal: Withdrawal, check_open: Callable[[], None]) -> None:
        """`check_open` raises Refused once the operator has declined the job."""
        super().__init__(seconds)
        self._pause = seconds / steps + random.SystemRandom().uniform(*_PAUSE_SECONDS)
        self._withdrawal, self._check_open = withdrawal, check_open
        self._look_at = timing.now() + _LOOK_EVERY_SECONDS
        # Not the exception itself, whose traceback would keep the records past the time set aside for freeing them.
        self._stop: tuple[float, site_pb2.Refusal, str] | None = None

    def check(self) -> None:
        """Raises Refused if the work should stop."""
        now = timing.now()
        if self._stop is None and (noted_at := self._withdrawal.noted_at) is not None:
            self._stop = noted_at, site_pb2.REQUEST_WITHDRAWN, "the server no longer waits for this round"
        if self._stop is None and now >= self._look_at:
            self._look_at = now + _LOOK_EVERY_SECONDS
            try:
                self._check_open()
            except Refused as refusal:
                self._stop = now, refusal.code, str(refusal)
        if self._stop:
            raise Refused(*self._stop[1:])

    def __enter__(self) -> Self:
        # So that a request which was withdrawn during the reading costs no round.
        self.check()
        return super().__enter__()

    def _wait_until(self, end: float) -> None:
        try:
            self.check()
            for _ in range(math.ceil((end - timing.now()) / _LOOK_EVERY_SECONDS)):
                super()._wait_until(min(end, timing.now() + _LOOK_EVERY_SECONDS))
                self.check()
        except Refused:
            assert self._stop is not None
            since = self._stop[0]
            super()._wait_until(since + max(math.ceil((timing.now() - since) / self._pause), 1) * self._pause)
            raise
