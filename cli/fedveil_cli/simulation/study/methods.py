"""The methods that a study compares."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from fedveil.job import MAX_CLIP, Job, Privacy
from fedveil.job.planning import plan_for
from fedveil.learning.rounds import first_model
from fedveil.learning.stopping import best_check
from fedveil.plugin.task import Records, Statistics
from fedveil.simulation.protocol import Scores, Simulation
from fedveil_cli.simulation.study.federation import Pooled, Trained, federate, join
from fedveil_cli.simulation.study.names import ALONE, PRIVATE, TRANSFERRED, TRANSFERRED_PERSONALISED
from fedveil_client.daemon.joined_job import JoinedJob


@dataclass(frozen=True)
class Outcome:
    scores: Scores
    epsilon: float
    """Of the network's weights before any personalising. Infinite where nothing is claimed."""
    facts: Mapping[str, Any] = field(default_factory=dict)


Work = Callable[[Callable[[], None]], dict[str, Outcome]]
"""Takes what to call after each round."""


class Arm:
    """The methods with the job's noise, or those without."""

    def __init__(self, job: Job, simulation: Simulation, device: torch.device, seed: str, *, private: bool) -> None:
        self._job = job if private else _without_privacy(job)
        self._suffix = PRIVATE if private else ""
        self._plan = plan_for(self._job)
        self._simulation, self._device, self._seed = simulation, device, seed
        self._first = first_model(job.task.build().model, job.training.seed)
        self._statistics: dict[str, Statistics] = {site: joined.statistics for site, joined in self._join_all().items()}

    def work_for(self, wanted: Collection[str]) -> dict[str, Work]:
        """Each piece can run beside the others."""

        def wants(method: str) -> bool:
            return method + self._suffix in wanted

        pieces: dict[str, Work] = {}
        if wants("fedavg") or wants("personalised"):
            pieces["fedavg"] = partial(self._federated, wants("personalised"))
        # Without this control, what personalising gains would look like a gain from joining.
        needs_alone = not self._suffix and any(method.startswith("personalised") for method in wanted)
        if wants("local") or needs_alone:
            pieces["local"] = partial(self._local, needs_alone)
        if wants("pooled"):
            pieces["pooled"] = self._pooled
        return {name + self._suffix: work for name, work in pieces.items()}

    def transferred(self, model: nn.Module, _: Callable[[], None]) -> dict[str, Outcome]:
        """What the model was trained on is not known here, so no epsilon is claimed for it."""
        models = dict.fromkeys(self._simulation.sites, model)
        return {
            TRANSFERRED: Outcome(self._score(models), math.inf),
            TRANSFERRED_PERSONALISED: Outcome(self._simulation.score_personalised(models, self._job), math.inf),
        }

    def _federated(self, also_personalised: bool, on_round: Callable[[], None]) -> dict[str, Outcome]:
        trained = federate(self._job, self._join_all(), self._first, on_round)
        models, epsilon = dict.fromkeys(self._simulation.sites, trained.model), self._plan.epsilon
        outcomes = {"fedavg" + self._suffix: Outcome(self._score(models), epsilon, _facts(trained))}
        if also_personalised:
            scores = self._simulation.score_personalised(models, self._job)
            outcomes["personalised" + self._suffix] = Outcome(
                scores, epsilon, {"personal_fit_is_outside_epsilon": True}
            )
        return outcomes

    def _local(self, also_personalised: bool, on_round: Callable[[], None]) -> dict[str, Outcome]:
        models = {
            site: federate(self._job, {site: self._join(site)}, self._first, on_round).model
            for site in self._simulation.sites
        }
        outcomes = {"local" + self._suffix: Outcome(self._score(models), self._plan.epsilon)}
        if also_personalised:
            outcomes[ALONE] = Outcome(self._simulation.score_personalised(models, self._job), math.inf)
        return outcomes

    def _pooled(self, on_round: Callable[[], None]) -> dict[str, Outcome]:
        records: Records = Pooled([(self._simulation.records(site), own) for site, own in self._statistics.items()])
        everything = join(self._job, self._plan, records, self._device, f"{self._seed}/pooled")
        trained = federate(self._job, {"pooled": everything}, self._first, on_round)
        scores = self._score(dict.fromkeys(self._simulation.sites, trained.model))
        return {"pooled" + self._suffix: Outcome(scores, self._plan.epsilon, _facts(trained))}

    def _join(self, site: str) -> JoinedJob:
        seed = f"{self._seed}/{self._simulation.sites.index(site)}"
        return join(self._job, self._plan, self._simulation.records(site), self._device, seed)

    def _join_all(self) -> dict[str, JoinedJob]:
        return {site: self._join(site) for site in self._simulation.sites}

    def _score(self, models: Mapping[str, nn.Module]) -> Scores:
        return self._simulation.score_shared(models, self._plan, self._statistics)


def baseline(simulation: Simulation, _: Callable[[], None]) -> dict[str, Outcome]:
    return {name: Outcome(scores, math.inf) for name, scores in simulation.score_baselines().items()}


def _without_privacy(job: Job) -> Job:
    """Clipping is part of the price of privacy, so these methods do without that too."""
    training = job.training.model_copy(update={"clip": MAX_CLIP})
    return job.model_copy(update={"privacy": Privacy(noise=False), "training": training})


def _facts(trained: Trained) -> dict[str, Any]:
    best = best_check(trained.checks)
    losses = {check.round: check.loss for check in trained.checks}
    return {"rounds": trained.rounds} | ({"best_round": best.round, "validation_losses": losses} if best else {})
