"""No caller can stall an HTTP port for the others. The sockets are real, and all on this machine's loopback."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import pytest
from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse
from prometheus_client import CollectorRegistry

from fedveil import http_server
from fedveil.http_server import serve_http
from fedveil.monitoring import Page, serve_monitoring
from fedveil_cli.simulation.local_federation import free_address
from fedveil_client.serving import work_queue
from fedveil_client.serving.app import guarded_app
from fedveil_tasks.nephropathy.predicting.assessor import Assessor
from fedveil_tasks.nephropathy.serving import routes as prediction_routes
from fedveil_tasks.taxi.serving import routes as forecast_routes
from support.commands import wait_until
from support.hospital_site import HospitalSite
from support.taxi_site import OFFICES, TaxiSite, moment


class Port:
    def __init__(self, stack):
        self.address, self.stack = free_address(), stack
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        client = httpx.Client(base_url=f"http://{self.address}", trust_env=False, timeout=60, limits=limits)
        self.client = stack.enter_context(client)

    def serve(self, app):
        self.stack.enter_context(serve_http(app, self.address, "--listen"))

    def monitor(self, pages):
        self.stack.enter_context(serve_monitoring(self.address, CollectorRegistry(), list, pages))

    def connect(self, sent=b""):
        connection = self.stack.enter_context(socket.create_connection(self.address.split(":"), timeout=30))
        connection.sendall(sent)
        return connection

    def ask_at_once(self, count, path):
        pool = self.stack.enter_context(ThreadPoolExecutor(count))
        return [pool.submit(self.client.get, path) for _ in range(count)]

    def gate(self):
        """An event for the app to wait at. It is set at the test's end at the latest."""
        self.stack.callback((gate := threading.Event()).set)
        return gate


@pytest.fixture
def port():
    with ExitStack() as stack:
        yield Port(stack)


def head(line, *headers):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def plain_service():
    routes = APIRouter()
    routes.get("/endless")(lambda: StreamingResponse(iter(lambda: b"x" * 2**16, None)))

    @routes.post("/upload")
    async def upload(request: Request):
        return len(await request.body())

    return guarded_app("Test", routes, None)


@pytest.mark.parametrize("kind", ["service", "monitoring"])
def test_more_idle_connections_than_the_limit_keep_nobody_out(port, kind):
    port.serve(plain_service()) if kind == "service" else port.monitor(lambda _: None)
    idle = [port.connect() for _ in range(http_server.MAX_CONNECTIONS + 20)]
    assert port.client.get("/healthz").text == "ok\n"
    # Well within the patience, so it was closed to make room.
    idle[0].settimeout(0.5)
    assert idle[0].recv(1) == b""


@pytest.mark.parametrize(
    ("stage", "sent"),
    [
        ("request", b""),
        ("request", b"GET /healthz HTTP/1.1\r\nHo"),
        ("request", head("GET /healthz") + b"GET /hea"),
        ("body", head("POST /v1/upload", "Content-Length: 9") + b"half"),
    ],
    ids=["nothing", "half a head", "half a second head", "half a body"],
)
def test_a_caller_that_sends_too_little_is_cut_off(port, monkeypatch, caplog, stage, sent):
    monkeypatch.setattr(http_server, "PATIENCE_SECONDS", dict.fromkeys(http_server.PATIENCE_SECONDS, 99) | {stage: 0.1})
    monkeypatch.setattr(http_server, "_CHECK_SECONDS", 0.05)
    port.serve(plain_service())
    connection = port.connect(sent)
    with suppress(ConnectionResetError):
        while connection.recv(1000):
            pass
    assert port.client.post("/v1/upload", content=b"whole").json() == 5
    assert not caplog.records


def test_a_caller_that_stops_reading_is_cut_off(port, monkeypatch):
    monkeypatch.setitem(http_server.PATIENCE_SECONDS, "reading", 0.1)
    monkeypatch.setattr(http_server, "_CHECK_SECONDS", 0.05)
    ended, app = threading.Event(), plain_service()

    async def watched(scope, receive, send):
        await app(scope, receive, send)
        ended.set()

    port.serve(watched)
    port.connect(head("GET /v1/endless"))
    assert ended.wait(30)


def test_200_callers_at_once_all_get_the_status_page_and_hold_up_no_health_check(port):
    port.monitor(lambda _: gate.wait() and Page(b"status"))
    gate = port.gate()
    connections = [port.connect(head("GET /", "Connection: close")) for _ in range(200)]
    assert [port.client.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
    gate.set()
    assert all(each.makefile("rb").read().endswith(b"\r\n\r\nstatus") for each in connections)


def test_large_forecasts_wait_in_a_bounded_queue_and_small_ones_pass(port, tmp_path, monkeypatch):
    site = TaxiSite(tmp_path)
    site.receive("a")
    forecaster, begun = site.service().refresh(moment("2024-01-12T00:10")), []

    def outlook(now, start, hours, at):
        if hours == 48:
            begun.append(hours)
            gate.wait()
        return forecaster.outlook(now, start, hours, at)

    monkeypatch.setattr(forecast_routes, "SMALL_FORECASTS", forecaster.size_of(24))
    port.serve(forecast_routes.create_app(lambda: SimpleNamespace(outlook=outlook, size_of=forecaster.size_of), None))
    gate = threading.Event()
    try:
        asked = port.ask_at_once(30, "/v1/area?hours=48&format=geojson")
        wait_until(lambda: sum(each.done() for each in asked) == 22 and len(begun) == work_queue.AT_ONCE, 30)
        refused = [each.result() for each in asked if each.done()]
        assert {(each.status_code, each.headers["Retry-After"]) for each in refused} == {(503, "5")}
        for path in ("/healthz", "/v1/forecast?lat={lat}&lon={lon}".format(**OFFICES), "/v1/area", "/v1/map"):
            assert port.client.get(path).is_success
    finally:
        gate.set()
    answered = [each.result().json() for each in asked if each.result().is_success]
    assert [len(each["features"]) for each in answered] == [forecaster.size_of(48)] * 8
    assert port.client.get("/v1/area?hours=48").is_success


def test_a_prediction_stops_when_its_caller_leaves_and_one_that_waited_never_starts(
    port, tmp_path, monkeypatch, caplog
):
    site = HospitalSite(tmp_path)
    site.offer("kidneys")
    site.receive("k1")
    consultation, assess, requests, rows = site.service().refresh(), Assessor.assess, [], []

    async def watched(scope, *rest):
        requests.append(request := SimpleNamespace(left=scope["state"][http_server.CALLER_LEFT], is_over=False))
        await app(scope, *rest)
        request.is_over = True

    def slowly(*arguments):
        for assessment in assess(*arguments):
            rows.append(assessment.row)
            gate.wait()
            yield assessment

    monkeypatch.setattr(Assessor, "assess", slowly)
    monkeypatch.setattr(work_queue, "AT_ONCE", 1)
    app = prediction_routes.create_app(lambda: consultation, None)
    port.serve(watched)
    gate, body = port.gate(), b"age\n" + b"50\n" * 100
    request = head("POST /v1/predict", "Content-Type: text/csv", f"Content-Length: {len(body)}") + body
    callers = [port.connect(request) for _ in range(3)]
    wait_until(lambda: rows and len(requests) == 3, 30)
    for caller in callers:
        caller.close()
    wait_until(lambda: all(each.left.is_set() for each in requests), 30)
    gate.set()
    wait_until(lambda: all(each.is_over for each in requests), 30)
    assert len(rows) == 1
    assert len(port.client.post("/v1/predict", json=[{"age": 50}] * 3).json()["predictions"]) == 3
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
