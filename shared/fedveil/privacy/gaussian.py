"""The Gaussian mechanism, for counts."""

import math

import numpy as np
from numpy.typing import NDArray

from fedveil.privacy.accounting import GaussianRelease
from fedveil.privacy.randomness import LARGEST_NORMAL, Randomness


def add_noise(exact: NDArray[np.float64], release: GaussianRelease, randomness: Randomness) -> NDArray[np.float64]:
    """Rounds the result, because the last bits of a floating-point sum can betray what it was added to."""
    noise = randomness.normal(exact.size).numpy().reshape(exact.shape)
    noised: NDArray[np.float64] = np.rint(exact + release.sigma * noise)
    return noised


def upper_bound(noised: float, release: GaussianRelease) -> int:
    """The most that a count can be, given its noised value. It is public, and never wrong."""
    return max(math.ceil(noised + LARGEST_NORMAL * release.sigma + 0.5), 0)
