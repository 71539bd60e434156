"""The smallest task whose unit is the patient, on generated records, to run cohorts through a real site."""

from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
import torch
from torch import nn

from fedveil.models.file import Estimate
from fedveil.plugin import cohorts
from fedveil.plugin.source import Source
from fedveil.plugin.spec import TaskSpec
from fedveil.privacy.dpsgd.table import Table
from fedveil.privacy.gaussian import upper_bound
from fedveil.privacy.sensitivity import Sensitivities, Statistic

# One patient a day, from 2018 to 2020.
FIRST_SEEN = [date(2018, 1, 1) + timedelta(days) for days in range(1096)]


class PatientSpec(TaskSpec):
    source = Source
    cohorts: tuple[cohorts.CohortName, ...]

    def sensitivities(self):
        count, scores = Statistic("count", 1, 0.05, "Patients"), Statistic("evaluation", 1, 0.05, "Right answers")
        return Sensitivities("patient", "All of one patient's records.", None, (count,), scores)

    def partitions(self):
        return cohorts.partitions_of(self.cohorts)

    def build(self):
        return PatientTask(self)


@dataclass
class PatientRecords:
    features: torch.Tensor

    def statistics(self, plan, add_noise):
        return {"count": add_noise("count", np.array([float(len(self.features))]))}

    def table(self, part, plan, statistics, device):
        count = statistics["count"][0]
        most = upper_bound(count, plan.release_of("count"))
        return Table(self.features, (self.features[:, 0] > 0).long(), max(int(count), 10), most_units=most)

    def follow_opt_outs(self, source):
        return None


@dataclass
class PatientTask:
    spec: PatientSpec
    summary_size = scores_size = 1

    def model(self):
        return nn.Sequential(nn.Linear(3, 2))

    def memory_needed(self, plan):
        return 0

    def loss(self, outputs, labels):
        return nn.functional.cross_entropy(outputs, labels, reduction="none")

    def scores(self, outputs, labels, is_filled, summary):
        return np.array([float((is_filled & (outputs.argmax(1) == labels)).sum())])

    def warm_up(self, source, workspace):
        return 0

    def read(self, source, workspace):
        reach = self.spec.partitions()
        features = torch.randn(len(FIRST_SEEN), 3, generator=torch.Generator().manual_seed(0))
        return PatientRecords(features[[cohorts.is_named(day, reach) for day in FIRST_SEEN]])

    def summary(self, statistics):
        return statistics["count"]

    def check_summary(self, plan, total, sites):
        pass

    def estimate(self, plan, total, sites):
        return {"right": Estimate(total[0], total[0], total[0])}
