import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, balanced_accuracy_score, log_loss

from fedveil_tasks.taxi.evaluation import estimate, scores_of

PRIOR = np.array([0.7, 0.2, 0.07, 0.03])


@pytest.fixture
def scored():
    random = np.random.default_rng(0)
    probabilities = random.dirichlet(10 * PRIOR + 1, 20_000)
    levels = (probabilities.cumsum(1) < random.random((20_000, 1))).sum(1)
    exact = {
        "accuracy": accuracy_score(levels, probabilities.argmax(1)),
        "balanced_accuracy": balanced_accuracy_score(levels, (probabilities / PRIOR).argmax(1)),
        "log_loss": log_loss(levels, probabilities),
    }
    return scores_of(torch.tensor(probabilities), torch.tensor(levels)[:, None], PRIOR).sum(0).numpy(), exact


def test_without_noise_the_counts_give_scikit_learns_metrics(scored):
    counts, exact = scored
    assert {name: figure.value for name, figure in estimate(counts, 0).items()} == pytest.approx(exact)


def test_the_intervals_cover_the_truth_95_times_in_100(scored):
    counts, exact = scored
    random = np.random.default_rng(1)
    trials = [estimate(counts + random.normal(0, 40, len(counts)), 40) for _ in range(300)]
    for name, truth in exact.items():
        assert 0.91 < np.mean([trial[name].low <= truth <= trial[name].high for trial in trials]) < 0.99


def test_counts_lost_in_noise_give_a_wide_interval():
    figure = estimate(np.array([-30.0, 5, 0, 12, -9, 3, -40, 8, 20, -3]), 40)["balanced_accuracy"]
    assert 0 <= figure.low <= figure.value <= figure.high <= 1
    assert figure.high - figure.low > 0.5
