import numpy as np
import pytest

from fedveil.errors import FedveilError
from fedveil.job import Job
from fedveil.plugin.cohorts import days_of
from fedveil_tasks.nephropathy import kidney
from fedveil_tasks.nephropathy.catalogue import hash_of, parse_catalogue, read_catalogue
from support.commands import real_data
from support.hospital import kidney_job, write_kidney_job

OWN = """version = 1
name = "own"
detection = { title = "Ill" }
features.age = { title = "Age", range = [0, 120], centre = 60, scale = 10 }
"""


@pytest.mark.parametrize(
    ("creatinine", "age", "is_female", "published"),
    # What the National Kidney Foundation's calculator gives, as recorded in other projects' published tests.
    [(1.09, 55, 0, 80), (85 / 88.4, 65, 1, 66), (1.2, 55, 1, 53), (1, 30, 0, 104), (3.2, 75, 0, 19), (4, 50, 1, 13)],
)
def test_egfr_is_ckd_epi_2021(creatinine, age, is_female, published):
    assert round(float(kidney.egfr(creatinine, age, is_female))) == published


def test_egfr_below_each_sexs_knot_follows_the_published_exponents():
    assert kidney.egfr([0.35, 0.45], 18, [1, 0]) == pytest.approx(
        142 * 0.9938**18 * np.array([1.012 * 2**0.241, 2**0.302])
    )


def test_egfr_is_not_given_for_a_child_or_without_the_sex():
    assert np.isnan(kidney.egfr([1, 1], [17, 50], [0, np.nan])).all()


def test_the_kdigo_categories_change_at_their_published_limits():
    rates = {90: "G1", 89.9: "G2", 60: "G2", 59.9: "G3a", 45: "G3a", 44.9: "G3b", 30: "G3b", 29.9: "G4", 14.9: "G5"}
    assert {rate: kidney.g_stage(rate) for rate in rates} == rates
    assert [kidney.a_stage(ratio) for ratio in (29.9, 30, 300, 300.1, np.nan)] == ["A1", "A2", "A2", "A3", None]


def test_the_rule_gives_the_label_of_nhanes(files):
    charts = files.charts(real_data("clinical/nhanes_diabetes_1999_2014.csv"))
    age, sex, creatinine, rate, ratio, label = (
        charts.visits.values[:, charts.column(name)] for name in ("age", "sex", "creatinine", "egfr", "uacr", "label")
    )
    np.testing.assert_allclose(kidney.egfr(creatinine, age, sex == 0), rate, rtol=0.002)
    np.testing.assert_array_equal(kidney.has_kidney_disease(rate, ratio), label)


def test_no_leak_or_label_of_nhanes_is_an_input(files):
    roles = [line.split(",") for line in real_data("clinical/nhanes_columns.csv").read_text().splitlines()]
    charts = files.charts(real_data("clinical/nhanes_diabetes_1999_2014.csv"))
    used = {origin for name in charts.catalogue.inputs for origin in charts.findings.mapped[name].origins}
    assert len(used) > 50
    assert used <= {column for column, _, role, _ in roles if role == "feature"}


def test_the_shipped_catalogue_never_changes():
    assert hash_of(read_catalogue("dkd-1")) == "12c6daabe2907c460e31230c83b9ec1bb71fc948d093bee04b86de13bb5cbdb5"


@pytest.mark.parametrize("name", ["creatinine", "uacr", "label", "dkd", "kdigo_g", "event"])
def test_what_defines_the_label_is_refused_as_an_input(name):
    for task in ({"features": ["age", name]}, {"series": {"features": [name]}}):
        with pytest.raises(FedveilError, match=f"{name} defines the outcome"):
            kidney_job(task=task)


@pytest.mark.parametrize("keys", [{"columns": {"bun": "eGFR"}}, {"codes": {"2160-0": "bun"}}])
def test_a_site_cannot_map_it_to_an_input_either(files, keys):
    with pytest.raises(FedveilError, match="cannot be the input bun"):
        files.charts("id,age,egfr\n1,50,40\n", **keys)


def test_one_column_cannot_be_both(files):
    with pytest.raises(FedveilError, match="cannot be an input too"):
        files.charts("id,Kreatinin\n1,1.2\n", columns={"creatinine": "Kreatinin", "bun": "kreatinin"})


def test_a_study_brings_its_own_catalogue_and_the_job_pins_it(files):
    files.write("own.toml", OWN)
    path = write_kidney_job(files.folder / "job.toml", task={"catalogue": "own.toml", "catalogue_sha256": hash_of(OWN)})
    assert Job.from_json(Job.from_file(path).to_json()).task.inputs == ("age",)
    files.write("own.toml", OWN.replace("\n", "\r\n"))
    assert Job.from_file(path).task.catalogue_sha256 == hash_of(OWN)
    files.write("own.toml", OWN.replace("60", "61"))
    with pytest.raises(FedveilError, match="pins another catalogue"):
        Job.from_file(path)


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ('features.x = { title = "X" }', "needs range, centre and scale"),
        ('features.x = { title = "X", kind = "flag", aliases = ["AGE"] }', "both go by 'age'"),
        ('features.label = { title = "X", kind = "flag" }', "no feature may be named label"),
        ('features.x = { title = "X", range = [0, 1], centre = 0, scale = 1, log = true }', "with log"),
        ("features.x = [", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_catalogue_is_named(added, message):
    with pytest.raises(FedveilError, match=message):
        parse_catalogue(OWN + added)


def test_a_range_of_cohorts_runs_to_the_end_of_its_last():
    assert str(days_of("2010-Q2..2012")) == "2010-04-01 to 2012-12-31"
    with pytest.raises(ValueError, match="earlier to the later"):
        days_of("2012..2011")
