"""One hospital's patients, and all that a job computes from them."""

import numpy as np
import torch

from fedveil.plugin import task as protocol
from fedveil.plugin.source import Source
from fedveil.plugin.task import AddNoise, Statistics
from fedveil.privacy.dpsgd.table import Table
from fedveil.privacy.gaussian import upper_bound
from fedveil.privacy.plan import Plan
from fedveil_tasks.nephropathy.cohort import Part, parts_of
from fedveil_tasks.nephropathy.examples import Examples
from fedveil_tasks.nephropathy.reading.charts import Integers, Mask
from fedveil_tasks.nephropathy.spec import PATIENT_COUNT, NephropathySpec
from fedveil_tasks.nephropathy.withdrawals import Withdrawals

# The noised count divides the gradient, so it must not come near zero.
LEAST_RELEASED_SIZE = 10
# The order of the noised counts.
_COUNTED = (Part.TRAINING, Part.VALIDATION, Part.TEST)


class PatientRecords:
    def __init__(self, examples: Examples, spec: NephropathySpec, withdrawals: Withdrawals | None = None) -> None:
        self._examples, self._withdrawals = examples, withdrawals
        self._parts = parts_of(examples.ids, spec.split_seed)
        self._scored = Part.TEST if spec.evaluate_on == "test" else Part.VALIDATION
        self._tables: list[tuple[Table, Integers]] = []
        """Each with the unit that every patient is in it, or -1."""

    def statistics(self, plan: Plan, add_noise: AddNoise) -> Statistics:
        counts = [self._members(part, plan).sum() for part in _COUNTED]
        return {PATIENT_COUNT: add_noise(PATIENT_COUNT, np.array(counts, float))}

    def table(self, part: protocol.Part, plan: Plan, statistics: Statistics, device: torch.device) -> Table:
        own = {"training": Part.TRAINING, "validation": Part.VALIDATION, "evaluation": self._scored}[part]
        members = self._members(own, plan)
        examples = self._examples.of_patients(members)
        # A ledger of format 1 may hold the training count alone. It bounds the smaller parts too.
        count = np.resize(statistics[PATIENT_COUNT], len(_COUNTED))[_COUNTED.index(own)]
        table = Table(
            examples.inputs.on(device),
            torch.cat([examples.outcomes, torch.from_numpy(examples.groups)], 1).to(device),
            max(int(count), LEAST_RELEASED_SIZE),
            examples.visits_of,
            upper_bound(count, plan.release_of(PATIENT_COUNT)),
        )
        if self._withdrawals:
            self._tables.append((table, np.where(members, members.cumsum() - 1, -1)))
        return table

    def follow_opt_outs(self, source: Source) -> int | None:
        if self._withdrawals is None or (leaving := self._withdrawals.new_in(source)) is None:
            return None
        for table, units in self._tables:
            table.withdraw(units[leaving][units[leaving] >= 0])
        return self._withdrawals.count

    def scored(self) -> Examples:
        return self._examples.of_patients(self._parts == self._scored)

    def unscored(self) -> Examples:
        """Never the test patients, not even while the validation part is scored."""
        return self._examples.of_patients(self._parts > self._scored)

    def _members(self, part: Part, plan: Plan) -> Mask:
        """The validation part trains too, unless something needs it. A part that the job does not use is empty."""
        held_out = [self._scored, *([Part.VALIDATION] if plan.validation else [])]
        members: Mask = self._parts > max(held_out) if part == Part.TRAINING else self._parts == part
        return members & (part in (Part.TRAINING, *held_out))
