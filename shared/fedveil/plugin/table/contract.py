"""The keys of a table task's job, and the methods that its author writes. Quick to import: no torch."""

from collections.abc import Mapping
from datetime import date
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from fedveil.plugin.cohorts import CohortName
from fedveil.plugin.spec import TaskSpec
from fedveil.plugin.table.sums import Query, Score, Sum
from fedveil.tables.schema import Kind, Schema

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor, nn


class TableContract(TaskSpec):
    """Each function sees one unit at a time, and the core clips what it gives. A mistake costs only accuracy."""

    columns: ClassVar[Mapping[str, Kind]] = {}
    """What to read: float, str, datetime.date or a tuple of levels, by the column's name."""
    unit_column: ClassVar[str | None] = None
    """The id of the protected unit, such as a patient, who may have many rows. Without it, each row is protected."""
    date_column: ClassVar[str | None] = None
    """Lets a job name cohorts, by each unit's earliest date. Without it, the whole table has one budget."""
    most_loss: ClassVar[float] = 4.0
    """The bound on one held-out unit's loss, in the evaluation and for early stopping."""
    training_keys: ClassVar[tuple[str, ...]] = ()
    """The task's own keys that leave the meaning of its weights alone, such as one that freezes a layer.

    Only in these may a job differ from the model that it starts from.
    """

    cohorts: tuple[CohortName, ...] = Field(default=(), max_length=100)
    """Without any, the job reads every unit."""
    held_out: float = Field(default=0.2, ge=0.01, le=1)
    """The share of units that train nothing, and on which the model is evaluated."""
    split_seed: int = Field(default=0, ge=0, lt=2**62)
    evaluate_on: Literal["test", "validation"] = "test"

    def features(self, rows: "pd.DataFrame") -> Any:
        """The model's input for one unit: an array, or a tuple of arrays. Every unit must give the same shapes.

        Whole numbers become int64, and others float32. None leaves the unit out.
        """
        raise NotImplementedError

    def label(self, rows: "pd.DataFrame") -> Any:
        """What the model should predict for one unit: a number or an array. None or NaN leaves the unit out."""
        raise NotImplementedError

    def model(self) -> "nn.Module | None":
        """A new network, which takes a batch of features. A task without one releases only its queries."""
        return None

    def loss(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """The loss of a batch of one unit."""
        raise NotImplementedError

    def predict(self, outputs: "Tensor") -> "Tensor":
        """Turns a batch of the model's outputs into what `fedveil.load_model(DIR).predict` returns."""
        return outputs

    def queries(self) -> Mapping[str, Query]:
        """The statistics that every job releases, by name."""
        return {}

    def scores(self) -> Mapping[str, Score]:
        """What the evaluation releases beside the loss, by name."""
        return {}

    def report(self, sums: Mapping[str, Sum]) -> Mapping[str, Any]:
        """The job's figures, from the noised sums of its queries and scores. By default they are the means.

        The scores are absent from a job that evaluates no model. The core works out each figure's interval.
        """
        return {name: each.mean for name, each in sums.items()}

    def example_rows(self) -> "pd.DataFrame":
        """An invented unit. The shapes of its features and label are those that every unit must have.

        They are public, so they cannot come from a record. Override this if one row of ones is no usable unit.
        """
        import pandas as pd

        plain = {float: [1.0], str: ["text"], date: np.array(["2000-01-01"], "datetime64[ns]")}
        return pd.DataFrame(
            {
                name: pd.Categorical(kind[:1], kind) if isinstance(kind, tuple) else plain[kind]
                for name, kind in self.columns.items()
            }
        )

    @classmethod
    def table_schema(cls) -> Schema:
        return Schema(cls.columns, cls.unit_column, cls.date_column)

    @classmethod
    def has_model(cls) -> bool:
        return cls.model is not TableContract.model

    def all_scores(self) -> dict[str, Score]:
        """The loss, and then the task's own."""
        return {
            "loss": Score(lambda outputs, labels: self.loss(outputs, labels).sum(), self.most_loss),
            **self.scores(),
        }


def padded(rows: ArrayLike, length: int) -> NDArray[Any]:
    """The last `length` rows, with rows of zeros before them if there are fewer. It gives sequences one shape."""
    kept = np.asarray(rows)[-length:]
    return np.concatenate([np.zeros((length - len(kept), *kept.shape[1:]), kept.dtype), kept])
