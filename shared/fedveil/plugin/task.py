"""What the server, the daemon, `fedveil local` and `fedveil compare` need from a task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedveil.plugin.estimate import Estimate
from fedveil.plugin.source import Source
from fedveil.privacy.dpsgd.table import Table
from fedveil.privacy.plan import Plan

Vector = NDArray[np.float64]

Statistics = Mapping[str, Vector]
"""A site's noised statistics by name, released once for a job. Whatever follows from them alone is free."""

Part = Literal["training", "validation", "evaluation"]

AddNoise = Callable[[str, Vector], Vector]
"""Takes the name of one of the plan's statistics and its exact value, and returns it noised."""


@dataclass(frozen=True)
class Workspace:
    """What a site lends to a task while it reads."""

    folder: Path
    """The task's own, within the site's state. It may not exist yet."""
    device: torch.device
    is_charged: bool = False
    """Whether earlier jobs were charged to the data set, so that what they left in the folder must be there."""
    key_file: Path | None = None
    """Where the task keeps a secret key for what it stores in the folder. It lies outside the site's state."""
    job_id: str = ""
    """A job that is read again after a restart must gain no unit, since its noised count bounds every shape."""


class Records(Protocol):
    """One site's private data. Nothing here may raise, or change shape, because of what a record holds."""

    def statistics(self, plan: Plan, add_noise: AddNoise) -> Statistics: ...

    def table(self, part: Part, plan: Plan, statistics: Statistics, device: torch.device) -> Table:
        """Its padded size must follow from the survey and from public facts."""

    def follow_opt_outs(self, source: Source) -> int | None:
        """Withdraws from every table the units that have opted out by now, under the source as it now stands.

        Returns how many have, the first time and whenever the site's list has changed. Otherwise it returns None.
        """


class Task(Protocol):
    @property
    def summary_size(self) -> int: ...

    @property
    def scores_size(self) -> int: ...

    def model(self) -> nn.Module: ...

    def memory_needed(self, plan: Plan) -> int:
        """The most bytes that the job's tables and batches can take, from public facts alone."""

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor: ...

    def scores(self, outputs: Tensor, labels: Tensor, is_filled: Tensor, summary: Vector) -> Vector:
        """Exact, and within the evaluation's sensitivity whatever the outputs and summary. The caller noises it.

        A slot that is not filled adds nothing, and takes as much work as any other.
        """

    def validation_loss(self, outputs: Tensor, labels: Tensor, is_filled: Tensor) -> Vector:
        """A summed loss and a weight, whose ratio is the mean. The rules are those of `scores`."""

    def warm_up(self, source: Source, workspace: Workspace) -> float:
        """Does the part of reading that touches no record, such as fetching a pretrained encoder.

        Returns the most seconds that the job's settings can add to the reading of one unit.
        """

    def read(self, source: Source, workspace: Workspace) -> Records: ...

    def summary(self, statistics: Statistics) -> Vector:
        """The part of a site's survey that the server sums over sites before the first round."""

    def check_summary(self, plan: Plan, total: Vector, sites: int) -> None:
        """Raises FedveilError if the sum shows that there is nothing to learn from."""

    def estimate(self, plan: Plan, total: Vector, sites: int) -> dict[str, Estimate]:
        """Metrics from the sum of the sites' noised scores."""
