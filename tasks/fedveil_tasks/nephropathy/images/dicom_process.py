"""Has DICOM files decoded in another process.

The plug-ins for compressed pixels are native code that aborts on some damaged files. No patient's file may end the
daemon, since the server would see that.
"""

import atexit
import os
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache

import numpy as np

from fedveil_tasks.nephropathy.images.pictures import Flaw, Pixels

REQUEST = "<QQQ"
"""Before each file: its length, the size of the picture to make, and the most pixels that it may have."""

_lock = threading.Lock()


class _Decoder:
    def __init__(self) -> None:
        ours, theirs = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fedveil_tasks.nephropathy.images.dicom", str(theirs)],
            stdin=subprocess.PIPE,
            # The libraries quote a file's fields, and those name the patient.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        )
        os.close(theirs)
        self._answers = os.fdopen(ours, "rb")
        atexit.register(self.close)

    def decode(self, content: bytes, size: int, most_pixels: int) -> Pixels | Flaw:
        assert self._process.stdin
        with suppress(OSError, ValueError):
            self._process.stdin.write(struct.pack(REQUEST, len(content), size, most_pixels) + content)
            self._process.stdin.flush()
            (flaw,) = self._answers.read(1)
            if flaw:
                return Flaw(flaw)
            return np.frombuffer(self._answers.read(3 * size * size), np.uint8).reshape(3, size, size).copy()
        return Flaw.BREAKS_DECODER

    def close(self) -> None:
        atexit.unregister(self.close)
        self._answers.close()
        self._process.kill()
        self._process.communicate()


@cache
def _decoder_of(_process_id: int) -> _Decoder:
    """It is started for the first DICOM file. A forked process starts its own."""
    return _Decoder()


def decode_dicom(content: bytes, size: int, most_pixels: int) -> Pixels | Flaw:
    with _lock:
        decoder, answer = _decoder_of(os.getpid()), None
        try:
            answer = decoder.decode(content, size, most_pixels)
            return answer
        finally:
            # After an interruption, the next file would get this one's answer.
            if answer is None or answer is Flaw.BREAKS_DECODER:
                _decoder_of.cache_clear()
                decoder.close()
