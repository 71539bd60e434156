"""A package outside the checkout adds commands and an HTTP service, with nothing but an entry point."""

import os

import pytest

from support.commands import fedveil, wait_until
from support.service import serving
from support.taxi_site import TaxiSite

PACKAGE = '''
from fastapi import APIRouter

from fedveil import load_model
from fedveil.commands import service
from fedveil.commands.options import Listen, SiteStudy, StopWithParent, TokenFile, command_group, with_option_groups
from fedveil.commands.task import TaskCommands
from fedveil_client.serving.access import token_for
from fedveil_client.serving.app import guarded_app
from fedveil_client.serving.server import serve as run_service
from fedveil_client.serving.studies import open_study

app = command_group("Says which model serves.")


@app.command()
@with_option_groups
def which(site: SiteStudy):
    """Print the serving model's id."""
    print(open_study(site, "taxi").first_or_chosen())


@app.command()
@with_option_groups
def serve(site: SiteStudy, listen: Listen, token_file: TokenFile = None, stop_with_parent: StopWithParent = False):
    token, study, routes, known = token_for(listen, token_file), open_study(site, "taxi"), APIRouter(), {}

    def look():
        known["guarantee"] = str(load_model(study.path_of(study.first_or_chosen())).guarantee)

    routes.get("/guarantee")(lambda: known)
    with service.running(stop_with_parent):
        run_service(guarded_app("Guarantees", routes, token), listen, "service", look)


COMMANDS = TaskCommands(app=app)
'''
ENTRY_POINTS = """
[fedveil.commands]
inspector = inspector:COMMANDS
broken = inspector:MISSING
job = inspector:COMMANDS
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The package lies as pip leaves one."""
    (installed := tmp_path / "packages/inspector-1.0.dist-info").mkdir(parents=True)
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: inspector\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(ENTRY_POINTS)
    (installed.parent / "inspector.py").write_text(PACKAGE)
    monkeypatch.setenv("PYTHONPATH", str(installed.parent), prepend=os.pathsep if "PYTHONPATH" in os.environ else None)
    site = TaxiSite(tmp_path)
    site.receive("0a0a0a0a")
    return site


def test_it_adds_commands_and_can_neither_replace_nor_break_others(site):
    def run(*arguments):
        return fedveil(*arguments, cwd=site.folder, env=os.environ)

    assert "inspector" in run("--help").stdout
    assert run("inspector", "which").stdout == "0a0a0a0a\n"
    assert "submit" in run("job", "--help").stdout
    assert run("broken").stderr.startswith("Error: Cannot import the commands of broken")


def test_it_adds_a_route_behind_the_sites_token(site):
    (site.folder / "token").write_text(token := "t" * 20)
    with serving("inspector", site.config, "--token-file", site.folder / "token") as client:
        assert client.get("/v1/guarantee").status_code == 401
        answer = wait_until(lambda: client.get("/v1/guarantee", headers={"Authorization": f"Bearer {token}"}).json())
        assert "epsilon 3.00 per trip" in answer["guarantee"]
        assert "/v1/guarantee" in client.get("/openapi.json").json()["paths"]
