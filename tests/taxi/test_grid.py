from dataclasses import replace

import numpy as np
import pytest
from pyproj import Geod

from fedveil import config
from fedveil_tasks.taxi.grid import Grid
from fedveil_tasks.taxi.source import Coverage
from fedveil_tasks.taxi.trips import Trips
from support.jobs import small_job

CHICAGO = {"south": 41.64, "west": -87.94, "north": 42.03, "east": -87.52}


def trips(times, lat=30.02, lon=-39.97):
    times, lat, lon = np.broadcast_arrays(np.array(times, "datetime64[s]"), lat, lon)
    return Trips(times, lat, lon)


@pytest.mark.parametrize(("bearing", "cells_apart"), [(90, (0, 20)), (0, (20, 0))])
def test_cells_are_a_kilometre_each_way(bearing, cells_apart):
    grid = Grid(small_job(task={"area": CHICAGO}).task)
    lon, lat, _ = Geod(ellps="WGS84").fwd(-87.855, 41.755, bearing, 20_000)
    first, second = grid.locate(trips("2024-01-02", [41.755, lat], [-87.855, lon])).cells
    assert divmod(second - first, grid.columns) == cells_apart


def test_the_period_holds_its_first_moment_and_not_its_end():
    times = ["2023-12-31T23:59:59", "2024-01-01T00:00", "2024-01-01T01:00", "2024-01-14T23:59:59", "2024-01-15T00:00"]
    assert Grid(small_job().task).locate(trips(times)).slots.tolist() == [0, 1, 335]


def test_the_area_holds_its_corners_and_nothing_beyond():
    grid = Grid(small_job().task)
    demand = grid.locate(trips("2024-01-02", [30.0, 30.05, 30.051, 30.02], [-40.0, -39.94, -39.97, -40.001]))
    assert demand.cells.tolist() == [0, grid.cells - 1]


def test_levels():
    assert Grid(small_job().task).levels(np.array([0, 1, 2, 3, 5, 6, 99])).tolist() == [0, 1, 1, 2, 2, 3, 3]


def test_the_split_follows_time():
    period = {"start": "2024-01-01", "end": "2024-01-26"}
    grid = Grid(small_job(task=period).task)
    assert (grid.training, grid.evaluation) == (range(384), range(480, 600))
    assert Grid(small_job(task=period | {"evaluate_on": "validation"}).task).evaluation == range(384, 480)


def test_the_clock_knows_the_weekday():
    weekday, hour = Grid(small_job(task={"start": "2024-01-06", "slot_minutes": 30}).task).clock(np.arange(47, 49))
    assert (weekday.tolist(), hour.tolist()) == ([5, 6], [23.5, 0])


def test_a_cells_centre_lies_in_it():
    grid = Grid(small_job(task={"area": CHICAGO}).task)
    cells = np.arange(grid.cells)
    assert grid.cell_of(*grid.position_in(cells)).tolist() == cells.tolist()


def test_a_slot_that_a_declared_gap_touches_is_left_out_and_its_trips_are_counted():
    keys = {
        "opened": "2024-01-02",
        "closed": "2024-01-04",
        "gaps": [{"start": "2024-01-02T10:30", "end": "2024-01-03"}],
    }
    grid, coverage = Grid(small_job().task), config.check(Coverage, keys, "")
    some = trips(["2024-01-01T23:59", "2024-01-02T09:59", "2024-01-02T10:00", "2024-01-03", "2024-01-04", "2025-01-01"])
    demand = grid.locate(some, coverage)
    assert demand.open_slots(range(grid.spec.slots)).tolist() == [*range(24, 34), *range(48, 72)]
    assert demand.slots.tolist() == [33, 48]
    assert grid.sift(some, coverage)[1] == {"in a declared gap": 3, "outside the period": 1}


@pytest.mark.parametrize(
    ("pickup", "dropoff", "slots"),
    [
        ("2024-01-01T00:50", "2024-01-01T01:10", [0, 1]),
        ("2023-12-31T23:50", "2024-01-01T00:10", []),
        ("2024-01-14T23:50", "2024-01-15T00:10", [335]),
        ("2024-01-01T00:50", "2024-01-01T12:51", [0]),
        ("2024-01-02T00:10", "2024-01-01T23:30", [24, 24]),
        ("2024-01-02T00:10", "NaT", [24]),
    ],
    ids=["usual", "begun before the job", "ended after it", "too long", "the clocks went back", "no drop-off"],
)
def test_a_drop_off_counts_only_soon_after_a_pickup_in_the_period(pickup, dropoff, slots):
    trip = replace(trips([pickup]), dropoffs=trips([dropoff]))
    assert Grid(small_job(task={"events": "pickups-and-dropoffs"}).task).locate(trip).slots.tolist() == slots
