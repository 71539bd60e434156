"""A site with several studies of one task: each is answered from its own models, and only from those."""

import json

import pytest
import tomli_w

from fedveil import load_model
from fedveil.errors import FedveilError
from fedveil_client.serving.registry import NoModel
from support.hospital import kidney_job, make_hospitals
from support.hospital_site import HospitalSite
from support.models import command
from support.taxi_site import TaxiSite, moment


@pytest.fixture
def site(tmp_path):
    return HospitalSite(tmp_path)


def test_a_running_service_never_takes_up_another_studys_model(site):
    site.offer("kidneys", "heart")
    kidneys, heart = site.service("kidneys"), site.service(dataset="heart")
    site.receive("h1", dataset="heart")
    assert heart.refresh().model == "h1"
    with pytest.raises(NoModel, match=r"for the study kidneys.*other studies are: heart"):
        kidneys.refresh()
    site.receive("k1", dataset="kidneys")
    site.receive("h2", dataset="heart")
    assert site.model("use", "h2") == "Model h2 now serves the study heart, in place of h1.\n"
    assert (kidneys.refresh().model, heart.refresh().model) == ("k1", "h2")


def test_a_command_that_could_mean_either_study_asks_which(site, tmp_path):
    site.offer("kidneys")
    site.receive("k1")
    running = site.service()
    assert running.refresh().model == "k1"
    site.receive("s1", study="stroke")
    predict = ["nephropathy", "predict", "--json", "--config", site.config]
    with pytest.raises(FedveilError, match=r"Name one with --study: kidneys, stroke \(data set kidneys\)"):
        command(*predict)
    assert json.loads(command(*predict, "--study", "stroke"))["model"] == "job-s1"
    assert running.refresh().model == "k1"
    with pytest.raises(FedveilError, match="one study with --study"):
        site.model("export", "--out", tmp_path / "out")
    site.model("export", "--study", "stroke", "--out", tmp_path / "out")
    assert load_model(tmp_path / "out").name == "job-s1"


def test_a_data_set_that_takes_anothers_place_does_not_inherit_its_service_or_its_model(site):
    site.offer("kidneys")
    site.receive("k1")
    site.service().refresh()
    site.offer("heart")
    site.receive("h1")
    with pytest.raises(FedveilError, match="Name one with --study: heart, kidneys"):
        site.service()
    with pytest.raises(FedveilError, match="no longer have the data set"):
        site.service("kidneys")
    assert site.service("heart").refresh().model == "h1"
    assert "data set kidneys, which the settings no longer have" in site.model("list")


def test_a_model_that_may_be_of_either_data_set_waits_for_the_operator(site):
    site.offer("kidneys", "heart")
    site.receive("m1")
    for study in ("kidneys", "heart"):
        with pytest.raises(NoModel):
            site.service(study).refresh()
    with pytest.raises(FedveilError, match="--dataset: kidneys, heart"):
        site.model("use", "m1")
    site.model("use", "m1", "--dataset", "heart")
    assert site.service("heart").refresh().model == "m1"
    with pytest.raises(FedveilError, match="serves the study heart"):
        site.model("use", "m1", "--dataset", "kidneys")


def test_the_list_shows_each_study_with_the_model_that_serves_it(site):
    site.offer("kidneys", "heart")
    for model, dataset in (("k1", "kidneys"), ("h1", "heart"), ("k2", "kidneys")):
        site.receive(model, dataset=dataset)
    site.service("kidneys").refresh()
    listed = json.loads(site.model("list", "--json"))["models"]
    assert {each["id"]: (each["study"], each["serving"]) for each in listed} == {
        "k1": ("kidneys", True),
        "h1": ("heart", False),
        "k2": ("kidneys", False),
    }
    shown = site.model("list", "--study", "kidneys")
    assert shown.startswith("Study kidneys") and "k2" in shown and "h1" not in shown
    with pytest.raises(FedveilError, match="studies with models are: heart, kidneys"):
        site.model("list", "--study", "liver")


def test_a_model_is_filed_under_the_data_set_that_its_job_was_charged_to(federation):
    make_hospitals(federation)
    model = federation.run(kidney_job(training={"rounds": 1})).id
    site = federation.folder / "a"
    source = {"task": "nephropathy", "epsilon_cap": 5.0, "delta": 1e-6, "path": "simulated-patients.csv"}
    (site / "site.toml").write_text(tomli_w.dumps({"datasets": dict.fromkeys(("heart", "kidneys"), source)}))
    (listed,) = json.loads(command("site", "model", "list", "--json", "--config", site / "site.toml"))["models"]
    assert (listed["id"], listed["dataset"]) == (model, "kidneys")


def test_a_better_forecaster_of_another_study_displaces_none(tmp_path):
    site, now = TaxiSite(tmp_path), moment("2024-01-12T00:10")
    site.receive("poor", 3)
    running = site.service()
    assert running.refresh(now).model == "poor"
    site.receive("good", 0, study="airport")
    assert (running.refresh(now).model, site.service("airport").refresh(now).model) == ("poor", "good")
