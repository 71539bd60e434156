"""What a site agrees to when it admits a job. It holds the costs too, so that old entries need no accountant."""

from dataclasses import asdict
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from fedveil.job import Job
from fedveil.privacy import accounting
from fedveil.privacy.accounting import ORDERS, Costs, Mechanism
from fedveil.privacy.plan import Plan
from fedveil.privacy.sensitivity import Partitions

ROUND = "round"


class Cap(BaseModel):
    model_config = ConfigDict(frozen=True)

    dataset: str
    epsilon: float
    delta: float


class Item(BaseModel):
    """One kind of release in a plan."""

    meaning: str
    mechanism: dict[str, Any]
    most: int
    """How often it may be made."""
    part: str
    """Which days of the job's reach it reads: training, validation or evaluation."""
    cost: list[float] | None
    """Of making it once, at each of the orders. None if it has no noise."""


class Terms(BaseModel):
    job_json: str
    name: str
    dataset: str
    unit: str
    unit_meaning: str
    delta: float
    reach: Partitions
    orders: list[float]
    order: float
    """The order that it fixes for the days which no earlier job has read."""
    items: dict[str, Item]

    @staticmethod
    def of(job_json: str, job: Job, plan: Plan, reach: Partitions, cap: Cap) -> "Terms":
        sensitivities = job.task.sensitivities()
        meanings = sensitivities.meanings | {ROUND: "A round of training"}

        def item(name: str, mechanism: Mechanism, most: int = 1, part: str = "training") -> Item:
            cost = mechanism.cost(ORDERS).tolist() if plan.has_noise else None
            return Item(meaning=meanings[name], mechanism=asdict(mechanism), most=most, part=part, cost=cost)

        checks = [plan.validation] if plan.validation else []
        return Terms(
            job_json=job_json,
            name=job.name,
            dataset=cap.dataset,
            unit=plan.unit,
            unit_meaning=sensitivities.unit_meaning,
            delta=plan.delta,
            reach=reach,
            orders=ORDERS.tolist(),
            # The one at which the cap holds the most plans like this.
            order=float(ORDERS[np.argmax(accounting.allowance(cap.epsilon, cap.delta) / plan.cost())]),
            items={
                **{release.name: item(release.name, release) for release in plan.statistics},
                **({ROUND: item(ROUND, plan.round, plan.max_rounds)} if plan.max_rounds else {}),
                **{check.name: item(check.name, check, plan.max_validations, "validation") for check in checks},
                **{each.name: item(each.name, each, part="evaluation") for each in [plan.evaluation] if each},
            },
        )

    @property
    def whole_plan(self) -> dict[str, int]:
        return {name: item.most for name, item in self.items.items()}

    def cost(self, counts: dict[str, int]) -> Costs:
        total = np.zeros(len(self.orders))
        for name, count in counts.items():
            cost = self.items[name].cost
            total += np.inf if cost is None else count * np.array(cost)
        return total

    def epsilon(self, counts: dict[str, int]) -> float:
        """Of this job alone, at its own best order and delta."""
        return accounting.epsilon(self.cost(counts), self.delta, np.array(self.orders))

    def is_same_work(self, other: "Terms") -> bool:
        def work(terms: Terms) -> object:
            releases = {name: (item.mechanism, item.most) for name, item in terms.items.items()}
            return terms.job_json, terms.dataset, terms.reach, releases

        return work(self) == work(other)
