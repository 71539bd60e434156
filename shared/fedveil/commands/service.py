"""What the long-running commands share: their log, and how they stop."""

import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import StrEnum

from fedveil.commands import interrupts
from fedveil.errors import FedveilError

log = logging.getLogger(__name__)

# Docker kills a container ten seconds after it has asked it to stop.
_STOP_SECONDS = 7


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class _AsJson(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time_ = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {
            "time": time_,
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def log_progress(form: str) -> None:
    """Logs what Fedveil and the installed tasks do, and only the warnings of other libraries."""
    from fedveil.plugin.discovery import installed

    logging.basicConfig(format=form)
    tasks = {entry.module.partition(".")[0] for entries in installed().values() for entry in entries}
    for package in ("fedveil", "fedveil_server", "fedveil_client", "fedveil_cli", *tasks):
        logging.getLogger(package).setLevel(logging.INFO)


@contextmanager
def running(stop_with_parent: bool, log_format: LogFormat = LogFormat.TEXT) -> Iterator[None]:
    """Being told to stop is a service's normal end."""
    log_progress("%(asctime)s %(levelname)s %(message)s")
    # A log on a full disk must not fill the terminal with tracebacks.
    logging.raiseExceptions = False
    if log_format == LogFormat.JSON:
        logging.captureWarnings(True)
        for handler in logging.getLogger().handlers:
            handler.setFormatter(_AsJson())
    if stop_with_parent:
        threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    heard, told = socket.socketpair()
    told.setblocking(False)
    signal.set_wakeup_fd(told.detach())
    threading.Thread(target=_stop_at_last, args=(heard,), daemon=True).start()
    try:
        with interrupts.uncovered():
            yield
    except KeyboardInterrupt:
        log.info("Stopped")
    except FedveilError as error:
        if log_format == LogFormat.JSON:
            log.error("%s", error)
            raise SystemExit(1) from None
        raise


def _stop_at_end_of_input() -> None:
    # The parent holds the other end of this pipe, and the system closes it even if the parent is killed.
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os.kill(os.getpid(), signal.SIGKILL)


def _stop_at_last(signals: socket.socket) -> None:
    """The main thread may be deep in a library that ignores signals. All state is safe against a sudden end."""
    while signals.recv(1)[0] not in (signal.SIGTERM, signal.SIGINT):
        pass
    time.sleep(_STOP_SECONDS)
    log.info("Stopped in the middle of its work")
    os._exit(0)
