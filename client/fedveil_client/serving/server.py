"""Runs a service: one thread answers requests, and this one follows the site's files."""

import logging
import time
from collections.abc import Callable
from typing import NoReturn

from fastapi import FastAPI

from fedveil.commands import interrupts
from fedveil.errors import FedveilError
from fedveil.http_server import serve_http

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2


def serve(app: FastAPI, listen: str, page: str, look: Callable[[], None]) -> NoReturn:
    """`page` says what the first page is. `look` is called every few seconds, and what it raises is logged once."""
    last_error = ""
    with serve_http(app, listen, "--listen") as answering:
        log.info("The %s is at http://%s/ and the API at http://%s/openapi.json", page, listen, listen)
        while answering.is_alive():
            try:
                look()
            except (FedveilError, OSError) as error:
                if str(error) != last_error:
                    log.warning("%s", last_error := str(error))
            interrupts.check()
            time.sleep(_LOOK_SECONDS)
    raise FedveilError("The HTTP server stopped. The log says why.")
