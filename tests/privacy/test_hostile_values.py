"""No value in one example crashes a kernel that the core accepts, or changes another example's gradient."""

import math
import subprocess
import sys

import torch
from torch import nn
from torch.nn import functional

from fedveil.privacy.dpsgd import kernels
from fedveil.privacy.dpsgd.clipping import Clipper

NUMBERS = (math.nan, math.inf, -math.inf, 3e38, -3e38, -5.0, 0.0)
INDICES = (-1, 5, 10**9, -(10**9), -(2**63), 2**63 - 1)


def image(x):
    return x.view(1, 1, 4, 4)


def volume(x):
    return x.view(1, 1, 2, 2, 4)


def matrix(x):
    return x.view(4, 4) + 4 * torch.eye(4)


def sampled(mode, padding, is_flat):
    def forward(x, _):
        values, grid = (image(x), x.view(1, 2, 4, 2)) if is_flat else (volume(x), x[:, :12].view(1, 1, 2, 2, 3))
        return functional.grid_sample(values, grid, mode, padding, align_corners=False)

    return forward


def asserts(x, _):
    torch._assert_async(x.sum() >= 0)
    return x


# Each takes 16 numbers and 4 indices.
FORWARDS = {
    "assert": asserts,
    "bag": lambda x, i: functional.embedding_bag(i, x.view(8, 2), mode="max"),
    "weighted bag": lambda x, i: functional.embedding_bag(i, x.view(8, 2), mode="sum", per_sample_weights=x[:, :4]),
    "frozen bag": lambda x, i: x[:, :2] * functional.embedding_bag(i, torch.ones(8, 2)),
    "distances": lambda x, _: torch.cdist(x.view(4, 4), x.view(4, 4) + 1, p=1),
    "euclidean distances": lambda x, _: torch.cdist(x.view(4, 4), torch.ones(30, 4)),
    "fourier": lambda x, _: torch.fft.irfft(torch.fft.rfft(x)),
    "cholesky": lambda x, _: torch.linalg.cholesky(matrix(x)),
    "inverse": lambda x, _: torch.linalg.inv(matrix(x)),
    "bilinear": lambda x, _: functional.bilinear(x, x, torch.ones(2, 16, 16)),
    "buckets": lambda x, _: x * torch.bucketize(x.detach(), torch.arange(4.0)),
    "patches": lambda x, _: functional.unfold(image(x), 2),
    "running maximum": lambda x, _: x.cummax(1).values,
    "margin": lambda x, i: functional.multi_margin_loss(x, i[:, 0]),
    "soft margin": lambda x, _: functional.soft_margin_loss(x, torch.ones(1, 16)),
    "take": lambda x, i: x.take(i),
    "reflect": lambda x, _: functional.pad(volume(x), [1] * 6, "reflect"),
    "replicate": lambda x, _: functional.pad(volume(x), [1] * 6, "replicate"),
    "bicubic": lambda x, _: functional.interpolate(image(x), 6, mode="bicubic"),
    "nearest": lambda x, _: functional.interpolate(volume(x), 3),
    "trilinear": lambda x, _: functional.interpolate(volume(x), 3, mode="trilinear"),
    "fill by a mask": lambda x, i: x[:, :4] * i.masked_fill(i > 0, x.detach().sum()),
    "fill by an index": lambda x, i: x[:, :4] * i.index_fill(1, i[0], x.detach().sum()),
    "fill": lambda x, i: x[:, :4] * i.clone().fill_(x.detach().sum()),
    "median": lambda x, _: x.median(1).values,
    "search": lambda x, _: x * torch.searchsorted(x.detach(), x.detach()),
    "product": lambda x, _: x.cumprod(1),
    "narrow division": lambda x, i: x[:, :4] * (i.int() // (i[0, 0] + 1) + 1),
    "pool": lambda x, _: functional.adaptive_max_pool2d(image(x), 2),
    **{
        f"sample {mode} {padding} {is_flat}": sampled(mode, padding, is_flat)
        for mode, is_flat in (("bilinear", True), ("bicubic", True), ("bilinear", False))
        for padding in ("zeros", "border", "reflection")
    },
}


class Scaled(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.scale, self.function = nn.Parameter(torch.ones(16)), forward

    def forward(self, numbers, indices):
        return self.function(numbers * self.scale, indices)


def feed_all():
    """Runs in a process of its own, and names each case before it, so that a crash is a failure with a name."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    seen, is_known = set(), kernels.is_known
    kernels.is_known = lambda kernel: seen.add(kernels.name_of(kernel)) or is_known(kernel)
    clean, labels, others = (torch.rand(3, 16), torch.ones(3, 4).long()), torch.zeros(3), torch.tensor([1, 0, 1]).bool()
    for name, forward in FORWARDS.items():
        print(name, flush=True)
        clipper = Clipper(Scaled(forward), lambda outputs, _: outputs.square().sum())
        expected = clipper.sum(clean, labels, 1, others)
        assert expected.any()
        for which, values in enumerate((NUMBERS, INDICES)):
            for value in values:
                for places in (0, slice(None)):
                    spoilt = tuple(each.clone() for each in clean)
                    spoilt[which][1, places] = value
                    assert torch.equal(clipper.sum(spoilt, labels, 1, others), expected)
                    assert (clipper.sum(spoilt, labels, 1, torch.ones(3)) - expected).norm() <= 1 + 1e-5
    print(f"untried: {sorted(kernels.RAISE_CLEANLY - seen)}")


def test_every_kernel_that_may_raise_survives_hostile_values():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert (done.stdout.splitlines()[-1:], done.returncode) == (["untried: []"], 0), done.stderr


if __name__ == "__main__":
    feed_all()
