"""Ctrl-C gives one plain line, wherever it strikes."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys, threading, time
from fedveil_cli.start import main

def press():
    os.kill(os.getpid(), signal.SIGINT)

def query():
    import duckdb
    database = duckdb.connect(config={"threads": 1})
    threading.Timer(0.3, press).start()
    database.execute("SELECT sum(hash(range)) FROM range(1000000000000)")

def disguised():
    from fedveil.errors import FedveilError
    try:
        press()
        time.sleep(60)
    except BaseException:
        raise FedveilError("The file is damaged.")

def finaliser():
    type("Doomed", (), {"__del__": lambda _: (press(), time.sleep(60))})()
    time.sleep(60)

def in_a_service():
    from fedveil.commands import service
    with service.running(False):
        query()

if sys.argv[1] == "starting":
    sys.addaudithook(lambda event, details: event == "import" and details[0] == "typer" and press())
else:
    from fedveil_cli.main import app
    app.command(sys.argv[1])(globals()[sys.argv[1]])
main()
"""


def interrupt(where):
    return subprocess.run([sys.executable, "-c", SCRIPT, where], capture_output=True, text=True, timeout=50)


@pytest.mark.parametrize("where", ["starting", "query", "disguised", "finaliser"])
def test_a_command_says_that_it_was_interrupted(where):
    done = interrupt(where)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


def test_a_service_in_a_long_read_stops_as_it_does_at_rest():
    done = interrupt("in_a_service")
    assert (done.returncode, done.stderr.split()[2:]) == (0, ["INFO", "Stopped"])
