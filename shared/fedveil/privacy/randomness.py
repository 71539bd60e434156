"""The only source of noise and of batches."""

import hashlib
import math
import os

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedveil.privacy.keystream import KEY_BYTES, Keystream

_MANTISSA_BITS = 53
LARGEST_NORMAL = math.sqrt(2 * _MANTISSA_BITS * math.log(2))
"""No standard normal value that is drawn here is further from zero. It is 8.57."""
_CPU = torch.device("cpu")


class Randomness:
    def __init__(self, stream: Keystream) -> None:
        self._stream = stream

    @classmethod
    def secure(cls) -> "Randomness":
        return cls(Keystream(os.urandom(KEY_BYTES)))

    @classmethod
    def insecure_from_seed(cls, seed: int | str) -> "Randomness":
        """Repeatable, and so no protection at all. For tests and studies; the daemon cannot be given one."""
        return cls(Keystream(hashlib.sha256(str(seed).encode()).digest()))

    def normal(self, count: int, device: torch.device = _CPU) -> Tensor:
        """Standard normal values in float64."""
        return normal_from(self.noise_words(count, device).to(device, non_blocking=True))[:count]

    def noise_words(self, count: int, destination: torch.device) -> Tensor:
        """What `normal_from` needs for at least so many values. They are on the CPU, ready to be copied from there."""
        words = torch.empty(words_for(count), dtype=torch.int64, device=_CPU, pin_memory=destination.type == "cuda")
        self._stream.fill(words.numpy())
        return words

    def below(self, ends: NDArray[np.int64]) -> NDArray[np.int64]:
        """An independent whole number from zero for each end. They are nearly uniform."""
        return (self._stream.words(len(ends)) % ends.astype(np.uint64)).astype(np.int64)

    def permutation(self, count: int) -> NDArray[np.int64]:
        """The numbers below `count`, in an exactly uniform order."""
        while True:
            order = (keys := self._stream.words(count)).argsort()
            # Equal keys would keep their order.
            if np.diff(keys[order]).all():
                return order

    def poisson_sample(self, rows: int, rate: float) -> NDArray[np.int64]:
        """Rising row numbers, each drawn independently. The rate is rounded down, by less than 2^-32.

        A row is drawn if its 32 random bits are below the rate's. The first 8 settle that for all but one row in 256,
        so the others are drawn only then.
        """
        if rate >= 1:
            return np.arange(rows)
        high, low = divmod(math.floor(rate * 2**32), 2**24)
        first_bits = self._stream.words((rows + 7) // 8).view(np.uint8)[:rows]
        candidates = np.flatnonzero(first_bits <= high)
        is_drawn = first_bits[candidates] < high
        ties = np.flatnonzero(~is_drawn)
        is_drawn[ties] = self._stream.words(len(ties)) >> np.uint64(64 - 24) < low
        return candidates[is_drawn]


def words_for(count: int) -> int:
    """Normal values are made in pairs."""
    return count + count % 2


def normal_from(words: Tensor) -> Tensor:
    """A standard normal value in float64 for each random int64, by the Box-Muller transform, on their device."""
    # The shift of a signed number copies its sign, which the mask removes.
    bits = (words >> (64 - _MANTISSA_BITS)).bitwise_and_(2**_MANTISSA_BITS - 1)
    # In (0, 1], so the logarithm is finite.
    values = bits.double().add_(1).mul_(2.0**-_MANTISSA_BITS)
    first, second = values.view(2, len(words) // 2)
    radius, angle = first.log_().mul_(-2).sqrt_(), second.mul_(2 * math.pi)
    cosine = angle.cos()
    angle.sin_().mul_(radius)
    radius.mul_(cosine)
    return values
