"""Bounds on what one row adds to a statistic. Each clips the rows itself, so its sensitivity always holds."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

# Far more than the rounding error of a norm in float64.
_INSIDE = 1 - 2.0**-40
# Multiples of 2^-16 add up exactly in float64, to totals far beyond any that a secure sum takes.
_GRID = 2.0**16


@dataclass(frozen=True)
class Ball:
    """Any vector of at most this L2 norm."""

    size: int
    radius: float

    @property
    def squared_norm(self) -> float:
        return self.radius**2

    @property
    def squared_diameter(self) -> float:
        return 4 * self.radius**2

    def clip(self, rows: Vector) -> Vector:
        """Shortens each row that is too long. A row that is not finite becomes zero."""
        with np.errstate(all="ignore"):
            norms = np.linalg.norm(rows, axis=1, keepdims=True)
            clipped = rows * np.where(norms <= self.radius, 1, _INSIDE * self.radius / norms)
        return np.where(np.isfinite(norms), clipped, 0)


@dataclass(frozen=True)
class Counts(Ball):
    """The same with no negative entry, as where a row is counted in one of several classes."""

    @property
    def squared_diameter(self) -> float:
        return 2 * self.radius**2

    def clip(self, rows: Vector) -> Vector:
        return super().clip(np.maximum(rows, 0))


@dataclass(frozen=True)
class Interval:
    """One number between two whole numbers."""

    low: int
    high: int
    size = 1

    @property
    def squared_norm(self) -> float:
        return max(self.low**2, self.high**2)

    @property
    def squared_diameter(self) -> float:
        return (self.high - self.low) ** 2

    def clip(self, rows: Vector) -> Vector:
        return np.nan_to_num(rows).clip(self.low, self.high)


@dataclass(frozen=True)
class Bound:
    """A vector whose parts follow one another, each with its own bound."""

    parts: tuple[Ball | Interval, ...]

    @staticmethod
    def of(*parts: Ball | Interval) -> "Bound":
        return Bound(parts)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def norm(self) -> float:
        """The most that a row adds."""
        return math.sqrt(sum(part.squared_norm for part in self.parts))

    @property
    def diameter(self) -> float:
        """The most by which two rows differ."""
        return math.sqrt(sum(part.squared_diameter for part in self.parts))

    def clip(self, rows: Vector) -> Vector:
        """Brings each row within the bound, and cuts it towards zero to a grid on which sums are exact."""
        if rows.shape[1:] != (self.size,):
            raise ValueError(
                f"a statistic's rows have the shape {rows.shape[1:]}, and its bound has {self.size} entries"
            )
        pieces = np.split(rows.astype(np.float64), np.cumsum([part.size for part in self.parts])[:-1], axis=1)
        clipped = np.hstack([part.clip(piece) for part, piece in zip(self.parts, pieces, strict=True)])
        on_grid: Vector = np.trunc(clipped * _GRID) / _GRID
        return on_grid


@dataclass(frozen=True)
class Histogram:
    """Each row adds 1 to at most one bin. Its rows are given as Bins."""

    norm = 1.0
    diameter = math.sqrt(2)


@dataclass(frozen=True)
class Bins:
    """The rows of a Histogram."""

    indices: NDArray[np.int64]
    """For each row, its bin in the flattened histogram. A number outside the histogram adds nothing."""
    shape: tuple[int, ...]
    """It must follow from public facts and from statistics that were noised before."""


Contributions = Vector | Bins


def clipped_sum(bound: Bound | Histogram, rows: Contributions) -> Vector:
    """The exact value of a statistic, after each row has been brought within the bound."""
    if isinstance(bound, Histogram) and isinstance(rows, Bins):
        size, indices = math.prod(rows.shape), rows.indices.ravel()
        counts = np.bincount(indices[(indices >= 0) & (indices < size)], minlength=size)
        return counts.astype(np.float64).reshape(rows.shape)
    if isinstance(bound, Histogram) or isinstance(rows, Bins):
        raise TypeError("a histogram takes Bins, and any other statistic takes an array")
    total: Vector = bound.clip(rows).sum(0)
    return total
