"""Counts every write of one member of an in-process federation, and fails a chosen one.

A write is a call that changes the disk or makes a change last: each step of an atomic write, and each of SQLite's
commits. A commit is failed both before it takes effect and after.
"""

import errno
import os
import sqlite3
from functools import partial
from pathlib import Path

_FILE_CALLS = ("open", "mkdir", "fsync", "replace", "unlink", "posix_fallocate")
_SQLITE_CODES = {errno.ENOSPC: "SQLITE_FULL", errno.EIO: "SQLITE_IOERR_FSYNC", errno.EROFS: "SQLITE_READONLY"}


class Killed(BaseException):
    """The process has ended, and none of its later writes happens."""


class FailingDisk:
    def __init__(self, patch, folder):
        self._folder, self.writes, self.has_failed = folder, [], False
        self._first, self._number, self._times = None, None, 0
        # No power is cut here, so to wait for the disk would only take time.
        patch.setattr(os, "fsync", lambda descriptor: None)
        for name in _FILE_CALLS:
            patch.setattr(os, name, partial(self._file_call, name, getattr(os, name)))
        patch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=self._connection_class()))

    def arm(self, first, number, times):
        """From that write on, so many fail with that error number. With None for the number, the process is killed."""
        self.writes, self._first, self._number, self._times = [], first, number, times

    def repair(self):
        self._times = 0

    def _write(self, path, what, error):
        if not Path(path).is_relative_to(self._folder):
            return
        self.writes.append(f"{what} {Path(path).relative_to(self._folder)}")
        if self._times and len(self.writes) > self._first:
            self.has_failed, self._times = True, self._times - 1
            raise Killed if self._number is None else error()

    def _file_call(self, name, call, target, *rest, **options):
        is_reading = name == "open" and not rest[0] & (os.O_WRONLY | os.O_RDWR)
        if not is_reading:
            path = Path(f"/proc/self/fd/{target}").readlink() if isinstance(target, int) else target
            self._write(path, name, lambda: OSError(self._number, os.strerror(self._number), str(path)))
        return call(target, *rest, **options)

    def _database_error(self):
        error = sqlite3.OperationalError(name := _SQLITE_CODES[self._number])
        error.sqlite_errorname, error.sqlite_errorcode = name, getattr(sqlite3, name)
        return error

    def _connection_class(self):
        write = partial(self._write, error=self._database_error)

        class Connection(sqlite3.Connection):
            def execute(self, sql, *values):
                return super().execute(sql.replace("synchronous = EXTRA", "synchronous = OFF"), *values)

            def __exit__(self, kind, error, trace):
                if kind or not self.in_transaction:
                    return super().__exit__(kind, error, trace)
                path = self.execute("PRAGMA database_list").fetchone()[2]
                try:
                    write(path, "commit")
                except BaseException:
                    self.rollback()
                    raise
                self.commit()
                write(path, "sync")
                return False

        return Connection
