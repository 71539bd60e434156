"""The keys that say how an export of trips was saved."""

from operator import not_
from typing import Literal

from pydantic import Field, field_validator

from fedveil.config import Label, OptionalPath
from fedveil.tables.format import DateOrder, TableFormat
from fedveil_tasks.taxi.reading.columns import USUAL_HEADERS


class TripFormat(TableFormat):
    columns: dict[str, Label] = Field(default_factory=dict)
    """The file's own headers by role, where they are none of the usual ones."""
    values: dict[Literal["pickup", "dropoff", "occupied", "vacant"], Label] = Field(default_factory=dict)
    """The file's own words for these, where they are none of the usual ones."""
    confirmed: dict[str, tuple[str, ...]] = Field(default_factory=dict, exclude_if=not_)
    """By role, the headers that the operator has seen. An export that would be read from others is refused."""
    date_order: DateOrder | None = None
    times_in_utc: bool = False
    point_order: Literal["lat-lon", "lon-lat"] | None = Field(default=None, exclude_if=not_)
    """Of a point or a polyline. If it is not stated, WKT and square brackets have the longitude first."""
    zones: OptionalPath = None
    zone_column: Label | None = None
    traces: OptionalPath = None
    trace_columns: dict[str, Label] = Field(default_factory=dict)
    vehicle_per_file: bool = False
    polyline_seconds: float = Field(default=15.0, gt=0, le=3600)

    @field_validator("columns", "trace_columns")
    @classmethod
    def _check_roles(cls, columns: dict[str, str]) -> dict[str, str]:
        if unknown := columns.keys() - USUAL_HEADERS.keys():
            raise ValueError(f"{min(unknown)!r} is no role; the roles are: {', '.join(USUAL_HEADERS)}")
        return columns
