"""The smallest task whose unit is the patient, on generated records, to run cohorts through a real site."""

from datetime import date, timedelta

import numpy as np
import torch
from torch import nn

from fedveil.plugin import cohorts
from fedveil.plugin.source import Source
from fedveil.plugin.spec import TaskSpec
from fedveil.plugin.task import Task
from fedveil.plugin.units import Holdout, UnitRecords
from fedveil.privacy.bounds import Bound, Histogram, Interval
from fedveil.privacy.sensitivity import Sensitivities, Statistic

# One patient a day, from 2018 to 2020.
FIRST_SEEN = [date(2018, 1, 1) + timedelta(days) for days in range(1096)]


class PatientSpec(TaskSpec):
    source = Source
    cohorts: tuple[cohorts.CohortName, ...]

    def sensitivities(self):
        count = Statistic("count", Histogram(), 0.05, "Patients", summed=1)
        scores = Statistic("evaluation", Bound.of(Interval(0, 1)), 0.05, "Right answers")
        return Sensitivities("patient", "All of one patient's records.", None, (count,), scores)

    def partitions(self):
        return cohorts.partitions_of(self.cohorts)

    def build(self):
        return PatientTask(self)


class PatientTask(Task):
    def __init__(self, spec):
        super().__init__(spec.sensitivities())
        self.spec = spec

    def model(self):
        return nn.Sequential(nn.Linear(3, 2))

    def example(self):
        return torch.zeros(1, 3), torch.zeros(1, dtype=torch.int64)

    def loss(self, outputs, labels):
        return nn.functional.cross_entropy(outputs, labels, reduction="none")

    def scorer(self, summary):
        return lambda outputs, labels: outputs.argmax(1) == labels

    def read(self, source, workspace):
        ids = [str(day) for day in FIRST_SEEN if cohorts.is_named(day, self.spec.partitions())]
        features = torch.randn(len(ids), 3, generator=torch.Generator().manual_seed(0))

        def fetch(chosen, device):
            return features[chosen], (features[chosen, 0] > 0).long()

        return UnitRecords(ids, np.ones(len(ids), int), fetch, Holdout(), "count")
