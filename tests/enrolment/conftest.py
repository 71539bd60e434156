import json
from contextlib import ExitStack

import pytest
from typer.testing import CliRunner

from fedveil.errors import FedveilError
from fedveil_cli.main import app
from fedveil_cli.simulation.local_federation import free_address
from fedveil_server.transport.link import Link
from fedveil_server.transport.port import serve_sites
from fedveil_tasks.taxi.trips import write_trips
from support.federation import membership_of
from support.jobs import small_city


class Office:
    """The commands, run in this process against the server's real port."""

    def __init__(self, folder, stack):
        self.folder, self.stack, self.address = folder, stack, free_address()
        self.founded = self.run("federation", "init", "--server", self.address)

    def serve(self):
        self.membership = membership_of(self.folder)
        self.link = Link(self.membership, self.folder)
        self.stack.enter_context(serve_sites(self.address, self.link, self.membership))

    def attempt(self, *arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exception is None or isinstance(result.exception, FedveilError), result.exception
        return result

    def run(self, *arguments):
        result = self.attempt(*arguments)
        assert result.exit_code == 0, result.exception
        return result.stdout

    def refusal(self, *arguments):
        result = self.attempt(*arguments)
        assert result.exit_code == 1, result.stdout
        return str(result.exception)

    def at(self, site):
        return "--config", f"{site}/site.toml"

    def prepare(self, site, name=None):
        (self.folder / site).mkdir()
        write_trips(self.folder / site / "trips.parquet", small_city()["generated-1"])
        options = ["--name", name or site, "--data", f"{site}/trips.parquet", "--timezone", "UTC"]
        return self.run("site", "init", *options, *self.at(site))

    def enrol(self, site):
        self.prepare(site)
        self.run("federation", "admit", f"{site}/request.pem")
        return self.run("site", "join", f"answer-{site}.json", *self.at(site))

    def doctor(self, site):
        """The findings that are not `ok`, by check."""
        findings = json.loads(self.attempt("site", "doctor", "--json", *self.at(site)).stdout)["findings"]
        amiss = [each for each in findings if each["result"] != "ok" and each["check"] not in ("disk", "gpu")]
        return {each["check"]: "{result}: {text}. {advice}".format(**each) for each in reversed(amiss)}


@pytest.fixture
def unserved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield Office(tmp_path, stack)


@pytest.fixture
def office(unserved):
    unserved.serve()
    return unserved
