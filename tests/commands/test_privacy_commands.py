import json
import os
import subprocess
import sys

import pytest
from opacus.accountants import RDPAccountant

from fedveil.job.planning import plan_for
from fedveil.privacy.display import show_left, show_spent
from support.commands import ROOT, fedveil, refusal
from support.jobs import small_job, write_job
from support.models import command


def calculate(noise, rate, steps, delta, *more):
    options = ["--noise", noise, "--sample-rate", rate, "--steps", steps, "--delta", delta]
    done = fedveil("privacy", "epsilon", *options, *more, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


@pytest.mark.parametrize(("noise", "rows", "epsilon"), [(2, 1, 2.38), (7, 4, 2.74), (7, 8, 5.93)])
def test_the_calculator_gives_the_reference_values(noise, rows, epsilon):
    assert calculate(noise, 0.02, 600, 1e-6, "--rows-changed", rows) == {"epsilon": pytest.approx(epsilon, abs=0.006)}


@pytest.mark.parametrize(("noise", "rate", "steps"), [(1, 32 / 450, 28), (0.6, 0.004, 5000), (4, 1, 10)])
def test_without_rows_it_equals_opacus(noise, rate, steps):
    oracle = RDPAccountant()
    oracle.history = [(noise, rate, steps)]
    assert calculate(noise, rate, steps, 1e-5)["epsilon"] == pytest.approx(oracle.get_epsilon(1e-5), rel=0.015)


def test_no_noise_is_an_infinite_epsilon_in_valid_json():
    assert calculate(0, 0.5, 1, 1e-5) == {"epsilon": "Infinity"}


@pytest.mark.parametrize(
    "change",
    [("--noise", "nan"), ("--sample-rate", 1.5), ("--steps", 0), ("--delta", 1), ("--rows-changed", 10**9)],
    ids=str,
)
def test_the_calculator_names_a_bad_option(change):
    options = {"--noise": 1, "--sample-rate": 0.1, "--steps": 1, "--delta": 1e-5} | dict([change])
    assert f"{change[0]} must be" in refusal("privacy", "epsilon", *(part for pair in options.items() for part in pair))


def test_the_plan_shown_is_the_plan_that_sites_run(tmp_path):
    sections = {"training": {"rounds": 300, "retries": 30}, "task": {"lags": [1, 24]}}
    shown = json.loads(fedveil("privacy", "plan", write_job(tmp_path / "job.toml", **sections), "--json").stdout)
    plan = plan_for(small_job(**sections))
    assert (shown["epsilon"], shown["noise_multiplier"]) == (plan.epsilon, plan.round.noise_multiplier)
    shares = {name: part["share"] for name, part in shown["parts"].items()}
    assert shares == pytest.approx({"training": 0.655, "retries": 0.065, "counts": 0.25, "evaluation": 0.03}, abs=0.004)
    assert sum(shares.values()) == pytest.approx(1)
    assert shown["epsilon_without_retries"] < shown["epsilon"]
    assert shown["reads"]["evaluation"] == [{"start": "2024-01-11", "end": "2024-01-15"}]


def test_the_plan_of_a_job_without_noise_says_so(tmp_path):
    (tmp_path / "job.toml").write_text(
        write_job(tmp_path / "job.toml").read_text().replace("epsilon = 3.0\ndelta = 1e-06", "noise = false")
    )
    assert "no guarantee for any trip" in fedveil("privacy", "plan", tmp_path / "job.toml").stdout
    assert json.loads(fedveil("privacy", "plan", tmp_path / "job.toml", "--json").stdout)["epsilon"] == "Infinity"


def test_a_name_that_the_terminal_cannot_show(tmp_path):
    job, environment = write_job(tmp_path / "job.toml", name="Zoë 🚕"), os.environ | {"PYTHONIOENCODING": "ascii"}
    assert fedveil("privacy", "plan", job, env=environment).stdout.startswith(r"Zo\xeb")
    assert json.loads(fedveil("privacy", "plan", job, "--json", env=environment).stdout)["name"] == "Zoë 🚕"


def test_the_plan_waits_for_no_heavy_import():
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "fedveil_cli",
        "privacy",
        "plan",
        ROOT / "examples/chicago.toml",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "epsilon 3.00 per trip" in done.stdout
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "scipy", "duckdb"}


def test_rounding_never_flatters():
    assert [show_spent(value) for value in (0, 0.07, 2.001, 3)] == ["0.00", "0.07", "2.01", "3.00"]
    assert [show_left(value) for value in (0, 0.29, 2.009)] == ["0.00", "0.29", "2.00"]


def test_the_plan_of_a_job_without_rounds_speaks_of_no_training(tmp_path):
    shown = command("privacy", "plan", write_job(tmp_path / "job.toml", training={"rounds": 0}))
    assert "counts  100.0%" in shown
    assert not [word for word in ("training", "step", "retry") if word in shown.lower()]
