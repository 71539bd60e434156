"""Runs the command in a process of its own, forked from one that has the slow imports behind it."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
# Libraries only, so that the command still does its own importing and setting up.
_CONTEXT.set_forkserver_preload(["torch", "duckdb", "pyproj", "sklearn.metrics", "dp_accounting", "matplotlib.figure"])


def run_forked(arguments, cwd, timeout):
    with tempfile.TemporaryDirectory() as temporary:
        streams = [Path(temporary, name) for name in ("stdout", "stderr")]
        process = _CONTEXT.Process(target=_run, args=(arguments, cwd or Path.cwd(), dict(os.environ), streams))
        process.start()
        try:
            process.join(timeout)
            assert process.exitcode is not None, f"fedveil {arguments} did not end"
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in streams))


def _run(arguments, cwd, environment, streams):
    os.chdir(cwd)
    # Unusual, so that a test can see it heeded.
    os.umask(0o027)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(streams, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["fedveil", *arguments]

    from fedveil_cli.start import main

    main()
