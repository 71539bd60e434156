"""`fedveil demo` and `fedveil local`, as real processes."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import accuracy_score, balanced_accuracy_score, log_loss

from fedveil.job import Job
from fedveil.job.planning import plan_for
from fedveil_cli.simulation.run_folder import replacing_last_run, site_folder
from fedveil_client.ledger.history import History
from fedveil_tasks.taxi.commands.demo import demo_city, write_city
from fedveil_tasks.taxi.features import build_table
from fedveil_tasks.taxi.grid import Grid
from fedveil_tasks.taxi.levels import stray_chances
from fedveil_tasks.taxi.profile import Profile
from support.commands import COMMAND, ROOT, fedveil, real_data, refusal, wait_until
from support.jobs import small_city, small_job, write_job
from support.models import model_folder


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    done = fedveil("demo", cwd=folder)
    assert done.returncode == 0, done.stderr
    out = folder / "fedveil-demo"
    return done.stdout, out, json.loads((out / "result.json").read_text())


@pytest.fixture
def arguments(tmp_path):
    write_city(tmp_path / "city.parquet", small_city())
    return ["local", write_job(tmp_path / "job.toml"), "--data", tmp_path / "city.parquet", "--out", tmp_path / "out"]


def test_the_demo_shows_its_work_and_calls_its_data_generated(demo):
    output, out, result = demo
    for expected in ("Round  1/20", "Round 20/20", "(generated data)", "model.safetensors", "demand-map.png"):
        assert expected in output
    assert f"Balanced accuracy   {result['metrics']['balanced_accuracy']:.3f}" in output
    assert (out / "demand-map.png").read_bytes().startswith(b"\x89PNG")
    assert result["generated_data"]
    assert not list(out.rglob("*.pem"))


def test_the_demo_keeps_its_epsilon_and_beats_the_table(demo):
    _, _, result = demo
    assert (result["sites"], result["rounds"], result["unit"], result["delta"]) == (4, 20, "trip", 1e-6)
    assert len(result["seconds_per_round"]) == 20
    assert 18_000 < result["parameters"] < 22_000
    for site in demo_city():
        assert 2.5 < result["epsilon_charged"][site] < result["epsilon"][site] <= 3
    assert result["metrics"]["balanced_accuracy"] > result["baseline_metrics"]["balanced_accuracy"]
    assert result["metrics"]["log_loss"] < result["baseline_metrics"]["log_loss"]


def test_the_released_metrics_estimate_the_exact_ones(demo):
    _, _, result = demo
    for name, released in result["released_metrics"].items():
        assert released["low"] < released["value"] < released["high"]
        # One and a half widths is six standard deviations.
        assert (
            0
            < abs(released["value"] - result["active_cell_metrics"][name])
            < 1.5 * (released["high"] - released["low"])
        )


def test_the_saved_model_reloaded_gives_the_reported_metrics(demo):
    """With a forward pass and a scoring loop of its own."""
    _, out, result = demo
    job = Job.from_json(json.dumps(result["job"]))
    grid, plan, tensors = Grid(job.task), plan_for(job), load_file(out / "model.safetensors")
    demands = {site: grid.locate(trips) for site, trips in demo_city().items()}
    used = np.unique(np.concatenate([demand.cells for demand in demands.values()]))

    truth, probabilities, training_levels = [], [], []
    for site, demand in demands.items():
        releases = History.read(out / result["site_folders"][site]).jobs[result["job_id"]].releases
        statistics = {name: release.value for name, release in releases.items()}
        profile = Profile.from_statistics(grid, plan, statistics, np.array(grid.training))
        rows, _ = build_table(grid, profile, demand, np.array(grid.evaluation))
        value = torch.from_numpy(rows.features)
        for layer in (0, 2, 4):
            value = (value.tanh() if layer else value) @ tensors[f"{layer}.weight"].T + tensors[f"{layer}.bias"]
        chances = (value + torch.from_numpy(rows.first_guess)).double().softmax(1).numpy()
        active = dict(zip(profile.cells, chances.reshape(len(profile.cells), -1, 4), strict=True))
        dropped = np.tile(stray_chances(job.task, profile.dropped_rate), (len(grid.evaluation), 1))
        for cell in used:
            counts = np.bincount(demand.slots[demand.cells == cell], minlength=job.task.slots)
            levels = (counts >= 1).astype(int) + (counts >= 3) + (counts >= 6)
            training_levels.append(levels[: grid.training.stop])
            truth.append(levels[grid.evaluation.start :])
            probabilities.append(active.get(cell, dropped))

    truth, probabilities = np.concatenate(truth), np.concatenate(probabilities)
    prior = np.bincount(np.concatenate(training_levels))
    assert result["metrics"] == pytest.approx(
        {
            "accuracy": accuracy_score(truth, probabilities.argmax(1)),
            "balanced_accuracy": balanced_accuracy_score(truth, (probabilities / prior).argmax(1)),
            "log_loss": log_loss(truth, probabilities),
        },
        # A near tie may fall the other way when the sums run in another order.
        abs=2e-4,
    )


@pytest.mark.slow
def test_without_a_column_the_sites_are_artificial_and_options_override_the_job(arguments, tmp_path):
    elsewhere = {"area": {"south": 1, "west": 1, "north": 1.1, "east": 1.1}, "start": "2001-01-01", "end": "2001-02-01"}
    write_job(tmp_path / "job.toml", task=elsewhere)
    overrides = [
        "--area",
        "30,-40,30.05,-39.94",
        "--start",
        "2024-01-01",
        "--end",
        "2024-01-15",
        "--timezone",
        "Asia/Tokyo",
    ]
    done = fedveil(*arguments, "--sites", 3, "--rounds", 5, *overrides)
    assert done.returncode == 0, done.stderr
    assert "3 artificial sites" in done.stdout
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert result["epsilon"] == pytest.approx({f"artificial-{n}": 3 for n in (1, 2, 3)}, abs=0.001)
    assert (result["rounds"], result["job"]["task"]["timezone"]) == (5, "Asia/Tokyo")
    assert result["noise_multiplier"] > plan_for(small_job()).round.noise_multiplier


@pytest.mark.slow
def test_a_job_without_rounds_evaluates_a_given_model_and_leaves_only_figures(arguments, tmp_path):
    write_job(tmp_path / "job.toml", training={"rounds": 0})
    given = model_folder(tmp_path / "given", small_job(name="given"))
    assert "holds a model" in refusal(*arguments[:-1], given, "--from-model", given)
    done = fedveil(*arguments, "--sites", 3, "--from-model", given)
    assert done.returncode == 0, done.stderr
    assert 'It evaluated "given"' in done.stdout and "Round" not in done.stdout
    assert {path.name for path in (tmp_path / "out").glob("*.*")} == {
        "figures.csv", "figures.json", "result.json", "server.log",
    }  # fmt: skip
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert result["released_metrics"].keys() == result["metrics"].keys() != set()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--start", "2020-01-01", "--end", "2020-02-01"], "to 2024-01-14, which --start 2024-01-01 --end 2024-01-15"),
        (["--area", "1,1,1.1,1.1"], "Most trips lie within --area=30.00,-40.00,30.05,-39.94"),
        (["--end", "2024-03-01"], "No trip falls in the test part"),
        (["--site-column", "firm"], "'company'"),
        (["--site-column", "company", "--sites", "5"], "names 4 site"),
        (["--site-column", "company", "--closed", "Nobody=2024-01-05"], "no site 'nobody'. The sites are: generated-"),
        (["--column", "when=Began"], "'when' is no role; the roles are: pickup_time"),
        (["--area", "1,2"], "SOUTH,WEST,NORTH,EAST"),
    ],
    ids=["period", "area", "test hours", "column", "sites", "closed", "role", "malformed area"],
)
def test_a_run_that_cannot_work_says_why(arguments, tmp_path, options, message):
    assert message in refusal(*arguments, *options)
    assert not (tmp_path / "out").exists()


def test_a_run_replaces_the_last_one_wholly_or_not_at_all(tmp_path):
    def run(sites, text, stop=False):
        with replacing_last_run(tmp_path) as folder:
            for number in range(1, sites + 1):
                site_folder(folder, number).mkdir(parents=True)
                (site_folder(folder, number) / "site.log").write_text(text)
            if stop:
                raise KeyboardInterrupt

    def files():
        return {str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("*.*")}

    run(2, "first")
    (tmp_path / "sites/notes.txt").write_text("mine")
    before = files()
    with pytest.raises(KeyboardInterrupt):
        run(1, "second", stop=True)
    assert files() == before | {"unfinished-run/sites/01/site.log": "second"}
    run(1, "third")
    assert files() == {"sites/01/site.log": "third", "sites/notes.txt": "mine"}
    assert not (tmp_path / "sites/02").exists()


def is_running(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(status.strip()) and not status.strip().startswith("Z")


def children_of(pid):
    return subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout.split()


@pytest.mark.parametrize(
    "stop",
    [signal.SIGINT, *(pytest.param(each, marks=pytest.mark.slow) for each in (signal.SIGKILL, None))],
    ids=["Ctrl-C", "kill -9", "a site dies"],
)
def test_no_process_is_left_behind(arguments, tmp_path_factory, stop):
    scratch = tmp_path_factory.mktemp("t")
    command = [*COMMAND, *map(str, arguments), "--site-column", "company", "--sites", "3", "--rounds", "5000"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}, **options) as run:
        try:
            assert any(line.startswith("Round") for line in run.stdout)
            (forker,) = children_of(run.pid)
            children = [forker, *children_of(forker)]
            assert len(children) == 5
            if stop:
                os.killpg(run.pid, stop)
            else:
                os.kill(int(children[2]), signal.SIGKILL)
            _, errors = run.communicate(timeout=60)
        finally:
            run.kill()
    if stop == signal.SIGINT:
        assert (run.returncode, errors) == (130, "Interrupted.\n")
        assert not any(map(is_running, children))
        assert not list(scratch.iterdir())
    if stop is None:
        assert "stopped with status -9" in errors
    wait_until(lambda: not any(map(is_running, children)), 60)


@pytest.mark.slow
def test_chicago_beats_the_table_with_its_four_largest_companies(tmp_path):
    data = real_data("taxi/chicago_2019h1.parquet")
    job = ROOT / "examples/chicago.toml"
    done = fedveil(
        "local", job, "--data", data, "--site-column", "company", "--sites", 4, "--rounds", 8, "--out", tmp_path
    )
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "result.json").read_text())
    assert set(result["epsilon"]) - set(result["scored"]["sites"]) == {"Globe Taxi"}
    assert result["scored"]["cells"] == 77
    assert result["metrics"]["balanced_accuracy"] > result["baseline_metrics"]["balanced_accuracy"]
    assert result["metrics"]["log_loss"] < result["baseline_metrics"]["log_loss"]
