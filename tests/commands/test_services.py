"""`fedveil server run`, `site run`, `job` and `provision`, as real processes."""

import json
import subprocess
import sys
import tomllib

import pytest

from fedveil import FedveilError, connect, load_model
from fedveil_cli.demo import provision_demo
from support.commands import fedveil, refusal
from support.federation import SITES
from support.jobs import job_table, small_job, write_job
from support.models import model_folder
from support.processes import Processes
from support.running import Running


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Processes() as processes:
        yield Running(tmp_path_factory.mktemp("f"), processes)


def test_the_server_runs_queued_jobs_one_after_another(running, tmp_path):
    rounds_before = running.metric("fedveil_rounds_total")
    endless = running.job("submit", write_job(tmp_path / "endless.toml", training={"rounds": 50_000})).strip()
    short_file = write_job(tmp_path / "short.toml", name="[bold]short[/] $(x)")
    short = running.job("submit", short_file).strip()
    assert running.job("submit", short_file, "--if-new").strip() == short
    running.wait_for(endless, lambda status: status.rounds_done)
    states = {job["id"]: job["state"] for job in json.loads(running.job("list", "--json"))["jobs"]}
    assert (states[endless], states[short]) == ("running", "queued")

    assert "cancelled" in running.job("cancel", endless)
    running.wait_for(short, lambda status: status.state == "finished")
    shown = running.job("show", short)
    for expected in (
        "[bold]short[/] $(x)",
        "2 of 2",
        "epsilon 3.00 per trip",
        "balanced accuracy",
        "model.safetensors",
    ):
        assert expected in shown
    assert f"{endless}  cancelled" in running.job("list")
    assert running.metric("fedveil_rounds_total") - rounds_before == running.control.show(endless).rounds_done + 2
    assert running.metric("fedveil_sites_online") == 4
    assert running.get("/healthz") == "ok\n"


def test_a_jobs_folder_is_exported_and_a_new_job_starts_from_it(running, tmp_path):
    first = running.wait_for(running.control.submit(small_job(name="first")).id, lambda job: job.state == "finished")
    running.job("export", first.id, "--out", tmp_path / "model")
    assert load_model(tmp_path / "model").name == "first"
    second = running.job("submit", tmp_path / "model/job.toml", "--from-model", tmp_path / "model").strip()
    assert 'started from "first"' in running.job("show", second, "--watch")


def test_python_submits_watches_and_fetches_as_the_commands_do(running, tmp_path):
    server, table, lines = connect(running.config), job_table(name="<i>python</i>", privacy={"epsilon": 1.0}), []
    submitted = server.submit(table)
    assert server.submit(write_job(tmp_path / "job.toml", **table), if_new=True).id == submitted.id
    job = server.watch(submitted, progress=lines.append)
    assert any("finished, 2 of 2 rounds" in line for line in lines)
    printed = json.loads(running.job("show", job.id, "--json"))
    assert job.to_pandas().set_index("figure").to_dict("index") == printed["released_metrics"] != {}
    assert server.model(job).metrics == load_model(server.export(job.id, tmp_path / "model")).metrics == job.released

    endless = server.submit(table | {"training": {"rounds": 50_000}}, from_model=tmp_path / "model")
    assert server.cancel(endless).state == "cancelled" and endless.started_from
    jobs = server.jobs()
    assert (jobs.sites_online, list(jobs.to_pandas().id[-2:])) == (tuple(SITES), [job.id, endless.id])
    for shown in (job, jobs):
        assert "&lt;i&gt;python" in shown._repr_html_() and "<i>python" in repr(shown)
    for call, message in (
        (lambda: server.watch(endless, progress=False), "was cancelled"),
        (lambda: server.export(job, tmp_path / "model"), "not empty"),
        (lambda: server.show("nope"), "no job 'nope'"),
        (lambda: server.show(7), "give a job's id"),
        (lambda: connect(tmp_path / "server.toml"), "no settings file"),
    ):
        with pytest.raises(FedveilError, match=message):
            call()


def test_a_job_without_rounds_leaves_figures_and_no_model(running, tmp_path):
    server, table = connect(running.config), job_table(privacy={"epsilon": 0.5}, training={"rounds": 0})
    counted = running.job("submit", write_job(tmp_path / "job.toml", **table)).strip()
    shown = running.job("show", counted, "--watch")
    assert "It trains nothing" in shown and "level counts 3" in shown and "Model:" not in shown
    running.job("export", counted, "--out", tmp_path / "figures")
    figures = json.loads((tmp_path / "figures/figures.json").read_text())["figures"]
    assert figures == server.show(counted).to_pandas().set_index("figure").to_dict("index")

    given = model_folder(tmp_path / "given", small_job(name="given"))
    scored = server.watch(server.submit(table, from_model=given), progress=False)
    assert "<td>balanced_accuracy</td>" in scored._repr_html_() and 'evaluated "given"' in scored.started_from[-1]
    with pytest.raises(FedveilError, match="trained nothing"):
        server.model(scored)
    assert not [job for job in (counted, scored.id) if list(running.folder.glob(f"a/state/models/{job}*"))]


def test_a_job_with_too_few_sites_waits_and_says_for_whom(running):
    running.kill("a")
    job_id = running.control.submit(small_job(task={"start": "2024-01-08"}, federation={"min_sites": 4})).id
    assert running.wait_for(job_id, lambda status: "a (offline)" in status.detail).is_waiting
    assert (running.metric("fedveil_job_waiting"), running.get("/readyz")) == (1, "ok\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDVEIL_LOG_FORMAT", "json")
        running.start("a")
    assert running.wait_for(job_id, lambda status: status.state != "running").state == "finished"
    entries = [json.loads(line) for line in (running.folder / "a.log").read_text().splitlines()]
    assert any(entry["message"].startswith("Connected") and entry["level"] == "info" for entry in entries)


def test_the_coordinator_sees_which_rule_a_job_broke(running):
    job_id = running.control.submit(small_job(privacy={"epsilon": 50.0})).id
    running.wait_for(job_id, lambda status: status.state == "failed")
    assert "Declined: a: CAP_EXCEEDED, the job would take some records past" in running.job("show", job_id)
    assert json.loads(running.job("show", job_id, "--json"))["declined"] == dict.fromkeys(SITES, "CAP_EXCEEDED")


def test_a_second_daemon_on_one_folder_is_refused(running):
    assert "already using" in refusal("site", "run", "--config", running.folder / "a/site.toml")


def test_only_the_servers_user_can_reach_the_control_socket(running):
    assert (running.folder / "server/control.sock").stat().st_mode & 0o077 == 0


def test_job_commands_explain_mistakes(running, tmp_path):
    assert "no job 'nope'" in refusal("job", "show", "nope", "--config", running.config)
    greedy = write_job(tmp_path / "job.toml", federation={"min_sites": 9})
    assert "federation.min_sites" in refusal("job", "submit", greedy, "--config", running.config)


def test_provisioning_happens_once(tmp_path):
    arguments = ["provision", tmp_path, "--site", "x", "--site", "y", "--site", "z", "--timezone", "UTC"]
    assert "--timezone" in refusal(*arguments[:-2])
    assert "fedveil site run" in fedveil(*arguments).stdout
    assert "not empty" in refusal(*arguments)
    assert "No server answers" in refusal("job", "list", "--config", tmp_path / "server/server.toml")
    assert "no file" in refusal("site", "run", "--config", tmp_path / "x/site.toml")


@pytest.mark.parametrize(("server", "ports"), [("localhost:9092", 5), ("server:9092", 1)])
def test_the_demos_members_share_a_metrics_port_only_on_separate_machines(tmp_path, server, ports):
    provision_demo(tmp_path, server, ["taxi"])
    settings = [*tmp_path.glob("*/site.toml"), tmp_path / "server/server.toml"]
    assert len({tomllib.loads(path.read_text())["metrics"].split(":")[1] for path in settings}) == ports


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fedveil_cli", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "flwr", "scipy"}
