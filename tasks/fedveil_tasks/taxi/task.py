"""The taxi task, as the server and the daemon see it."""

import logging
import math

from torch import Tensor, nn

from fedveil.errors import FedveilError
from fedveil.models.file import Estimate
from fedveil.plugin.source import Source
from fedveil.plugin.task import Statistics, Vector, Workspace
from fedveil.privacy.plan import Plan
from fedveil_tasks.taxi import evaluation
from fedveil_tasks.taxi.features import feature_count
from fedveil_tasks.taxi.grid import Grid, Integers
from fedveil_tasks.taxi.levels import level_prior
from fedveil_tasks.taxi.model import ROWS_AT_ONCE, build_network, losses, probabilities_of
from fedveil_tasks.taxi.reading.export import describe_dropped, read_trips
from fedveil_tasks.taxi.records import TaxiRecords
from fedveil_tasks.taxi.sensitivity import LEVEL_COUNTS
from fedveil_tasks.taxi.source import TaxiSource
from fedveil_tasks.taxi.spec import LEVELS, TaxiSpec

log = logging.getLogger(__name__)


class TaxiTask:
    summary_size = len(LEVELS)
    scores_size = evaluation.SCORES_SIZE

    def __init__(self, spec: TaxiSpec) -> None:
        self._spec = spec
        self._grid = Grid(spec)

    def model(self) -> nn.Sequential:
        return build_network(self._spec)

    def memory_needed(self, plan: Plan) -> int:
        """As if every cell of the area were active."""
        spec, features = self._spec, feature_count(self._spec)
        # The features, and the counts, labels and probabilities beside them.
        tables = self._grid.cells * spec.slots * (4 * features + 160)
        batch_rows = max(self._grid.cells * len(spec.training_slots) * plan.round.sample_rate, ROWS_AT_ONCE)
        # Each unit keeps a value before and after its tanh, a gradient, and a reweighted gradient.
        return tables + math.ceil(batch_rows) * 4 * (2 * features + 4 * sum(spec.hidden))

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return losses(outputs, labels)

    def scores(self, outputs: Tensor, labels: Tensor, is_filled: Tensor, summary: Vector) -> Vector:
        return evaluation.count_scores(*_forecasts(outputs, labels), is_filled.numpy(), level_prior(summary))

    def validation_loss(self, outputs: Tensor, labels: Tensor, is_filled: Tensor) -> Vector:
        return evaluation.check_loss(*_forecasts(outputs, labels), is_filled.numpy())

    def warm_up(self, source: Source, workspace: Workspace) -> float:
        return 0

    def read(self, source: Source, workspace: Workspace) -> TaxiRecords:
        if not isinstance(source, TaxiSource):
            raise TypeError("the taxi task reads only taxi data sets")
        export = read_trips(source.path, source, self._spec.timezone, with_dropoffs=self._spec.counts_dropoffs)
        demand = self._grid.locate(export.trips, source)
        is_used, left_out = self._grid.sift(export.trips, source)
        # Only the site's own log hears of this. To refuse a job for want of trips would tell the server.
        level = logging.INFO if len(demand.cells) else logging.WARNING
        dropped = describe_dropped(export.dropped + left_out)
        log.log(level, "The job reads %d trips; rows left out: %s", is_used.sum(), dropped)
        if len(demand.cells) and (empty := demand.is_open[demand.slots.max() + 1 :].sum() // self._spec.slots_per_day):
            log.warning("The job's last %d day(s) have no trips. Is the export late, or is `closed` not set?", empty)
        return TaxiRecords(self._grid, demand)

    def summary(self, statistics: Statistics) -> Vector:
        return statistics[LEVEL_COUNTS]

    def check_summary(self, plan: Plan, total: Vector, sites: int) -> None:
        with_trips = total[1:]
        noise = plan.release_of(LEVEL_COUNTS).sigma * math.sqrt(sites * len(with_trips))
        if with_trips.sum() <= 3 * noise:
            spec = self._spec
            raise FedveilError(
                f"The sites have no trips, or too few to show through the noise, in the training part of "
                f"{spec.start} to {spec.end} within {spec.area}. Check task.area, task.start and task.end."
            )

    def estimate(self, plan: Plan, total: Vector, sites: int) -> dict[str, Estimate]:
        return evaluation.estimate(total, plan.evaluation.sigma * math.sqrt(sites))


def _forecasts(outputs: Tensor, labels: Tensor) -> tuple[Vector, Integers]:
    """Each row's level probabilities, and its true level."""
    return probabilities_of(outputs, labels[:, 1:]), labels[:, 0].long().numpy()
