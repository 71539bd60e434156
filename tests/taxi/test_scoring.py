import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import accuracy_score, balanced_accuracy_score, log_loss

from fedveil_tasks.taxi.grid import Demand, Grid
from fedveil_tasks.taxi.levels import balanced_choice, level_means, level_prior, log_chances
from fedveil_tasks.taxi.scoring import Scorer
from fedveil_tasks.taxi.tally import Tally
from support.jobs import small_job


def test_tallies_add_up_to_scikit_learns_metrics():
    random, prior = np.random.default_rng(0), np.array([0.7, 0.2, 0.07, 0.03])
    probabilities, levels = random.dirichlet(np.ones(4), 500), random.integers(4, size=500)
    tally = Tally.of(levels[:99], probabilities[:99], prior) + Tally.of(levels[99:], probabilities[99:], prior)
    assert tally.metrics() == pytest.approx(
        {
            "accuracy": accuracy_score(levels, probabilities.argmax(1)),
            "balanced_accuracy": balanced_accuracy_score(levels, (probabilities / prior).argmax(1)),
            "log_loss": log_loss(levels, probabilities),
        }
    )


def test_the_historical_table_knows_the_time_of_the_week_and_no_held_out_slot():
    grid = Grid(small_job(task={"end": "2024-04-01"}).task)
    # One pickup in cell 0 each Monday at 08:00, and one in cell 1 in every held-out slot.
    weekly, held_out = np.arange(8, grid.spec.slots, 168), np.array(grid.evaluation)
    cells = np.repeat([0, 1], [len(weekly), len(held_out)])
    demand = Demand(cells, np.concatenate([weekly, held_out]), np.ones(grid.spec.slots, bool))
    scorer = Scorer(grid, {"a": demand}, np.arange(10))
    choices = scorer.historical(grid.training, "a", held_out).argmax(-1)
    assert np.argwhere(choices).tolist() == [[0, n] for n in np.flatnonzero(held_out % 168 == 8)]
    assert choices.max() == 1


def test_a_level_that_hardly_occurs_is_chosen_only_where_the_model_expects_it():
    prior = level_prior(np.array([1e6, 5e4, 100, 0]))
    probabilities = np.array([[0.99, 0.01, 1e-5, 1e-5], [0.8, 0.2, 1e-4, 1e-4], [0.5, 0.3, 0.199, 0.001]])
    assert balanced_choice(probabilities, prior).tolist() == [0, 1, 2]


def test_the_first_guess_is_a_negative_binomial():
    rates = np.array([0.05, 1.0, 4.0, 20.0])
    below = stats.nbinom.cdf([0, 2, 5], 6, 6 / (6 + rates[:, None]))
    np.testing.assert_allclose(
        np.exp(log_chances(small_job().task, rates)), np.diff(below, prepend=0, append=1), atol=2e-3
    )


def test_the_levels_means_add_up_to_the_rate():
    spec, rates = small_job().task, np.array([0.05, 1.0, 4.0, 200.0])
    means = level_means(spec, rates)
    np.testing.assert_allclose((means * np.exp(log_chances(spec, rates))).sum(1), rates, rtol=0.01)
    assert (Grid(spec).levels(means) == np.arange(4)).all()
