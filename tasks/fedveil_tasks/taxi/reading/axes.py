"""Notices latitudes and longitudes that have changed places. No job does this, because it looks at all the rows."""

import re
from importlib.resources import files

import numpy as np

from fedveil.tables.loading import Loaded
from fedveil_tasks.taxi.trips import Degrees

_SAMPLE = 10_000
_EARTH_KM = 6_371
# Positions are swapped if they lie this far from the time zone's own city, and the other order brings them much nearer.
_FAR_KM, _NEARER = 1_000, 3
# No time zone reaches so far from its city.
_ELSEWHERE_KM = 5_000
# The latitudes of all towns with taxis.
_SOUTHMOST, _NORTHMOST = -56, 79


def sample_positions(loaded: Loaded) -> tuple[Degrees, Degrees]:
    """Some of the positions as they are written, whether or not they are on the Earth."""
    if "start_lat" not in loaded.columns:
        return np.zeros(0), np.zeros(0)
    step = loaded.database.execute(f"SELECT count(*) FROM {loaded.name}").fetchall()[0][0] // _SAMPLE + 1
    found = loaded.database.execute(
        f"SELECT start_lat, start_lon FROM {loaded.name} WHERE rowid % {step} = 0 "
        "AND isfinite(start_lat) AND isfinite(start_lon) AND (start_lat != 0 OR start_lon != 0)"
    ).fetchnumpy()
    return np.asarray(found["start_lat"]), np.asarray(found["start_lon"])


def look_swapped(lat: Degrees, lon: Degrees, timezone: str) -> bool:
    """Whether most positions make sense only in the other order."""
    is_odd = (lat < _SOUTHMOST) | (lat > _NORTHMOST)
    if city := _city_of(timezone):
        away = _kilometres(lat, lon, *city)
        is_odd |= (away > _FAR_KM) & (away > _NEARER * _kilometres(lon, lat, *city))
    fits_swapped = (lon >= _SOUTHMOST) & (lon <= _NORTHMOST) & (np.abs(lat) <= 180)
    return int(np.count_nonzero(is_odd & fits_swapped)) > len(lat) / 2


def lie_elsewhere(lat: Degrees, lon: Degrees, timezone: str) -> bool:
    """Whether most positions are in another part of the world than the time zone, as when a minus sign is missing."""
    city, is_on_earth = _city_of(timezone), (np.abs(lat) <= 90) & (np.abs(lon) <= 180)
    if city is None:
        return False
    return int(np.count_nonzero(is_on_earth & (_kilometres(lat, lon, *city) > _ELSEWHERE_KM))) > len(lat) / 2


def _city_of(timezone: str) -> tuple[float, float] | None:
    """The latitude and longitude of the place that a zone is named after. UTC has none."""
    folder = files("tzdata") / "zoneinfo"
    table, rules = ((folder / name).read_text("utf-8") for name in ("zone.tab", "tzdata.zi"))
    # An old name such as US/Eastern is a link to the zone.
    for name in (timezone, *re.findall(rf"(?m)^L (\S+) {re.escape(timezone)}$", rules)):
        if found := re.search(rf"\t([-+]\d\d)(\d\d)\d*([-+]\d{{3}})(\d\d)\d*\t{re.escape(name)}\s", table):
            lat, lon = (int(found[n]) + int(found[n][0] + found[n + 1]) / 60 for n in (1, 3))
            return lat, lon
    return None


def _kilometres(lat: Degrees, lon: Degrees, to_lat: float, to_lon: float) -> Degrees:
    here, there = np.radians(lat), np.radians(to_lat)
    cosine = np.sin(here) * np.sin(there) + np.cos(here) * np.cos(there) * np.cos(np.radians(lon - to_lon))
    return np.asarray(_EARTH_KM * np.arccos(cosine.clip(-1, 1)))
