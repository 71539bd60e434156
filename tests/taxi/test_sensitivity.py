"""The accounting assumes bounds on what one trip can change. These tests remove a trip and measure."""

import tracemalloc
from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest
import torch

from fedveil.job.planning import plan_for
from fedveil.privacy.gaussian import add_noise
from fedveil.privacy.randomness import Randomness
from fedveil_tasks.taxi.grid import Grid
from fedveil_tasks.taxi.records import TaxiRecords
from fedveil_tasks.taxi.source import Coverage, Gap
from fedveil_tasks.taxi.trips import Trips
from support.jobs import small_city, small_job
from support.releases import exact_scores, exact_validation, releasing

CPU = torch.device("cpu")
BOTH_ENDS = {"events": "pickups-and-dropoffs"}
PAPER = BOTH_ENDS | {"inputs": "cell-and-time"}


class Neighbours:
    def __init__(self, **keys):
        job = small_job(task=keys, training={"patience": 1})
        self.task, self.plan, self.grid = job.task.build(), plan_for(job), Grid(job.task)
        self.trips = small_city()["generated-4"]
        self.whole = self.records_of(self.trips)
        source = Randomness.insecure_from_seed(0)
        self.statistics = self.whole.statistics(
            self.plan, releasing(self.task, lambda name, exact: add_noise(exact, self.plan.release_of(name), source))
        )

    def records_of(self, trips):
        return TaxiRecords(self.grid, self.grid.locate(trips))

    def each_without_one_trip(self):
        for trip in np.random.default_rng(0).choice(len(self.trips), 150):
            yield self.records_of(self.trips.select(np.delete(np.arange(len(self.trips)), trip)))

    def exact_statistics(self, records):
        exact = {}

        def note(name, value):
            exact[name] = value
            return self.statistics[name]

        records.statistics(self.plan, releasing(self.task, note))
        return exact


@pytest.mark.parametrize(
    ("keys", "rows"),
    [({}, 1), ({"lags": [1]}, 2), ({"lags": [1, 24, 168]}, 4), (BOTH_ENDS | {"lags": [3]}, 4), (PAPER, 2)],
    ids=str,
)
def test_a_trip_changes_exactly_as_many_rows_as_the_plan_says(keys, rows):
    data = Neighbours(**keys)
    whole = data.whole.table("training", data.plan, data.statistics, CPU)
    changed = []
    for records in data.each_without_one_trip():
        table = records.table("training", data.plan, data.statistics, CPU)
        assert table.released_size == whole.released_size == len(table.labels)
        changed.append(int(((table.features != whole.features).any(1) | (table.labels != whole.labels).any(1)).sum()))
    assert max(changed) == data.plan.round.rows_changed == rows


@pytest.mark.parametrize("keys", [{}, BOTH_ENDS, PAPER], ids=str)
def test_a_trip_moves_each_statistic_by_its_sensitivity_at_most(keys):
    data = Neighbours(**keys)
    whole = data.exact_statistics(data.whole)
    assert whole.keys() == {release.name for release in data.plan.statistics}
    others = [data.exact_statistics(records) for records in data.each_without_one_trip()]
    for release in data.plan.statistics:
        largest = max(np.linalg.norm(other[release.name] - whole[release.name]) for other in others)
        assert release.sensitivity / 2 < largest <= release.sensitivity + 1e-9
        # With drop-offs the bound needs both ends in one cell and hour, which few trips have.
        if not data.grid.spec.counts_dropoffs:
            assert largest == pytest.approx(release.sensitivity)


@pytest.mark.parametrize("keys", [{}, {"lags": [1, 2]}, BOTH_ENDS], ids=str)
@pytest.mark.parametrize("scale", [1, 100, 1e38])
def test_a_trip_moves_the_scores_by_their_sensitivity_at_most_whatever_the_model(keys, scale):
    data = Neighbours(**keys)
    torch.manual_seed(0)
    model = data.task.model()
    for parameter in model.parameters():
        parameter.data *= scale

    def scores(records):
        return exact_scores(
            data.task,
            records,
            data.plan,
            data.statistics,
            model,
            np.array([1e308, 1e308, -5, 10] if scale > 100 else [9, 3, 2, 1]),
        )

    whole = scores(data.whole)
    moves = np.array([np.linalg.norm(scores(records) - whole) for records in data.each_without_one_trip()])
    assert 1 < moves.max() <= data.plan.evaluation.sensitivity + 1e-9

    whole = exact_validation(data.task, data.whole, data.plan, data.statistics, model)
    moves = np.array(
        [
            exact_validation(data.task, each, data.plan, data.statistics, model) - whole
            for each in data.each_without_one_trip()
        ]
    )
    assert 10 < np.linalg.norm(moves, axis=1).max() <= data.plan.validation.sensitivity + 1e-6


def test_a_site_without_trips_still_has_a_table():
    data = Neighbours()
    empty = data.records_of(data.trips.select(np.arange(0)))
    table = empty.table(
        "training",
        data.plan,
        empty.statistics(data.plan, releasing(data.task, lambda _, exact: exact - np.arange(exact.shape[-1]))),
        CPU,
    )
    assert table.released_size == len(data.grid.training)
    assert table.features.isfinite().all()


def test_a_declared_gap_is_neither_a_row_nor_a_quiet_hour():
    data = Neighbours(lags=[24])
    coverage = Coverage(gaps=(Gap(start=datetime(2024, 1, 3), end=datetime(2024, 1, 5)),))
    records = TaxiRecords(data.grid, data.grid.locate(data.trips, coverage))
    profile, table = (
        records.profile(data.plan, data.statistics),
        records.table("training", data.plan, data.statistics, CPU),
    )
    open_slots = len(data.grid.training) - 48
    assert table.released_size == len(profile.cells) * open_slots
    np.testing.assert_allclose(profile.mean_rate * open_slots, data.statistics["cell_totals"][profile.cells])
    lag_by_slot = table.features[:, -1].reshape(-1, open_slots).abs().sum(0)
    # The first day has no day before it, and the day after the gap has none that is known.
    assert np.flatnonzero(lag_by_slot == 0).tolist() == [*range(24), *range(48, 72)]


@pytest.mark.parametrize(
    "keys", [{}, {"lags": [1, 30]}, {"lags": [200]}, BOTH_ENDS, BOTH_ENDS | {"lags": [20]}], ids=str
)
def test_a_trip_affects_the_releases_that_are_charged_to_its_day_and_no_others(keys):
    data = Neighbours(**keys)
    spec, model, trips = data.grid.spec, data.task.model(), data.trips
    # From a day before the job, and with drop-offs of every length, also too long to count.
    times = trips.times - np.where(np.arange(len(trips)) % 9, 0, 24).astype("timedelta64[h]")
    lengths = np.random.default_rng(0).integers(-90, 30 * 60, len(trips)).astype("timedelta64[m]")
    trips = Trips(times, trips.lat, trips.lon, replace(trips.dropoffs, times=times + lengths))

    def outputs(records):
        table = records.table("training", data.plan, data.statistics, CPU)
        training = [*data.exact_statistics(records).values(), table.features.numpy(), table.labels.numpy()]
        return {
            "training": [part.tobytes() for part in training],
            "validation": exact_validation(data.task, records, data.plan, data.statistics, model).tobytes(),
            "evaluation": exact_scores(data.task, records, data.plan, data.statistics, model, np.ones(4)).tobytes(),
        }

    whole = outputs(data.records_of(trips))
    affected = {part: [] for part in whole}
    for day in range(-1, 14):
        without = outputs(data.records_of(trips.select(data.grid.slot_of(trips.times) // 24 != day)))
        for part, days in affected.items():
            days += [day] * (without[part] != whole[part])
    for part, days in affected.items():
        (charged,) = getattr(spec.partitions(), part)
        assert (days[0], days[-1] + 1) == ((charged.first - spec.start).days, (charged.end - spec.start).days)


def test_the_memory_estimate_covers_the_tables_when_every_cell_is_active():
    job = small_job(task={"lags": [1, 2, 3], "cell_metres": 150, "split": [98, 1, 1]})
    task, plan, grid = job.task.build(), plan_for(job), Grid(job.task)
    records = TaxiRecords(grid, grid.locate(small_city()["generated-4"]))
    tracemalloc.start()
    try:
        table = records.table(
            "training", plan, records.statistics(plan, releasing(task, lambda _, exact: exact + 1000)), CPU
        )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(table.labels) == grid.cells * len(grid.training)
    assert peak < task.memory_needed(plan) < 4 * peak
