"""Runs flower_app/ on Flower's own SuperLink and SuperNodes, as they come. They use no TLS, to their advantage."""

import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

from fedveil_cli.simulation.local_federation import free_address

_ROUNDS = 3
_WAIT_SECONDS = 900


def time_flowers_rounds(sites: int, parameters: int) -> float:
    """The median, without the first round."""
    with tempfile.TemporaryDirectory(prefix="fedveil-flower-") as temporary, ExitStack() as stack:
        folder, link = Path(temporary), free_address()
        times, log = folder / "times", stack.enter_context((folder / "log").open("wb"))
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

        def start(home: str, *command: str) -> None:
            own = environment | {"FLWR_HOME": str(folder / home)}
            process = subprocess.Popen(command, stdout=log, stderr=log, env=own, start_new_session=True)
            stack.callback(_end_group, process)

        no_installs = "--disable-runtime-dependency-installation"
        start("link", "flower-superlink", "--insecure", no_installs, "--port", link.split(":")[1])
        deadline = time.monotonic() + _WAIT_SECONDS
        while not _is_listening(link) and time.monotonic() < deadline:
            time.sleep(0.5)
        for number in range(sites):
            port = free_address().split(":")[1]
            start(f"node-{number}", "flower-supernode", "--insecure", "--superlink", link, "--port", port)
        (folder / "user").mkdir()
        (folder / "user/config.toml").write_text(f'[superlink.bench]\naddress = "{link}"\ninsecure = true\n')
        settings = f'sites={sites} parameters={parameters} rounds={_ROUNDS} times="{times}"'
        start("user", "flwr", "run", str(Path(__file__).with_name("flower_app")), "bench", "--run-config", settings)

        times.touch()
        while len(moments := times.read_text().split()) <= _ROUNDS:
            if time.monotonic() > deadline:
                sys.exit(f"Flower did not finish:\n{(folder / 'log').read_text()[-3000:]}")
            time.sleep(1)
    return statistics.median(later - earlier for earlier, later in pairwise(map(float, moments[1:])))


def _is_listening(address: str) -> bool:
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """Flower's programs start others."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
