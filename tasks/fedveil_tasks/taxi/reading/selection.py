"""Decides from a table's header what its rows are, and which columns to load."""

import re
from collections.abc import Mapping
from enum import StrEnum
from itertools import count
from typing import NamedTuple

from fedveil.errors import FedveilError
from fedveil.tables.headers import Wanted, simplify
from fedveil.tables.loading import Table
from fedveil_tasks.taxi.reading import columns as names
from fedveil_tasks.taxi.reading.format import TripFormat

_TIME_ROLES = ("pickup_time", "pickup_date", "time", "date")
_PLACE_ROLES = ("pickup_lat", "lat", "pickup_point", "polyline", "pickup_zone", "zone")
_DATES = (*_TIME_ROLES, "dropoff_time", "dropoff_date")
_FIGURES = (*_TIME_ROLES, "pickup_lat", "pickup_lon", "lat", "lon", "pickup_point", "polyline")
# A trip's own time and place, which are compared as they were read, and not as they are spelt.
START_ROLES = (
    *(("pickup_time", "time"), ("pickup_date", "date"), ("am_pm",)),
    *(("pickup_lat", "lat", "pickup_point"), ("pickup_lon", "lon")),
)
_START_TIME = ("pickup_time", "time"), ("pickup_date", "date")
_START_PREFIXES = ("pickup_", "")
_END_ROLES = (*(role for role in names.USUAL_HEADERS if role.startswith("dropoff_")), "trip_seconds", "polyline")
_RIVALLED_ROLES = ("pickup_time", "time", "pickup_lat", "lat", "pickup_zone", "zone")
# A header that says how it differs from the one that is read.
_SAME_THING = re.compile(r"(utc|local|hour)$|centroid")
_WALL_CLOCK_TYPES = ("TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS")
_NUMBER = r"(-?\d+(?:\.\d+)?)"
_PAIR = rf"{_NUMBER}[ ,]+{_NUMBER}"


class RowKind(StrEnum):
    TRIPS = "trips"
    EVENTS = "pickups and drop-offs"
    FIXES = "GPS fixes"


class Rival(NamedTuple):
    """Two headers of one table that could both have a role."""

    role: str
    chosen: str
    other: str


def wanted_in_export(layout: TripFormat, site_column: str | None) -> Wanted:
    named = layout.columns | ({"site": site_column} if site_column else {})
    usual = names.USUAL_HEADERS | {"vague_event": names.VAGUE_EVENT_HEADERS}
    needs = (_TIME_ROLES, (*_PLACE_ROLES, "vehicle"))
    return Wanted(usual, named, needs, names.IMPLIED_HEADERS, figures=_FIGURES, dates=_DATES)


def wanted_in_traces(layout: TripFormat) -> Wanted:
    needs = (("time", "date"), ("lat",))
    return Wanted(
        names.USUAL_HEADERS, layout.trace_columns, needs, names.IMPLIED_HEADERS, figures=_FIGURES, dates=_DATES
    )


class ExportSelection:
    """Loads `start_*` for each row's own time and place, and `end_*` for a trip's drop-off."""

    def __init__(self, layout: TripFormat, *, with_dropoffs: bool, with_hints: bool) -> None:
        """Hints are columns that would show rows taken for trips to be something else."""
        self._layout = layout
        self._with_dropoffs = with_dropoffs
        # Whoever names the pickup's time has said that the rows are trips.
        self._with_hints = with_hints and "pickup_time" not in layout.columns
        self._with_rivals = with_hints
        self._file_numbers = count(1)
        self.kind: RowKind | None = None
        self.place_headers: list[str] = []
        self.notes: list[str] = []
        self.hint_headers: dict[str, str] = {}
        self.headers: dict[str, list[str]] = {}
        """The headers that are read, by role. A role in the traces is such as traces.lat."""
        self.rivals: dict[str, Rival] = {}
        """By the prefix under which each is loaded."""

    def __call__(self, table: Table) -> dict[str, str]:
        layout = self._layout
        says_pickup = bool(table.first_of("pickup_time", "pickup_date", "pickup_lat", "pickup_zone", "polyline"))
        has_place = bool(table.first_of(*_PLACE_ROLES))
        event = table.first_of("event", *(() if has_place else ("vague_event",)))
        if "occupied" in layout.columns or (table.has("occupied") and not says_pickup):
            kind = RowKind.FIXES
        elif "event" in layout.columns or (event and not says_pickup):
            kind = RowKind.EVENTS
        else:
            kind = RowKind.TRIPS
        if self.kind not in (None, kind):
            raise FedveilError(
                f"The rows of {table.path} are {kind}, but those of the files before it are {self.kind}. Keep one "
                "kind in the folder. Traces for a table of events go under `traces`, or --traces."
            )
        self.kind = kind

        columns = _time(table, "start", *_START_TIME)
        if not columns:
            raise table.lacks("pickup_time")
        columns |= self._place(table, "start", _START_PREFIXES)
        if not (layout.traces or {"start_lat", "start_zone"} & columns.keys()):
            raise table.lacks(
                "pickup_lat",
                "A location is coordinates, a zone id or a polyline: name it under `columns` in the site's settings, "
                "or pass --column ROLE=HEADER. To locate the rows by GPS traces, set `traces` or pass --traces.",
            )
        if table.has("site"):
            columns["site"] = table.text("site")
        if kind != RowKind.TRIPS or layout.traces or layout.vehicle_per_file:
            columns["vehicle"] = self._vehicle(table, own_file=kind == RowKind.FIXES and len(table.headers) <= 4)
        if kind == RowKind.FIXES:
            columns["flag"] = _is_occupied(table, "occupied")
        elif kind == RowKind.EVENTS:
            columns["flag"] = _is_pickup(table, event or "event")
        elif table.has("trip_id"):
            columns["trip_id"] = _trip_id(table)
        # Whether or not drop-offs are read now, so that one confirmation holds for every job.
        ends = {role: table.header_of(role) for role in _END_ROLES if kind == RowKind.TRIPS and table.has(role)}
        self._note_headers({role: header for role, header in table.used.items() if role != "site"} | ends)
        columns |= self._rivals(table) if self._with_rivals else {}
        if kind == RowKind.TRIPS:
            columns |= self._dropoff(table) if self._with_dropoffs else {}
            columns |= self._hints(table, says_pickup) if self._with_hints else {}
        return columns

    def of_traces(self, table: Table) -> dict[str, str]:
        columns = _time(table, "start", ("time",), ("date",))
        if not (columns and table.has("lat", "lon")):
            role = "time" if not columns else "lon" if table.has("lat") else "lat"
            raise table.lacks(role, f"Name it under `trace_columns`, or pass --trace-column {role}=HEADER.")
        place = {"start_lat": table.number("lat"), "start_lon": table.number("lon")}
        if not table.has("vehicle"):
            raise table.lacks("vehicle", "Name it under `trace_columns`, or pass --trace-column vehicle=HEADER.")
        columns |= place | {"vehicle": f"id_of({table.value('vehicle')})"}
        self._note_headers({f"traces.{role}": header for role, header in table.used.items()})
        return columns

    def _note_headers(self, headers: Mapping[str, str]) -> None:
        for role, header in headers.items():
            if header not in self.headers.setdefault(role, []):
                self.headers[role].append(header)

    def _rivals(self, table: Table) -> dict[str, str]:
        """Loads the other columns that could be a row's time or place, to see whether it matters which is read."""
        columns: dict[str, str] = {}
        for role in filter(table.used.__contains__, _RIVALLED_ROLES):
            for other in table.rivals(role):
                rival = Rival(role, table.header_of(role), other.header_of(role))
                is_confirmed = simplify(rival.chosen) in map(simplify, self._layout.confirmed.get(role, ()))
                if is_confirmed or _SAME_THING.search(simplify(rival.other)):
                    continue
                prefix = next((key for key, each in self.rivals.items() if each == rival), f"rival{len(self.rivals)}")
                self.rivals[prefix] = rival
                if role.endswith("time"):
                    columns |= _time(other, prefix, *_START_TIME)
                elif role.endswith("lat"):
                    columns[f"{prefix}_lat"] = other.number(role)
                else:
                    columns[f"{prefix}_zone"] = f"id_of({other.value(role)})"
        return columns

    def _hints(self, table: Table, says_pickup: bool) -> dict[str, str]:
        hints = {}
        if role := table.first_of("event", "vague_event"):
            hints["event_hint"], self.hint_headers["event"] = _is_pickup(table, role), table.header_of(role)
        if role := table.first_of("occupied", *(() if says_pickup else ("vague_event",))):
            hints["occupied_hint"], self.hint_headers["occupied"] = _is_occupied(table, role), table.header_of(role)
        if table.has("vehicle") and not says_pickup:
            hints["vehicle_hint"] = f"id_of({table.value('vehicle')})"
        return hints

    def _vehicle(self, table: Table, *, own_file: bool) -> str:
        if table.has("vehicle") or self._layout.traces:
            return f"id_of({table.value('vehicle')})"
        if own_file or self._layout.vehicle_per_file:
            self.notes = ["There is no vehicle column, so each file is taken to be one vehicle's."]
            return f"{next(self._file_numbers)}::UBIGINT"
        raise table.lacks(
            "vehicle",
            "Name it under `columns` in the site's settings, or pass --column vehicle=HEADER. If each file is one "
            "vehicle's, set `vehicle_per_file` or pass --vehicle-per-file.",
        )

    def _place(self, table: Table, end: str, prefixes: tuple[str, ...]) -> dict[str, str]:
        columns, used = {}, []
        lat, lon = (table.first_of(*(f"{prefix}{axis}" for prefix in prefixes)) for axis in ("lat", "lon"))
        if lat or lon:
            used = [lat or f"{prefixes[0]}lat", lon or f"{prefixes[0]}lon"]
            columns = {f"{end}_lat": table.number(used[0]), f"{end}_lon": table.number(used[1])}
        elif shape := table.first_of(f"{prefixes[0]}point", "polyline"):
            used, text = [shape], table.text(shape)
            pair = rf"^(?:(?i:SRID)=\d+;)?[^\d-]*{_PAIR}" if end == "start" else rf"{_PAIR}[\]) ]*$"
            first, second = (f"try_cast(regexp_extract({text}, '{pair}', {n}) AS DOUBLE)" for n in (1, 2))
            # GeoJSON and WKT put the longitude first. People, who write no brackets or round ones, do not.
            order = self._layout.point_order
            is_lon_first = str(order == "lon-lat") if order else rf"regexp_matches({text}, '^[\[A-Za-z]')"
            columns = {
                f"{end}_{name}": f"CASE WHEN {is_lon_first} THEN {a} ELSE {b} END"
                for name, a, b in (("lat", second, first), ("lon", first, second))
            }
        zone = table.first_of(*(f"{prefix}zone" for prefix in prefixes))
        if zone and (self._layout.zones or not (lat or lon)):
            used.append(zone)
            columns[f"{end}_zone"] = f"id_of({table.value(zone)})"
        if end == "start":
            self.place_headers = [table.header_of(role) for role in used]
        return columns

    def _dropoff(self, table: Table) -> dict[str, str]:
        place = self._place(table, "end", ("dropoff_",))
        if table.first_of("dropoff_time", "dropoff_date"):
            time = _time(table, "end", ("dropoff_time",), ("dropoff_date", "pickup_date", "date"))
        elif table.has("trip_seconds"):
            time = {"seconds": table.number("trip_seconds")}
        elif table.has("polyline"):
            # Each point has one comma after it, and in JSON one within it.
            text = table.text("polyline")
            commas = f"(len({text}) - len(replace({text}, ',', '')))"
            steps = f"CASE WHEN {text} LIKE '[%' THEN {commas} // 2 ELSE {commas} END"
            time = {"seconds": f"({steps} * {self._layout.polyline_seconds})::DOUBLE"}
        else:
            return {}
        return time | place if place or self._layout.traces else {}


def _time(table: Table, end: str, clocks: tuple[str, ...], days: tuple[str, ...]) -> dict[str, str]:
    """Loads a time as `_wall` or `_utc` where the file gives it a type, and else as `_text`."""
    clock, day = table.first_of(*clocks), table.first_of(*days)
    role = clock or day
    if role is None:
        return {}
    if table.type_of(role).startswith("TIMESTAMP") and table.type_of(role) not in _WALL_CLOCK_TYPES:
        return {f"{end}_utc": f"try(make_timestamp(epoch_us({table.value(role)}::TIMESTAMPTZ)))"}
    says_utc = {f"{end}_says_utc": "true"} if simplify(table.header_of(role)).endswith("utc") else {}
    if table.type_of(role) in _WALL_CLOCK_TYPES:
        return {f"{end}_wall": f"try({table.value(role)}::TIMESTAMP)"} | says_utc
    text = table.text(role)
    if clock and day:
        # A spreadsheet gives a bare date the time 00:00, and a bare clock a day in 1899.
        date = rf"regexp_replace({table.text(day)}, '[ T]0?0:00(:00)?$', '')"
        bare = rf"regexp_replace({text}, '^1899-12-3[01][ T]', '')"
        joined = f"CASE WHEN contains({date}, ':') THEN {date} ELSE {date} || ' ' || {bare} END"
        text = rf"CASE WHEN regexp_matches({bare}, '^\d{{1,2}}(:\d|時|\.\d\d(\.\d\d)?$)') THEN {joined} ELSE {text} END"
    if end == "start" and table.has("am_pm"):
        text = f"{text} || coalesce(' ' || {table.text('am_pm')}, '')"
    return {f"{end}_text": text} | says_utc


def _trip_id(table: Table) -> str:
    """A hash of the id, and of the vehicle in case each numbers its own trips. It is NULL where there is no id."""
    text = table.text("trip_id")
    vehicle = f", id_of({table.value('vehicle')})" if table.has("vehicle") else ""
    # A spreadsheet turns many long ids into one 1.37E+18.
    is_none = rf"regexp_full_match({text}, '(?i)0*|-1?|\?|n/?a|nan|null|none|unknown|\\N|\d[.,]\d+E\+\d+')"
    return f"CASE WHEN NOT {is_none} THEN hash(id_of({table.value('trip_id')}){vehicle}) END"


def _is_occupied(table: Table, role: str) -> str:
    """A number is a count of passengers, unless the settings give it a meaning."""
    passengers = table.number(role)
    return _flag(table, role, "occupied", "vacant", f"WHEN {passengers} >= 0 THEN sign({passengers})")


def _is_pickup(table: Table, role: str) -> str:
    return _flag(table, role, "pickup", "dropoff")


def _flag(table: Table, role: str, one: str, zero: str, more: str = "") -> str:
    """1, 0 or NULL. The variables hold the ids of the file's own words, where the settings give those."""
    value, word = table.value(role), f"regexp_replace(lower({table.text(role)}), '[ _-]', '', 'g')"
    pairs = (one, 1), (zero, 0)
    own = (
        f"WHEN getvariable('{name}') NOTNULL AND id_of({value}) = getvariable('{name}') THEN {n}" for name, n in pairs
    )
    usual = (f"WHEN {word} IN {names.MEANINGS[name]} THEN {n}" for name, n in pairs)
    return f"CASE {' '.join(own)} {more} {' '.join(usual)} END::DOUBLE"
