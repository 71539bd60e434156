"""Serves /metrics for Prometheus, /healthz and /readyz for whatever supervises the process, and any status pages."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fedveil.addresses import is_loopback
from fedveil.http_server import CALLER_LEFT, serve_http

SECONDS_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_TEXT = "text/plain; charset=utf-8"


@dataclass(frozen=True)
class Page:
    body: bytes
    content_type: str = _TEXT
    headers: Mapping[str, str] = field(default_factory=dict)


@contextmanager
def serve_monitoring(
    address: str | None,
    registry: CollectorRegistry,
    problems: Callable[[], Sequence[str]],
    pages: Callable[[str], Page | None] = lambda path: None,
) -> Iterator[None]:
    """Serves nothing if there is no address. `problems` says why the process is not ready.

    A process whose main loop fails exits, and one that is short of something would gain nothing from a restart. So to
    answer at all is to be healthy.
    """
    if address is None:
        yield
        return

    def answer(path: str) -> tuple[int, Page]:
        if path == "/metrics":
            return 200, Page(generate_latest(registry), CONTENT_TYPE_LATEST)
        if path == "/readyz":
            found = problems()
            return 503 if found else 200, Page("".join(f"{line}\n" for line in found or ["ok"]).encode())
        page = pages(path)
        return (200, page) if page else (404, Page(b"There is no such page. Try /metrics, /healthz or /readyz.\n"))

    # Pages are drawn one at a time, so that many callers take no more from the process than one does.
    drawing, checking = ThreadPoolExecutor(1), ThreadPoolExecutor(2)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope), scope["path"]

        def answer_unless_left() -> tuple[int, Page]:
            return (499, Page(b"")) if scope["state"][CALLER_LEFT].is_set() else answer(path)

        # Or any web page could point its own name at this machine, and have the operator's browser read the answers.
        if is_loopback(address) and not is_loopback(request.headers.get("host", "")):
            status, page = 403, Page(b"This address answers only as localhost.\n")
        elif request.method not in ("GET", "HEAD"):
            status, page = 405, Page(b"This address answers only GET.\n", headers={"Allow": "GET, HEAD"})
        elif path == "/healthz":
            status, page = 200, Page(b"ok\n")
        else:
            worker = checking if path in ("/metrics", "/readyz") else drawing
            status, page = await asyncio.wrap_future(worker.submit(answer_unless_left))
        headers = {"Content-Type": page.content_type, "X-Content-Type-Options": "nosniff", **page.headers}
        await Response(page.body, status, headers)(scope, receive, send)

    with drawing, checking, serve_http(app, address, "metrics"):
        yield
