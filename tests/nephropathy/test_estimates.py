"""What the server makes of the noised counts, on generated risks whose truth is known."""

import numpy as np
import pytest
import torch
from scipy.special import expit

from fedveil.models.file import Estimate, ModelFile
from fedveil_tasks.nephropathy.estimates import estimate
from fedveil_tasks.nephropathy.evaluation import scores_of
from fedveil_tasks.nephropathy.predicting.calibration import calibrated
from fedveil_tasks.nephropathy.scoring import score
from fedveil_tasks.nephropathy.spec import UNITS
from support.hospital import kidney_job

JOB = kidney_job(task={"outputs": ["detection", "progression"], "features": ["age"]})


def generated(patients, seed=0):
    """The model's logits are 1.5 times too bold and 0.45 too high, and its hazards half of the true ones."""
    random = np.random.default_rng(seed)
    logits, hazard = random.normal(-0.3, 1, patients), random.normal(-3, 1, patients)
    to_event, to_leaving = random.geometric(expit(hazard)) - 0.5, random.integers(1, 7, patients)
    label = random.random(patients) < expit(logits)
    outcomes = torch.tensor(np.column_stack([label, to_event < to_leaving, np.minimum(to_event, to_leaving)]))
    outputs = torch.tensor(np.column_stack([1.5 * logits + 0.45, *[-np.log(2 / expit(hazard) - 1)] * 5]))
    is_female = random.random(patients) < 0.99
    groups = np.column_stack([is_female, ~is_female, *[np.zeros(patients, bool)] * 3])
    counts = scores_of(JOB.task, outputs, torch.cat([outcomes, torch.tensor(groups)], 1)).sum(0).numpy()
    return counts, score(JOB.task, outputs, outcomes)


def test_without_noise_the_estimates_are_close_to_the_exact_scores():
    counts, exact = generated(40_000)
    found = {name: each.value for name, each in estimate(JOB.task, counts, 0).items()}
    for name in ("accuracy", "sensitivity", "specificity"):
        assert found[name] == pytest.approx(exact[name])
    assert found["auc"] == pytest.approx(exact["auc"], abs=0.005)
    assert 0 < exact["c_index"] - found["c_index"] < 0.03
    assert (found["calibration_slope"], found["calibration_intercept"]) == pytest.approx((1 / 1.5, -0.3), abs=0.04)
    assert found["observed_over_expected"] == pytest.approx(2, abs=0.1)


@pytest.mark.slow
def test_the_interval_holds_the_true_auc_and_is_no_wider_than_it_needs(monkeypatch):
    monkeypatch.setattr("fedveil_tasks.nephropathy.estimates._DRAWS", 500)
    truth, random, sigma = generated(400_000)[1]["auc"], np.random.default_rng(0), 8 * UNITS
    samples = (generated(1500, seed)[0] for seed in range(40))
    found = [estimate(JOB.task, each + random.normal(0, sigma, len(each)), sigma)["auc"] for each in samples]
    assert sum(each.low <= truth <= each.high for each in found) >= 35
    assert np.mean([each.high - each.low for each in found]) < 1.4 * 3.92 * np.std([each.value for each in found])


def test_a_group_that_the_noise_drowns_is_left_out():
    found = estimate(JOB.task, generated(5000)[0], 8 * UNITS)
    assert "auc_female" in found
    assert not [name for name in found if name.endswith("_male") or "_age_" in name]


@pytest.mark.parametrize("sigma", [0, 500])
def test_counts_of_pure_noise_give_nothing_that_looks_sure(sigma):
    size = JOB.task.build().scores_size
    for seed in range(8):
        found = estimate(JOB.task, np.random.default_rng(seed).normal(0, sigma, size), sigma)
        assert all(each.low <= each.value <= each.high and each.high - each.low > 0.3 for each in found.values())


@pytest.mark.parametrize(("width", "share"), [(0.001, 1), (100, 0)], ids=["sure", "vague"])
def test_a_prediction_is_corrected_as_far_as_the_calibration_is_sure(width, share):
    def around(value):
        return Estimate(value, value / (1 + width), value * (1 + width))

    model, row = JOB.task.build().model(), torch.ones(1, 1)
    released = {
        "calibration_intercept": around(0.4),
        "calibration_slope": around(0.5),
        "observed_over_expected": around(2),
    }
    corrected, _ = calibrated(ModelFile(JOB, False, model.state_dict(), released))
    before = model(row).detach()[0]
    shift = torch.cat([0.4 - 0.5 * before[:1], torch.full((5,), np.log(2))])
    torch.testing.assert_close(corrected(row).detach()[0], before + share * shift, atol=0.01, rtol=0)
