"""A site's HTTP service, as a real process."""

import subprocess
from contextlib import contextmanager, suppress

import httpx

from fedveil_cli.simulation.local_federation import free_address
from support.commands import COMMAND, wait_until


@contextmanager
def serving(task, config, *options):
    address = free_address()
    command = [*COMMAND, task, "serve", "--config", config, "--listen", address, "--stop-with-parent", *options]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
    ):

        def is_up():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return client.get("/healthz").is_success

        wait_until(is_up)
        yield client
        process.terminate()
        assert process.wait(60) == 0
