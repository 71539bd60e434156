"""Where the `fedveil` command starts. It imports next to nothing until Ctrl-C is in hand."""

import atexit
import gc
import io
import os
import sys

from fedveil.commands import interrupts
from fedveil.errors import FedveilError

_INTERRUPTED = 130


def main() -> None:
    try:
        with interrupts.handled():
            _run()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(_INTERRUPTED)
    except FedveilError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.strerror}: {error.filename}" if error.filename else f"Error: {error}")


def _run() -> None:
    # gRPC's core would repeat each failed connection on stderr. The transports explain them once.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # A name that the terminal cannot show must not end a job.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Importing torch makes millions of objects that live for ever. Looking for garbage among them, then and
    # again at exit, costs each process about a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)

    from fedveil_cli.main import app

    app(prog_name="fedveil")
