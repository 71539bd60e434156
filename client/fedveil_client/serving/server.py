"""Runs a service: one thread answers requests, and this one follows the site's files."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import uvicorn
from fastapi import FastAPI

from fedveil.errors import FedveilError

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2
_MAX_CONNECTIONS = 200


def serve(app: FastAPI, listen: str, page: str, look: Callable[[], None]) -> NoReturn:
    """`page` says what the first page is. `look` is called every few seconds, and what it raises is logged once."""
    host, _, port = listen.rpartition(":")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), int(port)), family=family)
    except OSError as error:
        raise FedveilError(f"Cannot listen on {listen}: {error.strerror}.") from None
    # With no access log, because a request may hold a passenger's coordinates or a patient's id.
    config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", limit_concurrency=_MAX_CONNECTIONS)
    server = uvicorn.Server(config)
    answering = threading.Thread(target=server.run, args=([listener],), daemon=True)
    answering.start()
    log.info("The %s is at http://%s/ and the API at http://%s/openapi.json", page, listen, listen)

    last_error = ""
    try:
        while answering.is_alive():
            try:
                look()
            except (FedveilError, OSError) as error:
                if str(error) != last_error:
                    log.warning("%s", last_error := str(error))
            time.sleep(_LOOK_SECONDS)
    finally:
        server.should_exit = True
        answering.join(5)
    raise FedveilError("The HTTP server stopped. The log says why.")
