"""A site's private rows, grouped by the unit that each belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedveil.privacy.randomness import Randomness

Integers = NDArray[np.int64]
Features = Tensor | tuple[Tensor, ...]
"""A model's input, or each of its inputs. The rows come first."""

BLANK = -1
"""The row number of a slot that holds no unit."""

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Rows(Protocol):
    """Rows that are fetched by their numbers when they are needed, such as those with images.

    BLANK gives a row of zeros, and takes as much work as any other row.
    """

    def __getitem__(self, numbers: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Table:
    """Private rows, on the device that trains."""

    features: Features | Rows
    labels: Tensor
    released_size: int
    """n_k: a noised or public number of units, which may leave the site."""
    rows_per_unit: Integers | None = None
    """Given where a unit, such as a patient, has several rows. Its rows follow one another."""
    most_units: int = 0
    """A public bound on the number of units, where that is not `released_size` itself."""

    @staticmethod
    def joined(tables: Sequence["Table"]) -> "Table":
        held = [inputs_of(table.features) for table in tables if isinstance(table.features, Tensor | tuple)]
        inputs = tuple(torch.cat(each) for each in zip(*held, strict=True))
        counts = [table.rows_per_unit for table in tables if table.rows_per_unit is not None]
        return Table(
            _JoinedRows(tables) if len(held) < len(tables) else inputs[0] if len(inputs) == 1 else inputs,
            torch.cat([table.labels for table in tables]),
            sum(table.released_size for table in tables),
            np.concatenate(counts) if counts else None,
            sum(table.padded_size for table in tables),
        )

    @property
    def is_held(self) -> bool:
        """Whether all rows are on the device, and none is fetched when it is needed."""
        return isinstance(self.features, Tensor | tuple)

    @property
    def padded_size(self) -> int:
        """The number of units, once blank ones have been added up to the public bound.

        Every shape follows from this. A task must keep within its bound, or the true count would show here.
        """
        return max(self.most_units, self.released_size, self._unit_count)

    def without_units(self) -> "Table":
        """A table that takes the same work and holds no record, so that the time of that work is public."""
        return replace(self, rows_per_unit=np.zeros(0, np.int64), most_units=self.padded_size)

    def withdraw(self, units: Integers) -> None:
        """Makes these units blank from now on. It is for a table with `rows_per_unit`."""
        self._spans[units] = BLANK, 1

    def one_row_of_each(self, units: Integers, randomness: Randomness) -> Integers:
        """A random row of each unit, so that a patient with many visits takes no more work than any other."""
        if self.rows_per_unit is None:
            return np.where(units < len(self.labels), units, BLANK)
        firsts, counts = self._spans[units].T
        rows: Integers = firsts + randomness.below(counts)
        return rows

    def fetch(self, numbers: Tensor) -> tuple[Features, Tensor]:
        """Copies of the features and labels of these rows."""
        labels = take(self.labels, numbers)
        if isinstance(self.features, tuple):
            return tuple(take(each, numbers) for each in self.features), labels
        return take(self.features, numbers) if isinstance(self.features, Tensor) else self.features[numbers], labels

    def no_rows(self) -> tuple[Features, Tensor]:
        """Empty features and labels, which have the shape, type and device of this table's."""
        return self.fetch(self.labels.new_zeros(0, dtype=torch.int64))

    @property
    def _unit_count(self) -> int:
        return len(self.labels if self.rows_per_unit is None else self.rows_per_unit)

    @cached_property
    def _spans(self) -> Integers:
        """The first row and the number of rows of each unit, blank ones included."""
        spans, counts = np.tile([BLANK, 1], (self.padded_size, 1)), np.asarray(self.rows_per_unit)
        spans[: len(counts)] = np.column_stack([counts.cumsum() - counts, counts])
        return spans


def inputs_of(features: Features) -> tuple[Tensor, ...]:
    return features if isinstance(features, tuple) else (features,)


def take(rows: Tensor, numbers: Tensor) -> Tensor:
    """A copy of these rows, with zeros for BLANK. It takes the same work if there are no rows at all."""
    one_row = rows.new_zeros(1, *rows.shape[1:])
    rows = rows if len(rows) else one_row
    taken = rows.index_select(0, numbers.clamp(min=0))
    # As integers, since zero times NaN is not zero. It takes a fraction of the time of `masked_fill_`.
    bits = taken.view(_INTEGERS_BY_SIZE[taken.itemsize])
    bits.mul_((numbers != BLANK).view(-1, *[1] * (rows.dim() - 1)).to(bits.dtype))
    return taken


@dataclass(frozen=True)
class _JoinedRows:
    """For a study's pooled model, whose work nobody watches."""

    tables: Sequence[Table]

    def __getitem__(self, numbers: Tensor) -> Tensor:
        (none,) = inputs_of(self.tables[0].no_rows()[0])
        rows, first = none.new_zeros(len(numbers), *none.shape[1:]), 0
        for table in self.tables:
            end = first + len(table.labels)
            is_own = (numbers >= first) & (numbers < end)
            (rows[is_own],), first = inputs_of(table.fetch(numbers[is_own] - first)[0]), end
        return rows
