"""The options that the task adds to `local`, `compare`, `site init` and `provision`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fedveil.commands.keys import (
    JOB_PANEL,
    SITES_PANEL,
    FileReading,
    JobOptions,
    SiteOptions,
    Texts,
    non_empty,
    option,
    pairs,
)
from fedveil.errors import FedveilError

_TRIPS = "How to read trips"


@dataclass(frozen=True)
class TripReading(FileReading):
    value: Annotated[Texts, option(_TRIPS, "The file's own code, such as occupied=2.", metavar="MEANING=WORD")] = None
    times_in_utc: Annotated[bool, option(_TRIPS, "Times without an offset are UTC, not local.", "--times-in-utc")] = (
        False
    )
    point_order: Annotated[str | None, option(_TRIPS, "In a point: lat-lon or lon-lat.", metavar="ORDER")] = None
    zones: Annotated[Path | None, option(_TRIPS, "Centroids or GeoJSON, for zone ids.", metavar="FILE")] = None
    zone_column: Annotated[str | None, option(_TRIPS, "The zones' id, in that file.", metavar="NAME")] = None
    traces: Annotated[Path | None, option(_TRIPS, "GPS fixes that locate the rows.", metavar="FILE")] = None
    trace_column: Annotated[Texts, option(_TRIPS, "Name a column of the traces.", metavar="ROLE=HEADER")] = None
    vehicle_per_file: Annotated[bool, option(_TRIPS, "Each file is one vehicle's.", "--vehicle-per-file")] = False

    def keys(self) -> dict[str, Any]:
        tables = {
            "values": dict(pairs("--value", "MEANING=WORD", self.value)),
            "trace_columns": dict(pairs("--trace-column", "ROLE=HEADER", self.trace_column)),
        }
        same = self.given("times_in_utc", "point_order", "zones", "zone_column", "traces", "vehicle_per_file")
        return super().keys() | non_empty(tables) | same


@dataclass(frozen=True)
class TaxiJobOptions(JobOptions):
    area: Annotated[str | None, option(JOB_PANEL, "The area, in degrees.", metavar="SOUTH,WEST,NORTH,EAST")] = None
    start: Annotated[str | None, option(JOB_PANEL, "The first day.", metavar="YYYY-MM-DD")] = None
    end: Annotated[str | None, option(JOB_PANEL, "The first day that is not read.", metavar="YYYY-MM-DD")] = None
    timezone: Annotated[str | None, option(JOB_PANEL, "The time zone, such as America/New_York.")] = None
    evaluate_on: Annotated[
        str | None, option(JOB_PANEL, "Score the validation part while tuning.", metavar="test|validation")
    ] = None
    opened: Annotated[Texts, option(SITES_PANEL, "A site's first day with records.", metavar="SITE=DATE")] = None
    closed: Annotated[Texts, option(SITES_PANEL, "A site's first day without records.", metavar="SITE=DATE")] = None
    gap: Annotated[
        Texts, option(SITES_PANEL, "A site has no records from START up to END.", metavar="SITE=START..END")
    ] = None

    def task_keys(self) -> dict[str, Any]:
        same = {key: getattr(self, key) for key in ("start", "end", "timezone", "evaluate_on")}
        return super().task_keys() | same | {"area": parse_area(self.area)}

    def site_keys(self) -> dict[str, dict[str, Any]]:
        declared = super().site_keys()
        for key, given in (("opened", self.opened), ("closed", self.closed)):
            for site, day in pairs(f"--{key}", "SITE=DATE", given):
                declared.setdefault(site.lower(), {})[key] = day
        for site, span in pairs("--gap", "SITE=START..END", self.gap):
            start, _, end = span.partition("..")
            declared.setdefault(site.lower(), {}).setdefault("gaps", []).append({"start": start, "end": end})
        return declared


@dataclass(frozen=True)
class TaxiSiteOptions(SiteOptions):
    timezone: Annotated[str | None, Option(help="Where a taxi company works, such as America/Chicago.")] = None

    def keys(self) -> dict[str, Any]:
        return super().keys() | self.given("timezone")

    def check_complete(self) -> None:
        if self.keys().get("timezone") is None:
            raise FedveilError(
                "Say where the taxis work with --timezone, such as America/Chicago. A budget goes by that zone's days. "
                "For records of another kind, give --task."
            )


def parse_area(text: str | None) -> dict[str, float] | None:
    if text is None:
        return None
    try:
        return dict(zip(("south", "west", "north", "east"), map(float, text.split(",")), strict=True))
    except ValueError:
        raise FedveilError("--area takes SOUTH,WEST,NORTH,EAST in degrees, such as 40.5,-74.3,41,-73.7.") from None
