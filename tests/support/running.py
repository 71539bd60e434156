"""A server and four site daemons, as real processes."""

import urllib.request
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

from fedveil_cli.control_client import ControlClient, ServerNotRunning
from fedveil_cli.simulation.local_federation import free_address
from support.commands import fedveil, wait_until
from support.federation import SITES, provision_four


class Running:
    def __init__(self, folder, processes):
        self.folder, self.processes = folder, processes
        self.metrics_address = free_address()
        provision_four(folder, int(self.metrics_address.split(":")[1]))
        self.config = folder / "server/server.toml"
        self.control = ControlClient(self.config)
        self.children = {}
        for name in ["server", *SITES]:
            self.start(name)
        self.wait_for_everyone()

    def start(self, name):
        role = "server" if name == "server" else "site"
        self.children[name] = self.processes.start(
            role, self.folder / name / f"{role}.toml", self.folder / f"{name}.log"
        )

    def kill(self, name):
        self.children[name].kill()
        self.children[name].wait()

    def wait_for_everyone(self):
        def everyone_is_online():
            with suppress(ServerNotRunning):
                return list(self.control.overview().sites_online) == SITES

        wait_until(everyone_is_online)

    def wait_for(self, job_id, condition):
        return wait_until(lambda: condition(status := self.control.show(job_id)) and status)

    def job(self, *arguments):
        done = fedveil("job", *arguments, "--config", self.config)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics_address}{path}", timeout=30) as response:
            return response.read().decode()

    def metric(self, name):
        families = text_string_to_metric_families(self.get("/metrics"))
        return next(sample.value for family in families for sample in family.samples if sample.name == name)
