"""The folder that a job leaves, and its card."""

import json

import numpy as np
import pytest
from markdown_it import MarkdownIt
from pyproj import Proj
from safetensors.torch import save_file

import fedveil
from fedveil import FedveilError
from fedveil.job import Job
from fedveil.models.file import Estimate, read_model, save_personalised
from fedveil.models.folder import MODEL_FILE, write_model_folder
from fedveil_tasks.taxi.grid import Grid
from support.hospital import EVERY_MODALITY, kidney_job
from support.jobs import small_job
from support.models import NO_NOISE, command, model_file, model_folder
from support.taxi_site import TaxiSite

HOSTILE = "<img src=x> [a](http://b.example) *c* _d_ `e` | &amp; ~~f~~ \\ #"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def card_in(folder):
    return json.loads((folder / "model-card.json").read_text()), (folder / "model-card.md").read_text()


def test_the_card_has_the_metrics_and_the_guarantee(tmp_path):
    released = {"accuracy": Estimate(0.8, 0.75, 0.85)}
    folder = model_folder(tmp_path / "m", small_job(), released, sites=["a", "b"], note="Cancelled after round 2.")
    card, text = card_in(folder)
    assert set(card["files"]) == set(contents(folder))
    assert (card["version"], card["sites"], card["rounds"]) == (1, ["a", "b"], 2)
    assert card["metrics"] == {"accuracy": {"value": 0.8, "low": 0.75, "high": 0.85}}
    assert [(each["epsilon"], each["delta"], each["unit"]) for each in card["guarantee"]["jobs"]] == [(3, 1e-6, "trip")]
    for said in ("epsilon 3.00 per trip", "| 0.800 | 0.750 to 0.850 |", "2024-01-01 to 2024-01-14", "Cancelled after"):
        assert said in text


def test_a_card_without_noise_claims_nothing(tmp_path):
    card, text = card_in(model_folder(tmp_path / "m", kidney_job(privacy=NO_NOISE)))
    assert card["guarantee"]["jobs"][0]["epsilon"] == "Infinity"
    assert all(said in text for said in ("There is no privacy guarantee", "There are none", "no medical device"))
    assert "differentially private" not in text


def test_names_stay_text(tmp_path):
    folder = model_folder(tmp_path / "m", small_job(name=HOSTILE), sites=[HOSTILE], note=f"x\n\n# {HOSTILE}")
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(card_in(folder)[1])
    lines = [token.children for token in tokens if token.children and "img" in token.content]
    assert [[(part.type, part.content) for part in line] for line in lines] == [
        [("text", f"{start}{HOSTILE}")] for start in ("Model card: ", "Sites: ", "How it ended: x  # ")
    ]


@pytest.mark.parametrize(
    "job", [small_job(recur={"every": "week"}), small_job(privacy=NO_NOISE), kidney_job(task=EVERY_MODALITY)]
)
def test_the_folders_job_is_the_same_job(tmp_path, job):
    again, but = Job.from_file(model_folder(tmp_path / "m", job) / "job.toml"), {"task": {"catalogue"}}
    assert again.model_dump(exclude=but) == job.model_dump(exclude=but)


def test_the_grids_file_alone_finds_the_same_cells(tmp_path):
    grid = json.loads((model_folder(tmp_path / "m", small_job()) / "grid.json").read_text())
    lat, lon = np.random.default_rng(0).uniform((30, -40), (30.05, -39.94), (200, 2)).T
    x, y = Proj(grid["projection"])(lon, lat)
    row, column = (y - grid["origin"]["y"]) // grid["cell_metres"], (x - grid["origin"]["x"]) // grid["cell_metres"]
    np.testing.assert_array_equal(row * grid["columns"] + column, Grid(small_job().task).cell_of(lat, lon))


def test_writing_again_in_place_changes_nothing(tmp_path):
    folder = model_folder(tmp_path / "m", small_job())
    (folder / "mine.txt").write_text("mine")
    before = contents(folder)
    write_model_folder(folder / MODEL_FILE, folder, "0a0a0a0a")
    assert contents(folder) == before


def test_a_personalised_model_gets_no_folder_and_does_not_load(tmp_path):
    save_personalised(tmp_path / "own", small_job().task.build().model(), small_job())
    with pytest.raises(FedveilError, match="personalised"):
        write_model_folder(tmp_path / "own", tmp_path / "m", "0a0a0a0a")
    with pytest.raises(FedveilError, match="personalised"):
        fedveil.load_model(tmp_path / "own")
    assert not (tmp_path / "m").exists()


def rewrite(folder, **header):
    (folder / "model-card.json").unlink()
    tensors = {name: each.clone() for name, each in read_model(folder / MODEL_FILE).tensors.items()}
    save_file(tensors, folder / MODEL_FILE, {"fedveil_format": "1", "job": small_job().to_json()} | header)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / MODEL_FILE).unlink(), "There is no model"),
        (lambda folder: (folder / MODEL_FILE).write_bytes((folder / MODEL_FILE).read_bytes()[:-9]), "is damaged"),
        (lambda folder: model_file(folder / MODEL_FILE, small_job(), seed=1), "is not the model that"),
        (lambda folder: (folder / "model-card.json").write_text("[1"), "is damaged"),
        (lambda folder: (folder / "model-card.json").write_text('{"version": 2}'), "Upgrade"),
        (lambda folder: rewrite(folder, fedveil_format="2"), "Upgrade"),
        (lambda folder: rewrite(folder, rounds="many"), "header is damaged"),
        (lambda folder: rewrite(folder, job=small_job(task={"hidden": [9]}).to_json()), "do not fit"),
    ],
)
def test_a_bad_folder_gets_a_message(tmp_path, damage, message):
    damage(model_folder(tmp_path / "m", small_job()))
    with pytest.raises(FedveilError, match=message):
        fedveil.load_model(tmp_path / "m")


def test_a_site_exports_the_shared_model_and_only_to_an_empty_folder(tmp_path):
    site, out = TaxiSite(tmp_path), tmp_path / "out"
    site.receive("0a0a0a0a")
    export = ["site", "model", "export", "--config", site.config, "--out", out]
    with pytest.raises(FedveilError, match="There is no model"):
        command(*export, "personalised/0a0a0a0a")
    command(*export, "0a0a0a0a")
    assert (out / MODEL_FILE).read_bytes() == (tmp_path / "state/models/0a0a0a0a.safetensors").read_bytes()
    assert card_in(out)[0]["job_id"] == "0a0a0a0a"
    with pytest.raises(FedveilError, match="not an empty folder"):
        command(*export, "0a0a0a0a")
