"""A job that starts from a model: what must match, and what is then claimed."""

import hashlib
import math
import re
from types import SimpleNamespace

import pytest
import torch

import fedveil
from fedveil import FedveilError
from fedveil.job import MAX_ANCESTORS, Job
from fedveil.models.file import read_model, save_model
from fedveil.models.folder import MODEL_FILE, check_start, start_from
from fedveil_tasks.nephropathy.pages.report import render_report
from support.hospital import EVERY_MODALITY, kidney_job
from support.jobs import small_job, write_job
from support.models import NO_NOISE, model_file, model_folder

CATALOGUE = """
version = 1
name = "own"
detection = { title = "Ill" }
[features]
age = { title = "Age", unit = "years", range = [0, 120], centre = 60, scale = 15 }
sex = { title = "Sex", kind = "category", levels = { female = ["f"], male = ["m"] } }
"""


def test_every_ancestor_is_kept_and_one_without_noise_is_never_hidden(tmp_path):
    first = model_folder(tmp_path / "first", small_job(name="first", privacy=NO_NOISE))
    second, content = start_from(small_job(name="second", privacy={"epsilon": 1.0}), first)
    assert content == (first / MODEL_FILE).read_bytes()
    assert second.started_from[0].sha256 == hashlib.sha256(content).hexdigest()
    third, _ = start_from(small_job(name="third"), model_file(tmp_path / "second", second))
    folder = model_folder(tmp_path / "third", third)

    jobs = fedveil.load_model(folder).guarantee.jobs
    assert [(each.name, each.epsilon) for each in jobs] == [("third", 3), ("second", 1), ("first", math.inf)]
    text = (folder / "model-card.md").read_text()
    for said in ("covers this job alone", "epsilon 1.00 per trip", "no guarantee for any trip in its records"):
        assert said in text
    assert "The model is differentially private" not in text
    assert Job.from_file(folder / "job.toml") == small_job(name="third")


def test_the_report_does_not_say_that_the_jobs_epsilon_covers_the_model(tmp_path, monkeypatch):
    # Finding the real plan's noise takes seconds.
    plan = SimpleNamespace(has_noise=True, epsilon=3.0, delta=1e-6, unit="patient")
    monkeypatch.setattr("fedveil_tasks.nephropathy.pages.report.plan_for", lambda _: plan)
    job, _ = start_from(kidney_job(), model_file(tmp_path / "first", kidney_job(privacy=NO_NOISE)))
    page = render_report(read_model(model_file(tmp_path / "second", job)), "title")
    assert "covers this job alone" in page
    assert "no guarantee for any patient in its records" in page
    assert "That covers the model" not in page


def test_ancestors_cannot_be_made_up_or_left_out(tmp_path):
    with pytest.raises(FedveilError, match="only --from-model"):
        Job.from_file(write_job(tmp_path / "job.toml", started_from=[]))
    job, content = start_from(small_job(), model_file(tmp_path / "m", small_job(privacy=NO_NOISE)))
    check_start(Job.from_json(job.to_json()), content)
    flattered = job.started_from[0].model_copy(update={"epsilon": 1.0, "delta": 1e-6})
    for claimed in ((), (flattered,)):
        with pytest.raises(FedveilError, match="does not describe"):
            check_start(job.model_copy(update={"started_from": claimed}), content)


def test_a_line_that_is_too_long_is_refused_and_not_cut(tmp_path):
    job, _ = start_from(small_job(), model_file(tmp_path / "m", small_job()))
    model_file(tmp_path / "m", job.model_copy(update={"started_from": job.started_from * MAX_ANCESTORS}))
    with pytest.raises(FedveilError, match="past the limit"):
        start_from(small_job(), tmp_path / "m")


def test_weights_must_be_finite(tmp_path):
    network = small_job().task.build().model()
    torch.nn.init.constant_(network[0].bias, math.nan)
    save_model(tmp_path / "m", network, small_job(), 1, [])
    with pytest.raises(FedveilError, match="not finite"):
        start_from(small_job(), tmp_path / "m")


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"features": ["sex", "age", "hba1c", "insulin", "bun"]}, "task.features"),
        ({"outputs": ["progression"]}, "task.outputs"),
        ({"years": 3}, "task.years"),
        ({"text": None}, "task.text"),
        ({"series": EVERY_MODALITY["series"] | {"step_days": 30.0}}, "task.series.step_days"),
    ],
)
def test_a_job_whose_inputs_or_outputs_mean_something_else_is_refused(tmp_path, change, key):
    model = model_file(tmp_path / "m", kidney_job(task=EVERY_MODALITY))
    with pytest.raises(FedveilError, match=re.escape(f"{key} =")):
        start_from(kidney_job(task=EVERY_MODALITY | change), model)


def test_another_task_is_refused_both_ways(tmp_path):
    for job, trained in ((small_job(), kidney_job()), (kidney_job(), small_job())):
        with pytest.raises(FedveilError, match=f"task.kind = {trained.task.kind}"):
            start_from(job, model_file(tmp_path / "m", trained))


def test_a_catalogue_may_change_how_files_are_read_but_not_what_an_input_means(tmp_path):
    def job_with(old="", new="", **task):
        (tmp_path / "own.toml").write_text(CATALOGUE.replace(old, new))
        return kidney_job(task={"catalogue": str(tmp_path / "own.toml"), **task})

    model = model_file(tmp_path / "m", job_with())
    job, _ = start_from(job_with('"Age"', '"Age", aliases = ["alter"]', cohorts=["2020"]), model)
    assert job.started_from[0].period.endswith("2010-01-01 to 2017-12-31")
    for old, new, key in (
        ("centre = 60", "centre = 50", "features.age.centre"),
        ('female = ["f"], male = ["m"]', 'male = ["m"], female = ["f"]', "features.sex.levels"),
        ('"Ill"', '"Blind"', "detection.title"),
    ):
        with pytest.raises(FedveilError, match=key):
            start_from(job_with(old, new), model)
