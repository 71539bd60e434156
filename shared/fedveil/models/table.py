"""The model of a table task."""

import logging
from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch

from fedveil.errors import FedveilError
from fedveil.models.predictor import Model, PathLike, as_library_call, layout_of, table_file
from fedveil.plugin.scoring import outputs_in_order
from fedveil.plugin.table.examples import Troubles, examples_of
from fedveil.plugin.table.task import TableTask
from fedveil.tables.columns import read_columns
from fedveil.tables.faults import Scrutiny
from fedveil.tables.schema import ColumnFormat
from fedveil.tables.units import Units

log = logging.getLogger(__name__)


class TableModel(Model):
    def predict(self, data: "PathLike | pd.DataFrame", *, reading: Mapping[str, object] | None = None) -> pd.DataFrame:
        """Gives one row for each unit, in the order of the table. It needs only the columns that `features` reads.

        The index holds the unit's id, or else its row's number from 1. The columns are `prediction`, or
        `prediction_0` and so on. They are NaN for a unit that the task cannot use, and a logged warning says why.
        `reading` has the keys of a site's [datasets.NAME] table that say how to read. No epsilon covers a prediction.
        """
        task, troubles = self._file.job.task, Troubles(quotes_errors=True)
        assert isinstance(task, TableTask)
        layout = layout_of(ColumnFormat, reading)
        with as_library_call(), table_file(data) as path:
            columns = read_columns(path, task.table_schema(), layout, Scrutiny.PERSON, may_lack_columns=True)
            units = Units(columns)
            examples = examples_of(task, units, troubles, with_labels=False)
            if not examples.is_usable.any():
                lacking = ", ".join(name for name in task.columns if name not in columns.frame)
                causes = [*([f"It lacks the column(s) {lacking}."] if lacking else []), *columns.notes, *troubles.notes]
                raise FedveilError("\n  ".join([f"{path} has no unit that the model can use.", *causes]))
            outputs = outputs_in_order(self.network(), examples.features)
            has_failed = outputs.reshape(len(units), -1).isnan().any(1).numpy()
            with torch.no_grad():
                values = task.predict(outputs).reshape(len(units), -1).double().numpy()
        troubles.count("are left out because the model fails on them", int((examples.is_usable & has_failed).sum()))
        for note in (*columns.notes, *troubles.notes):
            log.warning("%s", note)
        values[~examples.is_usable | has_failed] = np.nan
        names = ["prediction"] if values.shape[1] == 1 else [f"prediction_{n}" for n in range(values.shape[1])]
        return pd.DataFrame(
            values, pd.Index(columns.written_ids[units.first_rows], name=task.unit_column or "row"), names
        )

    def network(self) -> torch.nn.Module:
        """A new copy of the trained network, in eval mode."""
        return self._file.network().eval()
