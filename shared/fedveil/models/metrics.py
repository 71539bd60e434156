"""A job's released figures, for Python. Quick to import."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

from fedveil.display import Displayed, frame_of
from fedveil.plugin.estimate import Estimate

if TYPE_CHECKING:
    import pandas as pd


class Metrics(Displayed, Mapping[str, Estimate]):
    """The figures that a job released, by name, each with its 95% interval. It cannot be changed."""

    def __init__(self, figures: Mapping[str, Estimate]) -> None:
        self._figures = dict(figures)

    def __getitem__(self, name: str) -> Estimate:
        return self._figures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each figure, with the columns figure, value, low and high."""
        rows = ({"figure": name, **asdict(estimate)} for name, estimate in self.items())
        return frame_of(rows, ["figure", "value", "low", "high"])

    def _title(self) -> str:
        return "Released figures, with 95% intervals" if self else "No figures were released."
