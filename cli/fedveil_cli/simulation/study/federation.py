"""A job in one process: the daemon's own work at each site and the server's own arithmetic, without the masks."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from fedveil.job import Job
from fedveil.learning import stopping
from fedveil.learning.rounds import sample_sites
from fedveil.learning.stopping import Check
from fedveil.learning.weights import get_weights, set_weights
from fedveil.plugin.source import Source
from fedveil.plugin.task import AddNoise, Part, Records, Statistics, Vector
from fedveil.privacy.dpsgd.table import Table
from fedveil.privacy.plan import Plan
from fedveil.privacy.randomness import Randomness
from fedveil.secagg import fixed_point
from fedveil.secagg.fixed_point import Ring
from fedveil.wire.codec import GlobalModel
from fedveil.wire.site_pb2 import TRAINING, VALIDATION, Purpose
from fedveil_client.daemon.joined_job import JoinedJob


class _NoLedger:
    """Nothing leaves the machine, so nothing is charged."""

    def charge(self, job_id: str, item: str) -> None:
        pass

    def release(self, job_id: str, item: str, about: str, draw: Callable[[], Vector]) -> Vector:
        return draw()


@dataclass(frozen=True)
class Pooled:
    """One site that holds everything: every site's own table, one after another."""

    parts: list[tuple[Records, Statistics]]

    def statistics(self, plan: Plan, add_noise: AddNoise) -> Statistics:
        return {}

    def table(self, part: Part, plan: Plan, statistics: Statistics, device: torch.device) -> Table:
        return Table.joined([records.table(part, plan, own, device) for records, own in self.parts])

    def follow_opt_outs(self, source: Source) -> None:
        """A study reads the list once, with the file."""


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    rounds: int
    checks: list[Check]


def join(job: Job, plan: Plan, records: Records, device: torch.device, seed: str) -> JoinedJob:
    """With one seed, a site draws the same statistics under every method."""
    randomness = Randomness.insecure_from_seed(seed)
    return JoinedJob("study", job, job.task.build(), plan, _NoLedger(), records, device, randomness)


def federate(job: Job, sites: Mapping[str, JoinedJob], first: nn.Module, on_round: Callable[[], None]) -> Trained:
    training, federation = job.training, job.federation
    model = best = GlobalModel(get_weights(first), np.zeros(0))
    checks: list[Check] = []

    def total(purpose: Purpose, participants: list[str]) -> Ring:
        summed: Ring = np.sum([sites[site].contribution(purpose, model) for site in participants], axis=0)
        return summed

    for number in range(1, training.rounds + 1):
        participants = sample_sites(
            list(sites), federation.site_fraction, federation.min_sites, training.seed, number, 0
        )
        update = fixed_point.decode_weighted_mean(total(TRAINING, participants), len(participants))
        model = replace(model, weights=(model.weights + update).astype(np.float32))
        on_round()
        if training.is_validated(number):
            checks.append(Check(number, stopping.mean_loss(fixed_point.decode(total(VALIDATION, list(sites)))), ()))
        if not checks or stopping.best_check(checks) == Check(number, checks[-1].loss, ()):
            best = model
        if stopping.has_run_out(checks, training.patience):
            break
    network = copy.deepcopy(first)
    set_weights(network, best.weights)
    return Trained(network, number, checks)
