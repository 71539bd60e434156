"""A bounded queue for the routes whose answers take much time or memory."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from typing import TypeVar

from fastapi import HTTPException, Request

from fedveil.http_server import CALLER_LEFT

T = TypeVar("T")

AT_ONCE = 2
MOST_WAIT_SECONDS = 30
# The status that nginx logs for this. Nobody is there to receive it.
_CALLER_LEFT = 499


class WorkQueue:
    """A request takes a `place`, and within that a `turn`, in a FastAPI dependency that lasts until it is answered.

    Read a body between the two. A slow upload then holds up nobody, and few bodies are in memory at once.
    """

    def __init__(self, waiting: int) -> None:
        self._free_places, self._turns = AT_ONCE + waiting, asyncio.Semaphore(AT_ONCE)

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        """Answers 503 at once if the queue is full."""
        if not self._free_places:
            raise _busy()
        self._free_places -= 1
        try:
            yield
        finally:
            self._free_places += 1

    @asynccontextmanager
    async def turn(self, request: Request) -> AsyncIterator[None]:
        """Waits for the requests ahead, and answers 503 if they take too long."""
        try:
            async with asyncio.timeout(MOST_WAIT_SECONDS):
                await self._turns.acquire()
        except TimeoutError:
            raise _busy() from None
        try:
            check_caller(request)
            yield
        finally:
            self._turns.release()


def check_caller(request: Request) -> None:
    """Ends the request if its caller has left. Any thread may call it."""
    left: threading.Event = request.scope["state"][CALLER_LEFT]
    if left.is_set():
        raise HTTPException(_CALLER_LEFT, "The caller has left.")


def while_caller_waits(request: Request, items: Iterable[T]) -> Iterator[T]:
    """The items, of which no more are computed once the caller has left."""
    check_caller(request)
    for item in items:
        yield item
        check_caller(request)


def _busy() -> HTTPException:
    return HTTPException(503, "The service is busy with other requests. Try again shortly.", {"Retry-After": "5"})
