"""`fedveil.load_model`, which must give what the commands give."""

import json
import math
import subprocess
import sys
from dataclasses import asdict
from datetime import date, datetime

import duckdb
import numpy as np
import pandas as pd
import pytest
import torch
from pydantic_core import to_jsonable_python

import fedveil
from fedveil_tasks.nephropathy.simulated import write_cohort
from fedveil_tasks.taxi.trips import write_trips
from support.browser import open_page
from support.hospital import EVERY_MODALITY, kidney_job
from support.jobs import small_city, small_job
from support.models import command, model_folder
from support.taxi_site import OFFICES

RELEASED = {
    "calibration_intercept": fedveil.Estimate(0.5, 0.4, 0.6),
    "calibration_slope": fedveil.Estimate(2.0, 1.9, 2.1),
}


@pytest.fixture(scope="module")
def taxis(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taxis")
    write_trips(folder / "trips.parquet", small_city()["generated-1"])
    job = small_job(task={"lags": [1]}, personalisation={"steps": 5})
    return model_folder(folder / "model", job), folder / "trips.parquet"


@pytest.fixture(scope="module")
def kidneys(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("kidneys") / "model", kidney_job(task=EVERY_MODALITY), RELEASED)


def test_importing_the_package_is_light():
    script = "import sys, fedveil; fedveil.load_model, fedveil.FedveilError; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numpy", "pydantic", "pandas"} & set(loaded)


def test_every_public_name_is_there_and_no_other():
    assert [getattr(fedveil, name).__name__ for name in fedveil.__all__] == fedveil.__all__
    assert not hasattr(fedveil, "Model")
    released = "CellForecast Driver Estimate FedveilError Forecast Guarantee JobGuarantee NephropathyModel PatientRisk"
    imported = {}
    exec("from fedveil import *", imported)
    assert {*released.split(), "Risks", "TaxiModel", "load_model"} <= imported.keys() & set(dir(fedveil))


def test_a_model_tells_its_facts_and_they_cannot_be_changed(kidneys):
    model = fedveil.load_model(str(kidneys / "model.safetensors"))
    assert isinstance(model, fedveil.NephropathyModel)
    assert (model.name, model.task, model.metrics) == ("kidneys", "nephropathy", RELEASED)
    assert "epsilon 3.00 per patient" in str(model.guarantee)
    with pytest.raises(TypeError):
        model.metrics["auc"] = None


def test_a_forecast_is_the_commands_and_leaves_the_callers_torch_alone(taxis):
    folder, trips = taxis
    options = ["--model", folder, "--data", trips, "--time", "2024-01-15T08:00", "--hours", 2, "--json"]
    printed, random_state = json.loads(command("taxi", "forecast", *options)), torch.get_rng_state()
    model = fedveil.load_model(folder)
    with torch.inference_mode():
        forecast = model.predict(trips, time="2024-01-15T08:00", hours=2)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [asdict(each) for each in forecast.cells] == [
        row | {"time": datetime.fromisoformat(row["time"]), "probabilities": tuple(row["probabilities"].values())}
        for row in printed["forecasts"]
    ]
    assert (forecast.stale, list(forecast.warnings)) == (printed["stale"], printed["warnings"])

    (one,) = model.predict(str(trips), time=datetime(2024, 1, 15, 8), **OFFICES).cells
    same = next(each for each in forecast.cells if each.cell == one.cell)
    assert (one.level, one.probabilities) == ("high", pytest.approx(same.probabilities, abs=1e-5))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lat": 30.0}, "both lat and lon"),
        ({"time": "soon"}, "time:"),
        ({"hours": 49}, "1 to 48"),
        ({"hours": 1.5}, "whole number"),
        ({"site": "a"}, "both site_column and site"),
        ({"area": (1, 2)}, "area:"),
        ({"timezone": "Mars"}, "no time zone"),
        ({"reading": {"colums": {}}}, "colums: there is no such key"),
        ({"data": "nowhere.csv"}, "nowhere.csv"),
        ({"data": [{}]}, "give a path"),
        ({"data": pd.DataFrame({"fare": [1]})}, "^The DataFrame has no pickup_time column"),
    ],
)
def test_a_mistake_in_a_forecast_is_a_fedveil_error(taxis, given, message):
    with pytest.raises(fedveil.FedveilError, match=message):
        fedveil.load_model(taxis[0]).predict(**{"data": taxis[1]} | given)


def test_risks_are_the_commands(kidneys, tmp_path):
    keys = write_cohort(tmp_path, 10, 0, ["simulated-referral"])
    table, attached = tmp_path / keys["path"], {name: tmp_path / keys[name]["path"] for name in ("labs", "fundus")}
    options = [part for name, path in attached.items() for part in (f"--{name}", path)]
    printed = json.loads(command("nephropathy", "predict", kidneys, "--data", table, *options, "--json"))
    reading = {name: {"path": path} for name, path in attached.items()}
    risks = to_jsonable_python(fedveil.load_model(kidneys).predict(table, reading=reading))

    for row in printed["predictions"]:
        del row["kidneys"]
    assert risks.pop("patients") == printed["predictions"]
    assert risks == {key: printed[key] for key in risks}
    assert risks["calibration"].startswith("Corrected")


def test_rows_are_read_as_a_table_is(kidneys, tmp_path):
    model = fedveil.load_model(kidneys)
    (tmp_path / "a.csv").write_text("id,date,age,sex,hba1c,insulin\na,2020-03-04,63,f,8.1,1\nb,,,,,\nc,,70,,,0\n")
    rows = [
        {"id": "a", "date": date(2020, 3, 4), "age": np.int64(63), "sex": "f", "hba1c": 8.1, "insulin": True},
        {"id": "b"},
        {"id": "c", "age": 70.0, "sex": None, "hba1c": math.nan, "insulin": 0.0},
    ]
    risks = model.predict(iter(rows))
    assert risks == model.predict(tmp_path / "a.csv")
    assert [each.risk is None for each in risks.patients] == [False, True, False]
    assert model.predict(rows[0]).patients[0].risk == pytest.approx(risks.patients[0].risk, abs=1e-5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no rows"),
        (["age"], "a DataFrame, a row"),
        ({"age": [1, 2]}, "a DataFrame, a row"),
        (None, "give a path"),
        ({"age": None}, "No row"),
        (pd.DataFrame(), "no columns"),
        (pd.DataFrame({"age": []}), "no rows"),
        (pd.DataFrame([[1, 2]], columns=["age", "AGE"]), "more than one column named 'age'"),
        (pd.DataFrame({"colour": ["red"]}), "^The DataFrame has none of the columns"),
    ],
)
def test_a_mistake_in_rows_is_a_fedveil_error(kidneys, data, message):
    with pytest.raises(fedveil.FedveilError, match=message):
        fedveil.load_model(kidneys).predict(data)


def test_a_dataframe_gives_the_risks_of_the_same_table_in_a_file(kidneys, tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text(
        "id,date,age,sex,hba1c,insulin,text,7\n"
        '11,2020-03-04,63,f,8.1,1,"Foot ulcer, ""deep"".\nNo retinopathy,1,2",x\n'
        "12,,,,,,,\n"
        "13,2021-12-01,70,m,,0,Stable,\n"
    )
    frame = pd.DataFrame(
        {
            "date": pd.to_datetime(["2020-03-04", None, "2021-12-01"]),
            "age": pd.array([63, pd.NA, 70], "Int64"),
            "sex": pd.Categorical(["f", None, "m"]),
            "hba1c": np.array([8.1, np.nan, np.nan], np.float32),
            "insulin": pd.array([True, pd.NA, False], "boolean"),
            "text": pd.array(['Foot ulcer, "deep".\nNo retinopathy,1,2', pd.NA, "Stable"], "string"),
            7: ["x", None, math.nan],
        },
        index=pd.Index([11.0, 12.0, 13.0], name="id"),
    )
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    model, before = fedveil.load_model(kidneys), frame.copy()
    risks = model.predict(frame)
    assert risks == model.predict(tmp_path / "a.csv", reading={"multiline_cells": True})
    assert risks.patients != model.predict(frame.drop(columns="text")).patients
    pd.testing.assert_frame_equal(frame, before)
    assert not list(temporary.iterdir())

    table = risks.to_pandas()
    assert (list(table.id), list(table.risk.isna())) == (["11", "12", "13"], [False, True, False])
    assert table.risk[0] == risks.patients[0].risk


def test_every_row_of_a_dataframe_keeps_its_place(kidneys):
    frame = pd.DataFrame(
        {("age", ""): [None, 63, None], ("odd", "\ud800"): [None, [1, b"\xff"], None]}, index=[5, 5, 0]
    )
    risks = fedveil.load_model(kidneys).predict(frame)
    assert [(each.row, each.risk is None) for each in risks.patients] == [(1, True), (2, False), (3, True)]


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_a_dataframe_gives_the_forecast_of_the_same_trips_in_a_file(taxis, zone):
    model, frame = fedveil.load_model(taxis[0]), duckdb.read_parquet(str(taxis[1])).df()
    for time in frame.select_dtypes(["datetime", "datetimetz"]).columns if zone else ():
        frame[time] = pd.to_datetime(frame[time], utc=True).dt.tz_convert(zone)
    forecast = model.predict(frame, time="2024-01-15T08:00")
    assert forecast.cells == model.predict(taxis[1], time="2024-01-15T08:00").cells
    assert list(forecast.to_pandas().p_high) == [cell.probabilities[3] for cell in forecast.cells]
    assert forecast.cells[0].level in repr(forecast)


def test_results_display_as_tables_in_which_text_stays_text(kidneys, tmp_path):
    model, hostile = fedveil.load_model(kidneys), "<img src=x onerror=alert(1)>\x1b[2J"
    risks = model.predict(pd.DataFrame({"id": [hostile, "y" * 500, *range(998)], "age": 60}))
    shown = "".join(each._repr_html_() for each in (risks, model.metrics, model.guarantee))
    (tmp_path / "cells.html").write_text(shown)
    with open_page((tmp_path / "cells.html").as_uri()) as page:
        patients, metrics, guarantee = (table.locator("tr").all_inner_texts() for table in page.locator("table").all())
        assert not page.locator("img").count()
    assert (len(patients), len(risks.to_pandas())) == (22, 1000)
    assert "<img src=x" in patients[1] and len(patients[2]) < 300 and "and 980 more" in patients[-1]
    assert metrics[2].split() == ["calibration_slope", "2.0000", "1.9000", "2.1000"]
    assert "3.00" in guarantee[1]
    assert "\x1b" not in repr(risks) and len(repr(risks).splitlines()) < 50
