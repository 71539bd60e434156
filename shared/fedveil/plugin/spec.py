"""The parts of a job and of a site's settings that each task extends. Quick to import: no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from fedveil.config import Section, SettingsPath
from fedveil.errors import FedveilError
from fedveil.privacy.sensitivity import Days, Partitions, Sensitivities

if TYPE_CHECKING:
    from fedveil.plugin.task import Task


@dataclass(frozen=True)
class Description:
    """What a model's folder says of its task. It follows from the job alone."""

    predicts: str
    inputs: tuple[str, ...]
    period: str
    """Short enough to be a Label."""
    table: Mapping[str, Any]
    """The [task] table of a job's file that lies beside `files`."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Their text, by name."""
    metrics: str = ""
    """What the released metrics and their intervals cover."""
    notice: str = ""
    example: str = ""
    """Python that makes a prediction with `model`."""


class TaskSpec(Section):
    """The job's [task] table."""

    source: ClassVar[type["Source"]]
    """The class of a site's [datasets.NAME] table for this task."""

    kind: str

    @classmethod
    def with_files(cls, table: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Takes in the files that a job's file names. A job that arrives from elsewhere never opens one."""
        return table

    def sensitivities(self) -> Sensitivities:
        raise NotImplementedError

    def partitions(self) -> Partitions:
        raise NotImplementedError

    def moved(self, step: Callable[[date], date]) -> dict[str, Any]:
        """The keys that change when a recurring job moves on."""
        raise FedveilError(f"recur: the task {self.kind} has no period to move on.")

    def check_transfer_from(self, other: "TaskSpec") -> None:
        """Raises FedveilError unless a model trained for `other` can be used here."""
        raise FedveilError(f"The task {self.kind} cannot use another job's model.")

    def describe(self) -> Description:
        partitions = self.partitions()
        period = str(Days(partitions.first, partitions.end))
        return Description(f"See the task {self.kind}.", (), period, self.model_dump(exclude_none=True))

    def resplit(self, step: int) -> "TaskSpec | None":
        """The same task with its split's seed moved on, or None where the split is by date."""
        return None

    def build(self) -> "Task":
        raise NotImplementedError


class Source(Section):
    """One of a site's [datasets.NAME] tables: where the records are, and the most they may ever reveal."""

    calendar_keys: ClassVar[tuple[str, ...]] = ()
    """The settings that say where the budget's days begin. They are fixed once a day has been charged."""
    detected_keys: ClassVar[tuple[str, ...]] = ()
    """The settings that `inspect` works out where they are not stated. A charge fixes the value that it found."""
    live_keys: ClassVar[tuple[str, ...]] = ()
    """The settings that apply as soon as the file is saved. The others apply at the next start."""

    task: str
    path: SettingsPath
    epsilon_cap: float = Field(ge=0.1, le=1000)
    delta: float = Field(ge=1e-12, le=1e-3)
    reading_seconds: float = Field(default=30.0, ge=0.1, le=86_400)
    """A job's first answer leaves after this long, so that the server cannot time the reading of the export."""

    @property
    def files(self) -> list[Path]:
        """What is read beside `path`."""
        return []

    def for_the_record(self) -> dict[str, Any]:
        """What the audit log keeps of this table when a daemon starts with it."""
        return self.model_dump(mode="json")

    @classmethod
    def pins(cls, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that decide a record's date or identity, by key. They are fixed once a day has been charged.

        `recorded` is a table as the audit log keeps it. The `detected_keys` are pinned apart from these.
        """
        return {key: recorded.get(key) for key in ("task", *cls.calendar_keys)}

    def partitions_of(self, spec: TaskSpec) -> Partitions:
        """The days of this data set's own calendar to which the job is charged."""
        return spec.partitions()

    def check_catalogue(self, spec: TaskSpec) -> None:
        """Raises FedveilError if the job defines its inputs otherwise than the site has agreed to."""

    def upgrade_stored(self, workspace: Path, key_file: Path) -> None:
        """Brings what the task keeps in its own folder to today's format."""

    def check_stored(self, workspace: Path, key_file: Path) -> None:
        """Raises FedveilError if what the task keeps in its own folder cannot be used. It changes nothing."""

    def clean_up(self, workspace: Path) -> None:
        """Removes from the task's own folder what may no longer be kept."""

    def inspect(self) -> "Source":
        """Reads the records for the operator's benefit, before any job, and raises if they are unusable.

        Returns the source with everything pinned that had to be worked out from the file as a whole. During
        a job no record may then change how another is read.
        """
        raise NotImplementedError
