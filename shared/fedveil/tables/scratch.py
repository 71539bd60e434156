"""The temporary folder, in which private rows are put down while they are read."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from fedveil.errors import FedveilError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def folder_is_full() -> FedveilError:
    return FedveilError(
        f"The temporary folder {tempfile.gettempdir()} has no room for the rows that are being read. Free some space "
        "there, or set TMPDIR to another folder."
    )


@contextmanager
def naming_a_full_folder() -> Iterator[None]:
    """Wraps code that writes to the temporary folder alone, so that a lack of room is not blamed on the input."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        raise FedveilError("No temporary folder can be written to. Set TMPDIR to a folder that has room.") from None
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise folder_is_full() from None
        raise


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    """A file that has no name on disk, so that not even a crash leaves private rows behind."""
    with naming_a_full_folder(), tempfile.TemporaryFile() as file:
        yield file
