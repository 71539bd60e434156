"""The visits that have an outcome, ready for the network, with each patient's together."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedveil_tasks.nephropathy.cases import UNKNOWN, Cases
from fedveil_tasks.nephropathy.images.store import ImageStore
from fedveil_tasks.nephropathy.inputs import Inputs, inputs_of
from fedveil_tasks.nephropathy.limits import visits_within_limit
from fedveil_tasks.nephropathy.reading.charts import Charts, Integers, Mask, Numbers
from fedveil_tasks.nephropathy.reading.patient_table import PATIENTS
from fedveil_tasks.nephropathy.spec import AGE_BANDS, SEXES, NephropathySpec


@dataclass(frozen=True)
class Examples:
    inputs: Inputs
    outcomes: Tensor
    groups: Mask
    """For each visit, whether it is in each of GROUPS: in one sex and one age band at most."""
    ids: list[str]
    visits_of: Integers
    """How many each patient has."""

    def __len__(self) -> int:
        return len(self.outcomes)

    @property
    def shares(self) -> Numbers:
        """Of each visit in its patient."""
        return np.repeat(1 / self.visits_of, self.visits_of)

    def of_patients(self, chosen: Mask) -> "Examples":
        rows = np.flatnonzero(np.repeat(chosen, self.visits_of))
        ids = [self.ids[patient] for patient in np.flatnonzero(chosen)]
        outcomes = self.outcomes[torch.from_numpy(rows)]
        return Examples(self.inputs.select(rows), outcomes, self.groups[rows], ids, self.visits_of[chosen])


def with_outcome(charts: Charts, spec: NephropathySpec) -> Mask:
    """By visit: those that have an outcome and are within the limit for their patient. The others are counted."""
    is_usable = visits_within_limit(charts)
    charts = replace(charts, visits=charts.visits.select(is_usable))
    visits, cases = charts.visits, Cases(charts, spec)
    is_known = (cases.outcomes() != UNKNOWN).any(1)
    undated = visits.position[is_known & np.isnan(cases.index_day) & ~np.isnan(cases.latest_record_day())]
    charts.findings.count(PATIENTS, "row(s) without an index date, whose dated records are left out", undated)
    why = "row(s) with no outcome after the landmark" if spec.landmark_days else "row(s) with no outcome"
    charts.findings.count(PATIENTS, why, visits.position[~is_known & (visits.patient >= 0)])
    is_usable[is_usable] = is_known & (visits.patient >= 0)
    return is_usable


def examples_of(charts: Charts, spec: NephropathySpec, store: ImageStore) -> Examples:
    """Of charts whose visits all have an outcome. They go by id, so that the order of a file changes nothing."""
    places = np.argsort(np.argsort(np.array(charts.ids, object)))[charts.visits.patient]
    order = np.argsort(places, kind="stable")
    cases = Cases(charts.select(order), spec)
    _, firsts, visits_of = np.unique(places[order], return_index=True, return_counts=True)
    band = np.searchsorted(list(AGE_BANDS.values()), cases.value("age"), side="right")
    groups = [*(cases.is_level("sex", sex) for sex in SEXES), *(band == number for number in range(len(AGE_BANDS)))]
    return Examples(
        inputs_of(cases, store, is_limited=True),
        torch.from_numpy(cases.outcomes()).float(),
        np.column_stack(groups),
        [charts.ids[patient] for patient in cases.visits.patient[firsts]],
        visits_of,
    )
