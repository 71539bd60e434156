"""The sums that a table task asks for, how they travel, and how its report reads them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fedveil.privacy.bounds import Ball, Bound, Interval, Vector

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

WHOLE = 1024
"""What a value at its bound, and a count of one, are sent as. Releases are rounded to whole numbers."""
MAX_SIZE = 1_000
UNIT_COUNT = "unit_count"


@dataclass(frozen=True)
class _Summand:
    function: Callable[..., Any]
    bound: float
    size: int = 1

    def __post_init__(self) -> None:
        if not (isinstance(self.bound, int | float) and 0 < self.bound < math.inf):
            raise ValueError("the bound of a query or a score must be a number above 0")
        if not (isinstance(self.size, int) and 1 <= self.size <= MAX_SIZE):
            raise ValueError(f"the size of a query or a score must be a whole number from 1 to {MAX_SIZE:,}")


@dataclass(frozen=True)
class Query(_Summand):
    """A statistic: the sum over units of `size` numbers each, and the number of units that gave them.

    The function takes one unit's rows. The core shortens its result to an L2 norm of `bound`. A unit for which it
    returns None or NaN, or raises, is left out of both the sum and the count.
    """

    function: Callable[["pd.DataFrame"], Any]


@dataclass(frozen=True)
class Score(_Summand):
    """The same for the held-out units, from the model's outputs and the labels of a batch of one.

    It is written in tensor operations, as a loss is, so that every unit takes the same time. NaN leaves a unit out.
    """

    function: Callable[["Tensor", "Tensor"], "Tensor"]


Summands = Mapping[str, Query] | Mapping[str, Score]


def bound_of(*summands: Query | Score) -> Bound:
    """Each is sent as its values, scaled so that its bound is WHOLE, and then its count."""
    return Bound(tuple(part for each in summands for part in (Ball(each.size, WHOLE), Interval(0, WHOLE))))


@dataclass(frozen=True)
class Sum:
    """A query or a score, summed over the units of all sites, with noise."""

    total: Any
    """A float, or an array where the size is above 1."""
    count: float
    """Of the units that gave a value."""

    @property
    def mean(self) -> Any:
        """NaN if the noise has left no units to divide by."""
        return self.total / (self.count if self.count > 0 else math.nan)


def sums_in(numbers: Vector, summands: Summands) -> Iterator[tuple[str, Sum]]:
    """Reads what `bound_of` lays out."""
    ends = np.cumsum([each.size + 1 for each in summands.values()], dtype=np.int64)
    for (name, each), part in zip(summands.items(), np.split(numbers / WHOLE, ends), strict=False):
        total = part[:-1] * each.bound
        yield name, Sum(total if each.size > 1 else total[0], part[-1])
