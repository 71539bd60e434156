"""One frozen plan for a job. The trainer, the releases and the ledger all read it, so they cannot differ."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedveil.privacy import accounting
from fedveil.privacy.accounting import ORDERS, Costs, GaussianRelease, TrainingRound
from fedveil.privacy.sensitivity import Sensitivities, Statistic

_NOISE_RANGE = (0.2, 1e6)
_NOISE_PRECISION = 1.0001
# What is left over outweighs rounding.
_NEARLY_ALL = 1 - 1e-9


@dataclass(frozen=True)
class Plan:
    unit: str
    delta: float
    statistics: tuple[GaussianRelease, ...]
    round: TrainingRound
    max_rounds: int
    """The job's rounds and its reserve of retries. It is 0 if the job does not train."""
    evaluation: GaussianRelease | None
    """None if the job has no model to evaluate."""
    validation: GaussianRelease | None
    max_validations: int

    def cost(self, orders: Costs = ORDERS) -> Costs:
        return sum(self.costs_by_part(orders).values(), np.zeros(len(orders)))

    def costs_by_part(self, orders: Costs = ORDERS) -> dict[str, Costs]:
        """Under the names of the parts of a Partitions."""
        rounds = self.max_rounds * self.round.cost(orders) if self.max_rounds else np.zeros(len(orders))
        training = sum((release.cost(orders) for release in self.statistics), rounds)
        checks = {"validation": self.max_validations * self.validation.cost(orders)} if self.validation else {}
        scores = {"evaluation": self.evaluation.cost(orders)} if self.evaluation else {}
        return {"training": training, **checks, **scores}

    @property
    def epsilon(self) -> float:
        return accounting.epsilon(self.cost(), self.delta)

    @property
    def has_noise(self) -> bool:
        return self.round.noise_multiplier > 0

    def release_of(self, name: str) -> GaussianRelease:
        return {release.name: release for release in self.statistics}[name]


@dataclass(frozen=True)
class Schedule:
    """All of a job's training but its noise."""

    max_rounds: int
    steps_per_round: int
    sample_rate: float
    clip: float
    validations: int = 0

    def round(self, noise_multiplier: float, rows_changed: int | None) -> TrainingRound:
        return TrainingRound(self.steps_per_round, self.sample_rate, self.clip, noise_multiplier, rows_changed)


def calibrate(sensitivities: Sensitivities, schedule: Schedule, epsilon: float, delta: float) -> Plan:
    """The plan with the least training noise whose epsilon does not pass the target."""
    # A Gaussian release costs rho * order. This is the rho of one that would take the whole budget.
    whole_budget = float(np.max(accounting.allowance(epsilon, delta) / ORDERS))
    if not schedule.max_rounds:
        released = filter(None, (*sensitivities.statistics, sensitivities.evaluation))
        whole_budget *= _NEARLY_ALL / sum(statistic.share for statistic in released)

    def release(statistic: Statistic, times: int) -> GaussianRelease:
        sigma = statistic.sensitivity * math.sqrt(times / (2 * statistic.share * whole_budget))
        return GaussianRelease(statistic.name, statistic.sensitivity, sigma)

    plan = _plan(sensitivities, schedule, delta, release)
    if not schedule.max_rounds:
        return replace(plan, round=schedule.round(_NOISE_RANGE[1], sensitivities.rows_changed))
    releases = [(each, 1) for each in (*plan.statistics, plan.evaluation) if each]
    releases += [(plan.validation, plan.max_validations)] if plan.validation else []
    # The margin outweighs rounding, so that the total stays within the target in whatever order it is added.
    other_costs = np.sum([times * each.cost(ORDERS) for each, times in releases], axis=0) + 1e-9
    return replace(plan, round=least_noise(schedule, sensitivities.rows_changed, epsilon, delta, other_costs))


def least_noise(
    schedule: Schedule, rows_changed: int | None, epsilon: float, delta: float, other_costs: Costs | float = 0
) -> TrainingRound:
    def fits(candidate: TrainingRound) -> bool:
        return accounting.epsilon(schedule.max_rounds * candidate.cost(ORDERS) + other_costs, delta) <= epsilon

    too_little, most = _NOISE_RANGE
    enough = schedule.round(most, rows_changed)
    if not fits(enough):
        raise ValueError(f"no amount of noise reaches epsilon {epsilon:g} over so many steps")
    while enough.noise_multiplier > too_little * _NOISE_PRECISION:
        middle = replace(enough, noise_multiplier=math.sqrt(too_little * enough.noise_multiplier))
        if fits(middle):
            enough = middle
        else:
            too_little = middle.noise_multiplier
    return enough


def without_noise(sensitivities: Sensitivities, schedule: Schedule) -> Plan:
    """Protects nobody: its epsilon is infinite."""
    return _plan(
        sensitivities, schedule, 0, lambda statistic, _: GaussianRelease(statistic.name, statistic.sensitivity, 0)
    )


def _plan(
    sensitivities: Sensitivities, schedule: Schedule, delta: float, release: Callable[[Statistic, int], GaussianRelease]
) -> Plan:
    """Its rounds have no noise yet. `release` takes a statistic, and how often it is released."""
    checks = schedule.validations
    return Plan(
        unit=sensitivities.unit,
        delta=delta,
        statistics=tuple(release(statistic, 1) for statistic in sensitivities.statistics),
        round=schedule.round(0, sensitivities.rows_changed),
        max_rounds=schedule.max_rounds,
        evaluation=release(sensitivities.evaluation, 1) if sensitivities.evaluation else None,
        validation=release(sensitivities.validation, checks) if sensitivities.validation and checks else None,
        max_validations=checks,
    )
