"""What a task lends to `fedveil audit`, whose attacks on side channels need a real site with a real task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Trap:
    """A job, weights and generated records, chosen as a dishonest server that knows the task's code would choose."""

    task: Mapping[str, Any]
    """The job's [task] table."""
    training: Mapping[str, Any]
    """Keys of its [training] table."""
    rig: Callable[[Any], None]
    """Sets weights of the job's network, all of which are zero before."""
    header: str
    suspects: Sequence[str]
    """For each unit that may or may not be in the export, its lines."""
    others: Sequence[str] = ()
    """The lines that are always there."""

    def export(self, present: Iterable[object]) -> str:
        """The CSV file, given for each suspect whether it is there."""
        chosen = (lines for lines, is_present in zip(self.suspects, present, strict=True) if is_present)
        return "\n".join([self.header, *chosen, *self.others])


class Traps(ABC):
    """A trap for each of the audit's attacks."""

    source: Mapping[str, Any]
    """Keys of the site's [datasets.NAME] table, with `task` and `path`."""

    @abstractmethod
    def low_bits(self, suspects: int, width: int, gradient: float) -> Trap:
        """The network's first weights are a matrix of `width` rows, with a column for each suspect.

        Each suspect's clipped gradient is `gradient` in its own column, and zero in the others.
        """

    @abstractmethod
    def timing(self) -> Trap:
        """One suspect has so many rows that training on them all would take visibly longer."""

    @abstractmethod
    def placement(self) -> Trap:
        """One suspect comes first. The others have large gradients only while each keeps an odd or an even slot."""
