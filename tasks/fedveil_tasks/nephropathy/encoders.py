"""The encoders that are trained. Each turns one block of a row into a short vector."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from fedveil_tasks.nephropathy.spec import Images, Series

# With one number in a group, torch would refuse a batch of one row and no other, which would betray its size.
_CHANNELS_PER_GROUP = 4


def dense(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh())


class SeriesTransformer(nn.Module):
    """One block of self-attention over the steps, which are then averaged."""

    def __init__(self, settings: Series) -> None:
        super().__init__()
        width, self._steps = settings.width, settings.steps
        self._per_step = 2 * len(settings.features)
        # The last input is the step's place in time.
        self.embed = nn.Linear(self._per_step + 1, width)
        self.attend = nn.Linear(width, 3 * width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, block: Tensor) -> Tensor:
        steps = block.unflatten(1, (self._steps, self._per_step))
        times = torch.linspace(1, -1, self._steps, device=block.device)[None, :, None].expand(len(block), -1, -1)
        tokens = self.embed(torch.cat([steps, times], 2))
        queries, keys, values = self.attend(tokens).chunk(3, 2)
        tokens = tokens + (queries @ keys.mT / math.sqrt(keys.shape[2])).softmax(2) @ values
        encoded: Tensor = (tokens + self.feed(tokens)).mean(1).tanh()
        return encoded


class ImageCnn(nn.Module):
    """With GroupNorm, because BatchNorm would mix patients. It averages over the images that a visit has."""

    def __init__(self, settings: Images) -> None:
        super().__init__()
        self._most, self._size = settings.most, settings.size
        stages = [
            (
                nn.Conv2d(before, after, 3, stride=2, padding=1),
                nn.GroupNorm(after // _CHANNELS_PER_GROUP, after),
                nn.ReLU(),
            )
            for before, after in pairwise((3, *settings.channels))
        ]
        self.stages = nn.Sequential(*(layer for stage in stages for layer in stage))
        self.out = dense(settings.channels[-1], settings.width)

    def forward(self, block: Tensor) -> Tensor:
        slots = block.chunk(self._most, 1)
        found = [slot[:, :1] * self._pool(slot[:, 1:]) for slot in slots]
        count = torch.stack([slot[:, :1] for slot in slots]).sum(0).clamp(min=1)
        encoded: Tensor = self.out(torch.stack(found).sum(0) / count)
        return encoded

    def _pool(self, pixels: Tensor) -> Tensor:
        pooled: Tensor = self.stages(pixels.unflatten(1, (3, self._size, self._size))).mean((2, 3))
        return pooled
