"""`fedveil taxi forecast` and `fedveil site model`."""

import csv
import json

import pytest

from fedveil_tasks.taxi.trips import Trips, write_trips
from support.commands import fedveil, refusal
from support.jobs import small_city
from support.taxi_site import TaxiSite


@pytest.fixture
def site(tmp_path):
    site = TaxiSite(tmp_path)
    site.receive("0a0a0a0a")
    return site


def output(site, *arguments):
    done = fedveil(*arguments, cwd=site.folder)
    assert done.returncode == 0, done.stderr
    return done


def test_a_site_forecasts_and_later_sees_how_it_fared(site):
    assert "new: nothing has asked" in output(site, "site", "model", "list").stdout
    done = output(site, "taxi", "forecast", "--time", "2024-01-12T00:00", "--hours", 6, "--out", "next.csv")
    assert "stale" not in done.stderr
    assert (site.folder / "next.csv").stat().st_mode & 0o777 == 0o640
    with (site.folder / "next.csv").open() as file:
        assert {row["time"][11:13] for row in csv.DictReader(file)} == {"00", "01", "02", "03", "04", "05"}

    site.export("2024-01-13")
    done = output(site, "taxi", "forecast")
    assert "The 10 busiest of" in done.stdout
    assert "Warning: The recent data is stale" in done.stderr
    (model,) = json.loads(output(site, "site", "model", "list", "--json").stdout)["models"]
    assert (model["serving"], model["forecasts_scored"]) == (True, 6)
    assert 0 < model["metrics"]["log_loss"] < 1
    assert "no model '../x'" in refusal("site", "model", "use", "../x", "--config", site.config)


def test_a_model_forecasts_in_another_city_without_a_site(site):
    trips = small_city()["generated-1"]
    write_trips(site.folder / "north.parquet", Trips(trips.times, trips.lat + 1, trips.lon))
    given = ["--model", site.folder / "state/models/0a0a0a0a.safetensors", "--data", site.folder / "north.parquet"]
    question = ["taxi", "forecast", *given, "--lat", 31.026, "--lon", -39.971, "--time", "2024-01-15T08:00", "--json"]
    assert "lies in the model's area" in refusal(*question)
    (forecast,) = json.loads(output(site, *question, "--area=31,-40,31.05,-39.94").stdout)["forecasts"]
    assert forecast["level"] == "high"
