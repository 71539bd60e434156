"""The server behind every HTTP port. No caller can hold it up by connecting and then keeping it waiting."""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from fedveil.errors import FedveilError

CALLER_LEFT = "caller_left"
"""The key, in a request's state, of a `threading.Event` that is set once the connection has closed."""

# Together they stay well below the usual limit of 1,024 open files.
MAX_CONNECTIONS = 300
_BACKLOG = 256

PATIENCE_SECONDS = {"request": 10.0, "body": 60.0, "reading": 30.0}
"""How long a caller may take to send a request's head, to send its body, and to read any more of the answer."""
_CHECK_SECONDS = 1.0
_STOP_SECONDS = 2


@contextmanager
def serve_http(app: Callable[..., Any], address: str, setting: str) -> Iterator[threading.Thread]:
    """Answers with an ASGI app in a thread of its own, and yields that thread. `setting` gave the address."""
    host, _, port = address.rpartition(":")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), int(port)), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise FedveilError(f"{setting}: cannot listen on {address}: {error.strerror}.") from None
    config = uvicorn.Config(
        app,
        http=_Connection,
        loop="asyncio",
        ws="none",
        lifespan="off",
        backlog=_BACKLOG,
        log_config=None,
        # A caller must not be able to fill the log, and a request may hold a person's id or position.
        log_level="error",
        access_log=False,
    )
    server = uvicorn.Server(config)
    answering = threading.Thread(target=server.run, args=([listener],), daemon=True)
    answering.start()
    try:
        yield answering
    finally:
        server.should_exit = True
        answering.join(_STOP_SECONDS)


class _Connection(H11Protocol):
    """Closes itself when its caller keeps it waiting. Uvicorn does that only between two requests."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._left = threading.Event()
        self.app_state = {CALLER_LEFT: self._left}
        self._awaited, self._since = self._awaiting(), self.loop.time()
        self._next_check = self.loop.call_later(_CHECK_SECONDS, self._check)
        if len(self.connections) > MAX_CONNECTIONS:
            # The one that has been idle longest makes room, so that idle connections cannot keep a caller out.
            idle = (each for each in cast(set[_Connection], self.connections) if each._is_idle())
            min(idle, key=lambda each: each._since).transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._left.set()
        self._next_check.cancel()
        super().connection_lost(exc)

    def _is_idle(self) -> bool:
        return (awaited := self._awaiting()) is not None and awaited[0] == "request" and not self.transport.is_closing()

    def _awaiting(self) -> tuple[str, object] | None:
        """What the caller has to do next, and a value that changes once it has. None while it is the app's turn."""
        if unsent := self.transport.get_write_buffer_size():
            return "reading", unsent
        if self.cycle is None or self.cycle.response_complete:
            return "request", self.cycle
        return ("body", self.cycle) if self.cycle.more_body else None

    def _check(self) -> None:
        if (awaited := self._awaiting()) != self._awaited:
            self._awaited, self._since = awaited, self.loop.time()
        if awaited and self.loop.time() - self._since >= PATIENCE_SECONDS[awaited[0]]:
            self.transport.abort()
        else:
            self._next_check = self.loop.call_later(_CHECK_SECONDS, self._check)
