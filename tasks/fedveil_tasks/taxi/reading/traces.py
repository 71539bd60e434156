"""Finds trips in GPS traces and in tables of events. All times here are UTC."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedveil_tasks.taxi.trips import Degrees, Mask, Times

JOIN_SECONDS = 45
NO_ROW = -1
_SHORTEST_TRIP_SECONDS = 180
# The years 1900 to 2200 take fewer seconds than this, with days to spare.
_SECONDS_BITS = 34
_BEFORE_ANY_TIME = np.datetime64("1899-12-01", "s")

Vehicles = NDArray[np.uint64]
Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Fixes:
    """Sorted by vehicle and then time, under one key."""

    vehicles: Vehicles
    keys: Rows
    lat: Degrees
    lon: Degrees

    @staticmethod
    def of(vehicles: Vehicles, times: Times, lat: Degrees, lon: Degrees) -> "Fixes":
        known = np.unique(vehicles)
        keys = _keys(np.searchsorted(known, vehicles), times)
        order = np.argsort(keys, kind="stable")
        return Fixes(known, keys[order], lat[order], lon[order])

    def position_at(self, vehicles: Vehicles, times: Times) -> tuple[Degrees, Degrees]:
        """That of the vehicle's nearest fix within 45 s before or after, as in the paper. NaN if there is none."""
        if not len(self.keys):
            return np.full(len(times), np.nan), np.full(len(times), np.nan)
        numbers = np.searchsorted(self.vehicles, vehicles).clip(max=len(self.vehicles) - 1)
        keys = _keys(numbers, times)
        after = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        before = (after - 1).clip(min=0)
        nearest = np.where(np.abs(self.keys[before] - keys) <= np.abs(self.keys[after] - keys), before, after)
        is_near = np.abs(self.keys[nearest] - keys) <= JOIN_SECONDS
        is_near &= (self.vehicles[numbers] == vehicles) & ~np.isnat(times)
        return np.where(is_near, self.lat[nearest], np.nan), np.where(is_near, self.lon[nearest], np.nan)


def occupied_runs(vehicles: Vehicles, times: Times, occupied: Mask) -> tuple[Rows, Rows]:
    """The first and last occupied fix of each run that follows a vacant one. An unfinished run has no last.

    Both ends are the trip's own fixes, so to take one trip away moves no other.
    """
    order = _in_order(vehicles, times, occupied)
    vehicles, occupied = vehicles[order], occupied[order]
    is_same_vehicle = vehicles[1:] == vehicles[:-1]
    firsts = np.flatnonzero(is_same_vehicle & occupied[1:] & ~occupied[:-1]) + 1
    stops = np.flatnonzero(np.append(~is_same_vehicle | ~occupied[1:], True))
    lasts = stops[np.searchsorted(stops, firsts)]
    return order[firsts], np.where(np.append(is_same_vehicle, False)[lasts], order[lasts], NO_ROW)


def pair_events(vehicles: Vehicles, times: Times, is_pickup: Mask) -> tuple[Rows, Rows]:
    """Each pickup and its drop-off, if it has one.

    They pair as brackets do, because then to take one pair away leaves every other pair as it is. To pair each
    with the next event would not.
    """
    order = _in_order(vehicles, times, is_pickup)
    is_opening = is_pickup[order]
    depth = np.cumsum(np.where(is_opening, 1, -1)) + ~is_opening
    by_depth = np.argsort(depth, kind="stable")
    order, depth = order[by_depth], depth[by_depth]
    is_closed = (depth[1:] == depth[:-1]) & (vehicles[order[1:]] == vehicles[order[:-1]])
    partners = np.append(np.where(is_closed, order[1:], NO_ROW), NO_ROW)[: len(order)]
    return order[is_pickup[order]], partners[is_pickup[order]]


def look_like_fixes(vehicles: Vehicles, times: Times) -> bool:
    """Whether most rows follow another of the same vehicle sooner than a new trip could."""
    keys = np.sort(_keys(np.unique(vehicles, return_inverse=True)[1], times))
    steps = np.diff(keys)
    return len(steps) >= 20 and int(np.count_nonzero((steps > 0) & (steps <= _SHORTEST_TRIP_SECONDS))) > len(steps) / 2


def _in_order(vehicles: Vehicles, times: Times, flags: Mask) -> Rows:
    """Within one second, one trip ends before the next begins."""
    keys = _keys(np.searchsorted(np.unique(vehicles), vehicles), times)
    return np.argsort(keys * 2 + flags, kind="stable")


def _keys(vehicle_numbers: Rows, times: Times) -> Rows:
    seconds = np.where(np.isnat(times), 0, (times - _BEFORE_ANY_TIME).view(np.int64))
    keys: Rows = (vehicle_numbers << _SECONDS_BITS) + seconds
    return keys
