"""Rounding errors must stay within the stated sensitivity, and no value may take longer than another."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from fedveil.privacy.accounting import TrainingRound
from fedveil.privacy.dpsgd import arithmetic
from fedveil.privacy.dpsgd import step as dpsgd
from fedveil.privacy.dpsgd.arithmetic import private_arithmetic
from fedveil.privacy.dpsgd.clipping import Clipper
from fedveil.privacy.dpsgd.table import Table
from fedveil.privacy.randomness import Randomness


def exact_sum(monkeypatch, features, slopes):
    """Of a layer whose gradient for a row is the row times its slope, as the noise meets it."""
    monkeypatch.setattr(dpsgd, "noised_mean", lambda total, *_: total)
    clipper = Clipper(nn.Sequential(nn.Linear(features.shape[1], 1, bias=False)), lambda out, slope: out[:, 0] * slope)
    plan = TrainingRound(steps=1, sample_rate=1, clip=1, noise_multiplier=0, rows_changed=1)
    table = Table(features, slopes, len(slopes))
    return next(dpsgd.private_gradients(clipper, table, plan, Randomness.insecure_from_seed(0)))


@pytest.mark.parametrize("rows", [2_000_000, pytest.param(20_000_000, marks=pytest.mark.slow)])
def test_one_row_of_millions_moves_the_sum_by_twice_the_clip_at_most(monkeypatch, rows):
    features, slopes = torch.tensor([[3.0, 4.1]]).repeat(rows, 1), torch.ones(rows)
    whole = exact_sum(monkeypatch, features, slopes)
    slopes[0] = -1
    moved = (whole - exact_sum(monkeypatch, features, slopes)).norm()
    assert moved.item() == pytest.approx(2 * (1 - arithmetic.ROUNDING_MARGIN), abs=2**-9)


def test_a_wide_row_cannot_hide_its_small_entries_from_the_norm(monkeypatch):
    features = torch.full((1, 2**22), 2.0**-12.1)
    features[0, :64] = 1
    assert 0.99 < exact_sum(monkeypatch, features, torch.ones(1)).norm() <= 1 - arithmetic.ROUNDING_MARGIN / 2


@pytest.mark.parametrize("rows", [0, 1, 127, 129, 1000])
def test_sums_in_blocks_equal_plain_ones(monkeypatch, rows):
    monkeypatch.setattr(arithmetic, "_MOST_PRODUCTS_AT_ONCE", 50)
    left, right = torch.randint(-9, 9, (rows, 3)).float(), torch.randint(-9, 9, (rows, 5)).float()
    assert torch.equal(arithmetic.sum_of_outer_products(left, right), (left.T @ right).double().flatten())


def test_a_step_makes_no_denormal_number_and_leaves_the_rest_of_the_program_alone():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.constant_(model[0].weight, 1e-30)
    table, plan = Table(torch.full((9, 1), 1e-10), torch.zeros(9), 9), TrainingRound(1, 1, 1, 0, None)
    # The gradient is zero only if the output is.
    clipper = Clipper(model, lambda outputs, _: outputs * (outputs.detach().view(torch.int32) != 0))
    assert not next(dpsgd.private_gradients(clipper, table, plan, Randomness.insecure_from_seed(0))).any()
    assert clipper.sum(table.features, table.labels, 1, torch.ones(9)).all()
    assert model(table.features).view(torch.int32).all()


def test_nor_does_any_of_a_sites_other_threads():
    program = """
import torch
from fedveil.privacy.dpsgd.arithmetic import private_arithmetic, start_threads
start_threads(3)
small = torch.full((2**20,), 1e-30)
with private_arithmetic():
    print(int((small * 1e-10).view(torch.int32).count_nonzero()))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "0\n"


def test_training_switches_tf32_off_and_asks_for_deterministic_kernels():
    arithmetic._ask_for_exact_kernels.cache_clear()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    torch.set_deterministic_debug_mode("default")
    with private_arithmetic():
        assert not torch.backends.cuda.matmul.allow_tf32
        assert not torch.backends.cudnn.allow_tf32
        assert torch.are_deterministic_algorithms_enabled()
