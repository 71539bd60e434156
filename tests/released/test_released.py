"""Whatever the first release stored opens whole.

federation.tar.xz holds a federation as commit 10fe89b wrote it, and expected.json what that commit said of it. make.py
made both. The keys in it are throwaways, and the records are generated.

These tests use only the `fedveil` command, the documented files and the names in `fedveil.__all__`, so that moving code
never calls for a change here.
"""

import dataclasses
import json
import os
import re
import socket
import tarfile
import time
from pathlib import Path

import pytest

from fedveil import NephropathyModel, TaxiModel, load_model
from support.commands import fedveil, wait_until
from support.processes import Processes

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text())
JOBS = EXPECTED["jobs"]
SITES = ("north", "south", "east")


@pytest.fixture
def folder(tmp_path_factory):
    """Its name is short, because the path of the server's socket has at most 100 bytes."""
    folder = tmp_path_factory.mktemp("old")
    with tarfile.open(HERE / "federation.tar.xz") as archive:
        for entry in archive:
            (path := folder / entry.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(entry).read())
            path.chmod(entry.mode)
            os.utime(path, (entry.mtime, entry.mtime))
    return folder


def run(member, command):
    done = fedveil(*command.split(), cwd=member)
    assert done.returncode == 0, f"fedveil {command}: {done.stdout}{done.stderr}"
    return done.stdout


def ask(member, command):
    return json.loads(run(member, f"{command} --json"))


def assert_same(found, released, within=1e-9, where=""):
    """A later release may add keys, but never drop or change one."""
    if isinstance(released, dict):
        assert released.keys() <= found.keys(), where
        for key in released:
            assert_same(found[key], released[key], within, f"{where}/{key}")
    elif isinstance(released, list):
        assert len(found) == len(released), where
        for number, pair in enumerate(zip(found, released, strict=True)):
            assert_same(*pair, within, f"{where}/{number}")
    elif isinstance(released, float):
        # An expected count is rounded to three places, and another processor may round it the other way.
        within = 1.1e-3 if where.endswith("/expected") else within
        assert found == pytest.approx(released, rel=within, abs=within), where
    else:
        assert found == released, where


def assert_answers_as_released(folder, member, command, within=1e-9):
    assert_same(ask(folder / member, command), EXPECTED[f"{member}: {command} --json"], within, command)


def assert_holds_released_head(site):
    assert "still holds the head" in run(site, f"site verify --head {EXPECTED['heads'][site.name]}")


def as_json(value):
    return json.loads(json.dumps(value, default=lambda it: vars(it) if dataclasses.is_dataclass(it) else str(it)))


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text())
    assert count, f"{path} has no {pattern}"
    path.write_text(text)


@pytest.mark.parametrize("site", [*SITES, "applicant"])
def test_a_ledger_verifies_and_has_the_same_budget(folder, site):
    """South approved each job by hand, east pins its peers, and the applicant has written off its past."""
    assert_holds_released_head(folder / site)
    assert_answers_as_released(folder, site, "site budget")


def test_the_officers_report_names_every_job(folder):
    run(folder / "south", "site report --out report.html")
    page = (folder / "south/report.html").read_text()
    assert [name for name, job in JOBS.items() if job not in page] == []
    assert EXPECTED["heads"]["south"] in page


def test_the_operators_choice_still_serves_and_a_kept_forecast_is_scored(folder):
    assert_answers_as_released(folder, "north", "site model list")
    assert_answers_as_released(folder, "north", "taxi forecast --time 2024-01-29T00:00", within=2e-5)
    assert_same(ask(folder / "north", "site model list"), EXPECTED["north's models after that forecast"], 1e-6)


def test_a_hospital_gives_the_same_prediction(folder):
    assert_answers_as_released(folder, "north", "nephropathy predict --patient s3-000001", within=2e-5)


def test_a_studys_own_catalogue_keeps_its_hash_and_its_job_is_read(folder):
    command = "site check simulated-patients.csv --catalogue ../jobs/catalogues/abu-dhabi.toml"
    released = EXPECTED[f"north: {command} --json"]
    assert_same(ask(folder / "north", command), {key: released[key] for key in ("catalogue_sha256", "mapped")})
    assert "per patient" in run(folder, "privacy plan jobs/abu-dhabi.toml")


@pytest.mark.parametrize("name", ["taxi", "kidneys"])
def test_a_models_folder_gives_the_same_answers_from_python(folder, name):
    model, north = load_model(folder / "models" / name), folder / "north"
    if name == "taxi":
        assert isinstance(model, TaxiModel)
        answers = model.predict(north / "trips.csv", time="2024-01-29T00:00").cells
    else:
        assert isinstance(model, NephropathyModel)
        reading = {kind: {"path": north / f"simulated-{kind}.csv"} for kind in ("labs", "notes", "fundus", "histology")}
        answers = model.predict(north / "simulated-patients.csv", reading=reading).patients[:8]
    found = {"name": model.name, "task": model.task, "metrics": dict(model.metrics), "guarantee": model.guarantee.jobs}
    released = dict(EXPECTED["load_model"][name])
    assert_same(as_json(answers), released.pop("answers"), within=2e-5)
    assert_same(as_json(found), released)


def test_an_old_request_is_admitted_and_an_old_answer_is_taken(folder):
    assert_answers_as_released(folder, "", "federation list")
    released = EXPECTED[": federation list --json"]
    assert "newcomer has joined" in run(folder / "newcomer", "site join answer.json")
    run(folder, "federation admit applicant/request.pem --offline --out applicant/answer.json")
    assert "applicant has joined" in run(folder / "applicant", "site join answer.json")
    listed = ask(folder, "federation list")
    assert listed["fingerprint"] == released["fingerprint"]
    assert listed["roster"]["number"] == released["roster"]["number"] + 1
    assert [site["name"] for site in listed["sites"]] == sorted([*SITES, "applicant", "newcomer"])


def start(processes, folder):
    """Only the ports and the time for reading differ from the settings that the release ran with."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    edit(folder / "server/server.toml", EXPECTED["address"], address)
    edit(folder / "server/server.toml", r"(?m)^metrics = .*", "")
    running = {"server": processes.start("server", folder / "server/server.toml", folder / "server.log")}
    for site in SITES:
        edit(folder / site / "site.toml", EXPECTED["address"], address)
        edit(folder / site / "site.toml", r"(?m)^\[datasets\.\w+\]$", r"\g<0>\nreading_seconds = 1")
        running[site] = processes.start("site", folder / site / "site.toml", folder / f"{site}.log")
    return address, running


def succeeds(member, command, running):
    """It pauses first, to leave the processor to the members. If one of them has stopped, it shows that one's log."""
    time.sleep(0.5)
    for name, process in running.items():
        assert process.poll() is None, (member.parent / f"{name}.log").read_text()
    return fedveil(*command.split(), cwd=member).returncode == 0


def test_the_federation_starts_with_its_old_jobs_and_resumes_one_and_runs_another(folder):
    server = folder / "server"
    # The export now puts every patient outside the job's cohorts, so only the old register can keep them in.
    edit(folder / "north/simulated-patients.csv", r"(?<=,simulated-referral,)[\d-]+", "2009-01-01")
    with Processes() as processes:
        address, running = start(processes, folder)
        wait_until(lambda: succeeds(server, "job list", running))
        assert [job["id"] for job in ask(server, "job list")["jobs"]] == list(JOBS.values())
        for name in ("taxi", "kidneys", "unnoised"):
            shown = run(server, f"job show {JOBS[name]} --json").replace(f"{folder}/", "")
            assert_same(json.loads(shown), EXPECTED[f"job {name}"], where=name)
        run(server, f"job export {JOBS['taxi']} --out ../exported")
        for file in (folder / "models/taxi").iterdir():
            assert (folder / "exported" / file.name).read_bytes() == file.read_bytes()

        assert "now has roster" in run(folder, f"federation revoke newcomer --via {address}")
        new = run(server, "job submit ../models/kidneys/job.toml --from-model ../models/kidneys").strip()
        wait_until(lambda: succeeds(folder / "south", f"site approve {new}", running))
        run(server, f"job show {new} --watch")

        resumed, before = ask(server, f"job show {JOBS['interrupted']}"), EXPECTED["job interrupted"]
        assert (resumed["state"], resumed["rounds_done"]) == ("finished", before["rounds_planned"]), resumed["events"]
        assert 0 < before["rounds_done"] < resumed["rounds_done"]
        assert resumed["seconds_per_round"][: before["rounds_done"]] == before["seconds_per_round"]
        ended = ask(server, f"job show {new}")
        assert (ended["state"], ended["sites_per_round"]) == ("finished", [3, 3]), ended["events"]
        wait_until(lambda: new in run(folder / "north", "site model list"))

    assert [job.name for job in load_model(ended["model"]).guarantee.jobs] == ["kidneys", "kidneys"]
    assert "of 110 patients" in (folder / "north.log").read_text()
    assert_holds_released_head(folder / "north")
    for name, dataset in ask(folder / "north", "site budget")["datasets"].items():
        assert dataset["spent"] > EXPECTED["north: site budget --json"]["datasets"][name]["spent"]
