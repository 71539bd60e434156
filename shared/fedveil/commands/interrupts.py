"""Makes Ctrl-C end a command as a KeyboardInterrupt, wherever it strikes.

Libraries turn one into errors of their own: DuckDB into a RuntimeError, an extension that is being imported into an
ImportError. So the signal itself is remembered, and no failure after it is taken at its word.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# However a command is told to stop, it cleans up as it does for Ctrl-C.
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_AGAIN_SECONDS = 0.05

_interrupted = False


@contextmanager
def handled() -> Iterator[None]:
    """For the whole of a command. Afterwards a signal ends the process at once, since nothing is left to clean up."""
    for number in _SIGNALS:
        signal.signal(number, interrupt)
    sys.unraisablehook = _raise_again
    try:
        with uncovered():
            yield
    finally:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def uncovered() -> Iterator[None]:
    """Raises KeyboardInterrupt in place of any failure that follows the signal."""
    try:
        yield
    except BaseException as error:
        if _interrupted and not (isinstance(error, SystemExit) and not error.code):
            raise KeyboardInterrupt from None
        raise


def interrupt(*_: object) -> None:
    """The signal handler."""
    global _interrupted
    _interrupted = True
    raise KeyboardInterrupt


def check() -> None:
    """For a loop that outlives failures, and so could take an interrupt for one."""
    if _interrupted:
        raise KeyboardInterrupt


def _raise_again(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python prints and drops an exception that strikes in a finaliser, so the signal is sent again after it."""
    if unraisable.exc_type is KeyboardInterrupt:
        again = threading.Timer(_AGAIN_SECONDS, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT))
        again.daemon = True
        again.start()
    else:
        sys.__unraisablehook__(unraisable)
