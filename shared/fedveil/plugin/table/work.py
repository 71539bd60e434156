"""A table task as the server and the daemon see it."""

import logging
import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedveil.errors import FedveilError
from fedveil.plugin.estimate import Estimate
from fedveil.plugin.register import Register
from fedveil.plugin.scoring import outputs_in_order, score_program
from fedveil.plugin.source import Source
from fedveil.plugin.table.contract import TableContract
from fedveil.plugin.table.examples import Troubles, blank_example
from fedveil.plugin.table.figures import check_report, estimates_from
from fedveil.plugin.table.records import TableRecords, in_cohorts
from fedveil.plugin.table.source import TableSource
from fedveil.plugin.table.sums import UNIT_COUNT, WHOLE, Score
from fedveil.plugin.task import Scorer, Statistics, Task, Workspace
from fedveil.plugin.units import shows_through_noise
from fedveil.privacy.bounds import Vector
from fedveil.privacy.plan import Plan
from fedveil.tables.columns import read_columns
from fedveil.tables.faults import Scrutiny
from fedveil.tables.units import Units

log = logging.getLogger(__name__)

# A site's true size is private, so a job's memory is judged for a table of this size.
_NOMINAL_UNITS = 100_000


class TableWork(Task):
    """Its summary holds the queries' sums, the three folds' counts if there is a model, and the number of sites."""

    def __init__(self, task: TableContract) -> None:
        super().__init__(task.sensitivities())
        self._task = task

    def read(self, source: Source, workspace: Workspace) -> TableRecords:
        assert isinstance(source, TableSource)
        task, troubles, register = self._task, Troubles(quotes_errors=False), Register(workspace)
        columns = read_columns(source.path, task.table_schema(), source, Scrutiny.JOB)
        units = in_cohorts(task, Units(columns), troubles, register)
        records = TableRecords.of(task, units, troubles, register)
        # Only the site's own log hears of this. To refuse a job for want of units would tell the server.
        log.log(logging.INFO if len(units) else logging.WARNING, "The job reads %d unit(s)", len(units))
        for note in (*columns.notes, *troubles.notes):
            log.warning("%s", note)
        return records

    def model(self) -> nn.Module:
        try:
            network = self._task.model() if self._task.has_model() else super().model()
        except Exception as error:
            raise FedveilError(f"The task {self._task.kind} cannot build its model: {error!r}.") from error
        if not isinstance(network, nn.Module):
            raise FedveilError(f"The task {self._task.kind} is faulty: `model` must return a torch.nn.Module.")
        return network

    def example(self) -> tuple[tuple[Tensor, ...], Tensor]:
        return blank_example(self._task)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self._task.loss(outputs, labels)

    def scorer(self, summary: Vector) -> Scorer:
        return partial(_scores_of, list(self._task.all_scores().values()))

    def validation_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        # Early stopping divides the first by the second, so the count is in the loss's units.
        loss, count = _scores_of([self._task.all_scores()["loss"]], outputs, labels)
        return torch.stack([loss, count / self._task.most_loss])

    def memory_needed(self, plan: Plan) -> int:
        features, labels = self.example() if self._task.has_model() else ((), torch.zeros(0))
        queries = sum(each.size + 1 for each in self._task.queries().values())
        # The examples twice, since each table takes a copy.
        return _NOMINAL_UNITS * (2 * sum(each.nbytes for each in (*features, labels)) + 24 * queries)

    def summary(self, statistics: Statistics) -> Vector:
        return np.append(super().summary(statistics), 1)

    @property
    def summary_size(self) -> int:
        return super().summary_size + 1

    def check(self, *, evaluates: bool) -> None:
        if not (evaluates or self._task.queries()):
            raise FedveilError(
                "The job would spend its budget on nothing: it has no rounds, its task has no queries, and it was "
                "given no model to evaluate. Give one with --from-model, or from_model in Python."
            )
        check_report(self._task, has_scores=evaluates)
        if evaluates:
            features, labels = self.example()
            score_program(self.scorer(np.zeros(0)), outputs_in_order(self.model(), features), labels, self.scores_size)

    def check_summary(self, plan: Plan, summary: Vector, sites: int) -> None:
        training, _, held_out = summary[-4:-1]
        if not shows_through_noise(training if plan.max_rounds else training + held_out, plan, UNIT_COUNT, sites):
            raise FedveilError(
                "The sites have no units that the task can use, or too few to show through the noise. Each site's log "
                "says how many it left out and why, and so does `fedveil task check`."
            )

    def report(self, plan: Plan, summary: Vector, scores: Vector | None, sites: int) -> dict[str, Estimate]:
        # Other sites may have taken part in the summary than in the evaluation.
        queries, in_summary = self._task.queries(), max(summary[-1], 1)
        sigmas = [
            plan.release_of(name).sigma * math.sqrt(in_summary)
            for name, query in queries.items()
            for _ in range(query.size + 1)
        ]
        noised = summary[: len(sigmas)]
        if scores is not None and plan.evaluation:
            noised = np.concatenate([noised, scores])
            sigmas += [plan.evaluation.sigma * math.sqrt(sites)] * len(scores)
        return estimates_from(self._task, noised, np.array(sigmas), has_scores=scores is not None)


def _scores_of(scores: list[Score], outputs: Tensor, labels: Tensor) -> Tensor:
    """Lays the scores out as `bound_of` says."""
    parts = []
    for score in scores:
        values = score.function(outputs.clone(), labels.clone()).reshape(score.size).double() * (WHOLE / score.bound)
        counted = torch.cat([values, values.new_full((1,), WHOLE)])
        parts.append(torch.where(values.isfinite().all(), counted, 0))
    return torch.cat(parts)
