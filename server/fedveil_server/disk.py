"""Lets a job outlast a disk that is full, read-only or failing.

What the sites have paid for stays in memory while its write is tried again. To give up and resume from the last
checkpoint instead would charge them for the same round twice.
"""

import errno
import logging
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from time import sleep
from typing import TypeVar

from fedveil.storage import is_lack_of_room

log = logging.getLogger(__name__)

_TRY_AGAIN_SECONDS = 1.0
# A missing file is not among them, since no repair need ever bring it back.
_SYSTEM_FAULTS = (errno.EROFS, errno.EACCES, errno.EPERM, errno.EIO, errno.EEXIST, errno.ENOTDIR, errno.EMFILE)
_SQLITE_FAULTS = ("SQLITE_READONLY", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_PERM", "SQLITE_BUSY")
_may_wait = ContextVar("may_wait", default=False)

Result = TypeVar("Result")


class Disk:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.problem = ""
        """Why the queue cannot go on. It is kept in memory, since the cause is that nothing can be stored."""

    @contextmanager
    def waiting_for_repairs(self, may_wait: bool = True) -> Iterator[None]:
        """For the queue's thread. Any other serves a command, which should fail at once."""
        token = _may_wait.set(may_wait)
        try:
            yield
        finally:
            _may_wait.reset(token)

    def use(self, action: Callable[[], Result]) -> Result:
        """Runs an action that is safe to repeat, until the disk lets it succeed.

        Only the outermost call waits, so a lock that the action takes is free meanwhile.
        """
        if not _may_wait.get():
            return action()
        while True:
            try:
                with self.waiting_for_repairs(False):
                    result = action()
            except Exception as error:
                if (problem := self.why_failed(error)) is None:
                    raise
                self.wait(problem)
            else:
                if self.problem:
                    log.info("The server can use %s again", self._folder)
                    self.problem = ""
                return result

    def wait(self, problem: str) -> None:
        if problem != self.problem:
            log.error("%s", problem)
            self.problem = problem
        sleep(_TRY_AGAIN_SECONDS)

    def why_failed(self, error: BaseException | None) -> str | None:
        """What the coordinator must repair, if the error or its cause is a fault of the disk."""
        if error is None:
            return None
        if is_lack_of_room(error):
            return f"Waiting for free space in {self._folder}, whose disk is full."
        if isinstance(error, OSError) and error.errno in _SYSTEM_FAULTS:
            # The file itself is often a draft, whose name is new at each try.
            folder = Path(error.filename).parent if isinstance(error.filename, str) else self._folder
            return f"Waiting until the server can use {folder}: {error.strerror}."
        if isinstance(error, sqlite3.Error) and getattr(error, "sqlite_errorname", "").startswith(_SQLITE_FAULTS):
            return f"Waiting until the server can write its database in {self._folder}: {error}."
        return self.why_failed(error.__context__)
