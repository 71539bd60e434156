"""The round loop's transport for a simulation. Each site does the daemon's own work, and the sum has no masks."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from fedveil.job import Job
from fedveil.learning.rounds import sample_sites
from fedveil.plugin.task import Records, Vector
from fedveil.privacy.plan import Plan
from fedveil.privacy.randomness import Randomness
from fedveil.wire.codec import GlobalModel
from fedveil.wire.site_pb2 import TRAINING, Purpose
from fedveil_client.daemon.joined_job import JoinedJob
from fedveil_server.aggregation.secure_sum import Total
from fedveil_server.jobs.round_loop import Result


class _NoLedger:
    """A simulation charges no site's budget."""

    def charge(self, job_id: str, item: str) -> None:
        pass

    def release(self, job_id: str, item: str, about: str, draw: Callable[[], Vector]) -> Vector:
        return draw()


def join(job: Job, plan: Plan, records: Records, device: torch.device, randomness: Randomness) -> JoinedJob:
    """Makes a site that holds these records and has joined the job."""
    return JoinedJob("simulation", job, job.task.build(), plan, _NoLedger(), records, device, randomness)


class InMemorySums:
    """Adds the sites' fixed-point contributions, to the same sum that secure aggregation gives. No site drops out.

    `on_sum` is told each sum's purpose and round once it is made, and may stop the job by raising.
    """

    def __init__(self, job: Job, sites: Mapping[str, JoinedJob], on_sum: Callable[[Purpose, int], None]) -> None:
        self._job, self._sites, self._on_sum = job, sites, on_sum

    def make(
        self,
        purpose: Purpose,
        round_number: int,
        model: GlobalModel,
        read: Callable[[Total], Result],
        *,
        before_try: Callable[[], None] = lambda: None,
        before_work: Callable[[], None] = lambda: None,
    ) -> Result:
        before_try()
        federation, seed = self._job.federation, self._job.training.seed
        fraction = federation.site_fraction if purpose == TRAINING else 1
        participants = sample_sites(list(self._sites), fraction, federation.min_sites, seed, round_number, 0)
        before_work()
        total = np.sum([self._sites[site].contribution(purpose, model) for site in participants], axis=0)
        result = read(Total(total, participants))
        self._on_sum(purpose, round_number)
        return result
