"""One hospital's patients, as the core takes them."""

import torch
from torch import Tensor

from fedveil.plugin.source import Source
from fedveil.plugin.units import Fold, Holdout, UnitRecords
from fedveil.privacy.dpsgd.table import Rows, Table
from fedveil_tasks.nephropathy.examples import Examples
from fedveil_tasks.nephropathy.reading.charts import Integers, Mask
from fedveil_tasks.nephropathy.spec import PATIENT_COUNT, NephropathySpec
from fedveil_tasks.nephropathy.withdrawals import Withdrawals


class PatientRecords(UnitRecords):
    def __init__(self, examples: Examples, spec: NephropathySpec, withdrawals: Withdrawals | None = None) -> None:
        # Not a method: a cycle of references would keep the records past the time that is set aside for freeing them.
        def fetch(patients: Mask, device: torch.device) -> tuple[Tensor | Rows, Tensor]:
            own = examples.of_patients(patients)
            return own.inputs.on(device), torch.cat([own.outcomes, torch.from_numpy(own.groups)], 1).to(device)

        holdout = Holdout(spec.split_seed, Fold[spec.evaluate_on.upper()])
        super().__init__(examples.ids, examples.visits_of, fetch, holdout, PATIENT_COUNT)
        self._examples, self._withdrawals = examples, withdrawals
        self._tables: list[tuple[Table, Integers]] = []

    def follow_opt_outs(self, source: Source) -> int | None:
        if self._withdrawals is None or (leaving := self._withdrawals.new_in(source)) is None:
            return None
        for table, places in self._tables:
            table.withdraw(places[leaving][places[leaving] >= 0])
        return self._withdrawals.count

    def scored(self) -> Examples:
        return self._examples.of_patients(self.is_scored)

    def unscored(self) -> Examples:
        return self._examples.of_patients(self.is_unscored)

    def _keep(self, table: Table, places: Integers) -> None:
        if self._withdrawals:
            self._tables.append((table, places))
