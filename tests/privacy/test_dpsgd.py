import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from fedveil.learning.local import LocalTrainer
from fedveil.learning.weights import get_weights
from fedveil.privacy.accounting import TrainingRound
from fedveil.privacy.dpsgd import step as dpsgd
from fedveil.privacy.dpsgd.arithmetic import ROUNDING_MARGIN
from fedveil.privacy.dpsgd.clipping import Clipper
from fedveil.privacy.dpsgd.step import private_gradients
from fedveil.privacy.dpsgd.table import Table, _JoinedRows, take
from fedveil.privacy.randomness import Randomness
from support.oracle import DEVICES, clipped_sum, opacus_clipped_sum


def losses(outputs, labels):
    return nn.functional.cross_entropy(outputs, labels, reduction="none")


def private_gradient(model, losses, table, plan, randomness):
    (gradient,) = private_gradients(Clipper(model, losses), table, plan, randomness)
    return gradient


def local_update(model, start, *arguments, **options):
    return LocalTrainer(model, *arguments, **options).update(start)


class Fetched:
    def __init__(self, rows):
        self.rows = rows

    def __getitem__(self, numbers):
        return take(self.rows, numbers)


def problem(rows=64, activation=nn.Tanh, device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 128), activation(), nn.Linear(128, 128), activation(), nn.Linear(128, 4))
    features = torch.randn(rows, 32) * torch.rand(rows, 1) * 3
    return model.to(device), features.to(device), torch.randint(4, (rows,)).to(device)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.parametrize("clip", [0.1, 3.0, 1000.0], ids=["all clipped", "some clipped", "none clipped"])
def test_the_clipped_sum_equals_opacus(clip, activation, device):
    model, features, labels = problem(activation=activation, device=device)
    ours = clipped_sum(model, losses, features, labels, clip)
    torch.testing.assert_close(ours, opacus_clipped_sum(model, losses, features, labels, clip), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_tanh_chain_without_biases_equals_opacus_too():
    model, features, labels = problem()
    for layer in model[::2]:
        layer.bias = None
    ours = clipped_sum(model, losses, features, labels, 3.0)
    torch.testing.assert_close(ours, opacus_clipped_sum(model, losses, features, labels, 3.0), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("scale", [1, 1e3, 1e10, 1e18, 1e30])
@pytest.mark.parametrize("scaled", ["features", "weights"])
def test_no_example_moves_the_sum_by_more_than_the_clip(scale, scaled):
    model, features, labels = problem()
    for tensor in [features] if scaled == "features" else model.parameters():
        tensor.data *= scale
    for row in range(len(labels)):
        assert clipped_sum(model, losses, features[row : row + 1], labels[row : row + 1], 0.5).norm() <= 0.5 * 1.00001


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_example_contributes_zero(bad):
    model, features, labels = problem()
    features[0, 3] = bad
    expected = clipped_sum(model, losses, features[1:], labels[1:], 1.0)
    torch.testing.assert_close(clipped_sum(model, losses, features, labels, 1.0), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_an_empty_batch_gets_the_planned_noise_over_the_released_size(device):
    model, features, labels = problem(rows=0, device=device)
    plan = TrainingRound(steps=1, sample_rate=0.1, clip=3.0, noise_multiplier=2.0, rows_changed=1)
    gradient = private_gradient(model, losses, Table(features, labels, 50), plan, Randomness.insecure_from_seed(0))
    assert gradient.std().item() == pytest.approx(2.0 * 3.0 / (0.1 * 50), rel=0.02)


@pytest.mark.parametrize("drawn_ahead", [1, 2**16], ids=["one step", "three steps"])
def test_each_of_the_planned_steps_has_its_own_batch_and_noise(monkeypatch, drawn_ahead):
    monkeypatch.setattr(dpsgd, "_NUMBERS_DRAWN_AHEAD", drawn_ahead)
    model, features, labels = problem()
    table, plan = Table(features, labels, 64), TrainingRound(7, 0.3, clip=1, noise_multiplier=1, rows_changed=None)
    together = private_gradients(Clipper(model, losses), table, plan, Randomness.insecure_from_seed(0))
    randomness = Randomness.insecure_from_seed(0)
    apart = [private_gradient(model, losses, table, replace(plan, steps=1), randomness) for _ in range(7)]
    torch.testing.assert_close(list(together), apart)


@pytest.mark.parametrize("rows", [0, 1, 64, 131])
def test_rows_that_are_fetched_in_padded_parts_give_the_same_gradient(rows):
    model, features, labels = problem(rows)
    plan = TrainingRound(steps=1, sample_rate=1, clip=1, noise_multiplier=0, rows_changed=None)
    whole = Table(features, labels, 10)
    fetched = Table(_JoinedRows([Table(Fetched(features), labels, 10)]), labels, 10)
    gradients = [
        private_gradient(model, losses, each, plan, Randomness.insecure_from_seed(0)) for each in (whole, fetched)
    ]
    torch.testing.assert_close(*gradients)


def test_training_leaves_a_non_finite_row_of_the_table_as_it_is():
    model, features, labels = problem()
    features[0] = math.nan
    plan = TrainingRound(steps=1, sample_rate=1, clip=1, noise_multiplier=0, rows_changed=None)
    private_gradient(model, losses, Table(features, labels, 64), plan, Randomness.insecure_from_seed(0))
    assert features[0].isnan().all()


def test_each_round_equals_plain_adam_started_afresh():
    torch.manual_seed(0)
    model, features, labels = nn.Linear(3, 2), torch.randn(8, 3), torch.randint(2, (8,))
    start, plain = get_weights(model), copy.deepcopy(model)
    adam = torch.optim.Adam(plain.parameters(), 0.1)
    for _ in range(5):
        adam.zero_grad()
        nn.functional.cross_entropy(plain(features), labels).backward()
        adam.step()
    table, plan = Table(features, labels, 8), TrainingRound(5, 1, 1e6, 0, None)
    trainer = LocalTrainer(model, nn.functional.cross_entropy, table, plan, 0.1, Randomness.secure())
    for _ in range(2):
        assert start + trainer.update(start) == pytest.approx(get_weights(plain), abs=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_local_update_learns_and_leaves_its_start_alone(device):
    model, features, _ = problem(rows=4000, device=device)
    labels = features[:, :4].argmax(1)
    start = get_weights(model)
    before = start.copy()
    plan = TrainingRound(steps=60, sample_rate=0.1, clip=3.0, noise_multiplier=1.0, rows_changed=1)
    table = Table(features, labels, 4000)
    update = local_update(model, start, losses, table, plan, 0.005, Randomness.insecure_from_seed(0))
    np.testing.assert_array_equal(start, before)
    np.testing.assert_allclose(start + update, get_weights(model), atol=1e-6)
    assert (model(features).argmax(1) == labels).float().mean() > 0.8


@pytest.mark.parametrize("scale", [1, 1e6])
def test_an_example_with_many_rows_moves_the_sum_by_no_more_than_the_clip(scale):
    model, features, labels = problem(rows=1)
    table = Table(features.expand(30, -1) * scale, labels.expand(30), 1, np.array([30]))
    plan = TrainingRound(steps=1, sample_rate=1, clip=0.01, noise_multiplier=0, rows_changed=None)
    gradient = private_gradient(model, losses, table, plan, Randomness.insecure_from_seed(0))
    assert gradient.norm().item() == pytest.approx(0.01 * (1 - ROUNDING_MARGIN), rel=1e-4)


@pytest.mark.parametrize("present", [0, 1])
def test_a_noised_sum_lies_on_a_public_grid_whatever_was_added(present):
    model, features, labels = problem(rows=present)
    plan = TrainingRound(steps=1, sample_rate=1, clip=1, noise_multiplier=4, rows_changed=None)
    points = private_gradient(model, losses, Table(features, labels, 1), plan, Randomness.insecure_from_seed(0)) * 2**10
    assert torch.equal(points, points.round())
    assert (points % 2).mean() == pytest.approx(0.5, abs=0.02)


def test_fedprox_pulls_each_step_back_towards_the_global_model():
    model, features, labels = problem()
    start, table = get_weights(model), Table(features, labels, 64)

    def update(steps, fedprox):
        plan = TrainingRound(steps, sample_rate=1, clip=1e3, noise_multiplier=0, rows_changed=None)
        randomness = Randomness.insecure_from_seed(0)
        return local_update(model, start, losses, table, plan, 0.1, randomness, optimiser="sgd", fedprox=fedprox)

    np.testing.assert_allclose(update(2, fedprox=3), update(2, fedprox=0) - 0.1 * 3 * update(1, fedprox=0), atol=1e-6)


def test_a_gradient_whose_square_underflows_is_still_clipped():
    model, features = nn.Sequential(nn.Linear(1, 64)), torch.full((1, 1), 1.8e19)
    total = clipped_sum(model, lambda outputs, _: 2e-23 * outputs.sum(1), features, torch.zeros(1), 1e-3)
    assert 0 < total.double().norm() <= 1e-3
