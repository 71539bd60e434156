import itertools
import math

import pytest
import torch
from torch import nn

from fedveil.privacy.dpsgd import arithmetic
from support.oracle import DEVICES, clipped_sum, opacus_clipped_sum

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


class TwoImages(nn.Module):
    """Every kind of layer, with and without a bias, each seeing both of a row's images."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, (3, 5), (2, 1), (1, 0), bias=False), nn.GroupNorm(2, 8), nn.ReLU())
        self.branch, self.shortcut = nn.Conv2d(8, 6, 3, 2, 1), nn.Conv2d(8, 6, 1, 2)
        self.by_pixel = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 5), nn.Tanh())
        self.by_image, self.out = nn.Linear(5, 4), nn.Linear(4, 3, bias=False)
        self.beside = nn.Linear(4, 3)

    def forward(self, rows):
        both = self.encode(rows[:, 0]) + self.encode(rows[:, 1])
        return self.out(both) + self.beside(both)

    def encode(self, images):
        maps = self.stem(images)
        pixels = (self.branch(maps) + self.shortcut(maps)).flatten(2).mT
        return self.by_image(self.by_pixel(pixels).mean(1)).tanh()


class Summing(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, rows):
        return self.layer(rows).flatten(1)


def losses(outputs, labels):
    return nn.functional.cross_entropy(outputs, labels, reduction="none")


def problem(device="cpu"):
    torch.manual_seed(0)
    features = torch.randn(9, 2, 3, 8, 9) * torch.rand(9, 1, 1, 1, 1) * 3
    return TwoImages().to(device), losses, features.to(device), torch.randint(3, (9,)).to(device)


@pytest.fixture(params=[0, math.inf], ids=["direct norms", "ghost norms"])
def either_norm(request, monkeypatch):
    monkeypatch.setattr(arithmetic, "_COST_OF_FORMING", request.param)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("clip", [0.01, 2.72, 1000.0], ids=["all clipped", "some clipped", "none clipped"])
def test_the_clipped_sum_equals_opacus(either_norm, clip, device):
    given = *problem(device), clip
    torch.testing.assert_close(clipped_sum(*given), opacus_clipped_sum(*given), rtol=1e-3, atol=1e-5 * min(clip, 1))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_with_one_non_finite_pixel_contributes_zero(either_norm, bad, device):
    model, _, features, labels = problem(device)
    features[0, 1, 2, 3, 4] = bad
    expected = clipped_sum(model, losses, features[1:], labels[1:], 1.0)
    torch.testing.assert_close(clipped_sum(model, losses, features, labels, 1.0), expected)


@pytest.mark.parametrize("scale", [1e-20, 1e4, 1e18])
@pytest.mark.parametrize("scaled", ["features", "weights"])
def test_no_row_moves_the_sum_by_more_than_the_clip(either_norm, scale, scaled):
    model, _, features, labels = problem()
    for tensor in [features] if scaled == "features" else model.parameters():
        tensor.data *= scale
    for row in range(3):
        assert clipped_sum(model, losses, features[[row]], labels[[row]], 0.5).norm() <= 0.5 * 1.0001


@pytest.mark.parametrize(("size", "slope"), [(1e4, 1), (1e12, 1), (1e30, 1e-25), (1e-25, 1e30)])
def test_huge_terms_that_cancel_between_places_are_still_clipped(either_norm, size, slope):
    torch.manual_seed(0)
    model, slopes = Summing(nn.Linear(64, 32, bias=False)), torch.randn(3, 32) * slope
    features, slopes = torch.randn(1, 1, 64).repeat(1, 3, 1) * size, (slopes - slopes.mean(0)).flatten()
    assert clipped_sum(model, lambda outputs, _: outputs @ slopes, features, torch.zeros(1), 1e-5).norm() <= 1.001e-5


@pytest.mark.parametrize("places", [(), (16,)], ids=["one vector", "a series"])
def test_no_size_of_input_or_gradient_that_a_float_can_hold_gets_past_the_clip(either_norm, places):
    model = Summing(nn.Linear(128, 128, bias=False))
    nn.init.zeros_(model.layer.weight)
    sizes = [1e-44, 1e-30, 1e-20, 1, 1e17, 1e30, 1e38, 2e38, 3e38]
    for size, slope in itertools.product(sizes, sizes):
        features = torch.full((1, *places, 128), float(size))
        total = clipped_sum(
            model, lambda outputs, _, slope=slope: outputs.sum(1) * slope, features, torch.zeros(1), 1e-3
        )
        assert total.double().norm() <= 1.001e-3, (size, slope)
