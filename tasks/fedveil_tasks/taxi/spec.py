"""The taxi job's [task] table."""

import math
from collections.abc import Callable
from datetime import date
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, Literal, Self
from zoneinfo import available_timezones

from pydantic import AfterValidator, Field, field_validator, model_validator

from fedveil.config import Section
from fedveil.errors import FedveilError
from fedveil.plugin.spec import TaskSpec

LEVELS = ("none", "low", "medium", "high")
LEVEL_COLOURS = ("#e3e6ea", "#fdd870", "#f2833a", "#a81830")
MINUTES_PER_DAY = 24 * 60
DEFAULT_CELL_METRES = 1000
MAX_CELLS = 250_000
MAX_CELL_SLOTS = 50_000_000
MAX_DAYS = 3_660
_METRES_PER_DEGREE = 111_320
# A drop-off that comes later than this after its pickup is not counted, so that a job's reach is known.
MAX_TRIP_MINUTES = 12 * 60


@cache  # Listing them reads the disk, and the server parses a job for every status that it gives.
def _timezones() -> set[str]:
    # `localtime` is a different zone on each site's machine.
    return available_timezones() - {"localtime", "Factory"}


def _check_timezone(name: str) -> str:
    if name not in _timezones():
        raise ValueError(f"{name!r} is no time zone; use a name such as America/Chicago or UTC")
    return name


Timezone = Annotated[str, AfterValidator(_check_timezone)]


class Area(Section):
    south: float = Field(ge=-85, le=85)
    west: float = Field(ge=-180, le=180)
    north: float = Field(ge=-85, le=85)
    east: float = Field(ge=-180, le=180)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.south >= self.north or self.west >= self.east:
            raise ValueError("south must be less than north, and west less than east")
        if max(self.north - self.south, self.east - self.west) > 20:
            raise ValueError("an area spans at most 20 degrees each way")
        return self

    def __str__(self) -> str:
        return f"south {self.south:g}, west {self.west:g}, north {self.north:g}, east {self.east:g}"


class TaxiSpec(TaskSpec):
    area: Area
    timezone: Timezone
    start: date
    end: date
    """The first day that the job does not read."""
    cell_metres: int = Field(default=DEFAULT_CELL_METRES, ge=50, le=100_000)
    slot_minutes: int = Field(default=60, ge=5, le=MINUTES_PER_DAY)
    level_starts: tuple[int, int, int] = (1, 3, 6)
    split: tuple[int, int, int] = (64, 16, 20)
    evaluate_on: Literal["test", "validation"] = "test"
    events: Literal["pickups", "pickups-and-dropoffs"] = "pickups"
    inputs: Literal["demand", "cell-and-time"] = "demand"
    lags: tuple[Annotated[int, Field(ge=1, le=10_000)], ...] = Field(default=(), max_length=15)
    hidden: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = Field(default=(128, 128), min_length=1, max_length=4)

    @field_validator("slot_minutes")
    @classmethod
    def _check_slot(cls, minutes: int) -> int:
        if MINUTES_PER_DAY % minutes:
            raise ValueError("a day must divide into whole slots")
        return minutes

    @field_validator("level_starts")
    @classmethod
    def _check_levels(cls, starts: tuple[int, int, int]) -> tuple[int, int, int]:
        if any(low >= high for low, high in pairwise((0, *starts, 10**9))):
            raise ValueError("give the least counts of low, medium and high, rising, such as [1, 3, 6]")
        return starts

    @field_validator("split")
    @classmethod
    def _check_split(cls, split: tuple[int, int, int]) -> tuple[int, int, int]:
        if sum(split) != 100 or min(split) < 1:
            raise ValueError("give percentages for training, validation and test that add up to 100")
        return split

    @field_validator("lags")
    @classmethod
    def _check_lags(cls, lags: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(lags)) != len(lags):
            raise ValueError("a lag is repeated")
        return lags

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.start.year < 1900 or self.end.year > 2200:
            raise ValueError("start and end must lie in the years 1900 to 2200")
        if not 0 < (self.end - self.start).days <= MAX_DAYS:
            raise ValueError(f"end must lie 1 to {MAX_DAYS:,} days after start; the end day is not read")
        if self.slots * min(self.split) < 100:
            raise ValueError("the period from start to end is too short for every part of split to get a slot")
        area = self.area
        cell_degrees = self.cell_metres / _METRES_PER_DEGREE
        narrowing = math.cos(math.radians((area.south + area.north) / 2))
        cells = math.ceil((area.north - area.south) / cell_degrees)
        cells *= math.ceil((area.east - area.west) * narrowing / cell_degrees)
        if cells > MAX_CELLS or cells * self.slots > MAX_CELL_SLOTS:
            raise ValueError(
                f"about {cells:,} cells by {self.slots:,} slots is past the limit of {MAX_CELLS:,} cells and "
                f"{MAX_CELL_SLOTS:,} cell-slots; shrink area or the period, or raise cell_metres or slot_minutes"
            )
        return self

    @property
    def slots(self) -> int:
        return (self.end - self.start).days * MINUTES_PER_DAY // self.slot_minutes

    @property
    def training_slots(self) -> range:
        return range(self.slots * self.split[0] // 100)

    @property
    def validation_slots(self) -> range:
        return range(self.training_slots.stop, self.slots * (self.split[0] + self.split[1]) // 100)

    @property
    def evaluation_slots(self) -> range:
        validation = self.validation_slots
        return validation if self.evaluate_on == "validation" else range(validation.stop, self.slots)

    @property
    def slots_per_day(self) -> int:
        return MINUTES_PER_DAY // self.slot_minutes

    @property
    def counts_dropoffs(self) -> bool:
        return self.events == "pickups-and-dropoffs"

    @property
    def counted(self) -> str:
        return "Pickups and drop-offs" if self.counts_dropoffs else "Pickups"

    @property
    def level_names(self) -> list[str]:
        """Such as "low: 1-2"."""
        spans = [
            str(low) if high == low + 1 else f"{low}-{high - 1}" for low, high in pairwise((0, *self.level_starts))
        ]
        return [f"{level}: {span}" for level, span in zip(LEVELS, [*spans, f"{self.level_starts[-1]}+"], strict=True)]

    @property
    def question(self) -> str:
        """What is forecast. Two models can be compared only if this is the same."""
        return self.model_dump_json(
            include={"area", "timezone", "cell_metres", "slot_minutes", "level_starts", "events"}
        )

    def moved(self, step: Callable[[date], date]) -> dict[str, Any]:
        return {"start": step(self.start), "end": step(self.end)}

    def check_transfer_from(self, other: TaskSpec) -> None:
        keys = ["kind", "inputs", "events", "slot_minutes", "level_starts", "lags", "hidden"]
        # The paper's inputs name a cell, which means nothing on another grid.
        for key in keys + ["area", "cell_metres"] * (self.inputs == "cell-and-time"):
            if (theirs := getattr(other, key)) != getattr(self, key):
                raise FedveilError(
                    f"The model was trained with task.{key} = {theirs}, and cannot be used with another."
                )
