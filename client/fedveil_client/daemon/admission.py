"""From the server's offer to a joined job: the policy, then the cap, then the operator. None of it reads a record."""

import logging
import re
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import torch

from fedveil.errors import FedveilError
from fedveil.job import Job
from fedveil.job.planning import plan_for
from fedveil.plugin.task import Task, Workspace
from fedveil.privacy.plan import Plan
from fedveil.wire import site_pb2
from fedveil.wire.site_pb2 import Join
from fedveil_client.daemon import policy
from fedveil_client.daemon.approval import standing_approval
from fedveil_client.daemon.paced_job import PacedJob
from fedveil_client.daemon.pinning import pinned
from fedveil_client.ledger.ledger import Ledger
from fedveil_client.ledger.terms import Terms
from fedveil_client.refusal import Refused
from fedveil_client.settings import SiteSettings

log = logging.getLogger(__name__)

JOB_ID = re.compile(r"[0-9a-f]{8,32}")


class Offer(NamedTuple):
    """A job that the policy allows, and the data set that it would read."""

    job: Job
    task: Task
    plan: Plan
    dataset: str


def adopt_settings(settings: SiteSettings, ledger: Ledger, site_name: str | None) -> SiteSettings:
    """Holds the settings to what earlier charges have pinned, and records any change. Returns those to run with."""
    settings = pinned(settings, ledger.history)
    datasets = {name: source.for_the_record() for name, source in settings.datasets.items()}
    record: dict[str, Any] = {"site": site_name, **settings.for_the_record(), "datasets": datasets}
    if record != ledger.history.settings:
        ledger.record("settings", "", record)
    return settings


def check_offer(job_id: str, job_json: str, settings: SiteSettings) -> Offer:
    """Holds a job to the policy."""
    try:
        if not JOB_ID.fullmatch(job_id):
            raise FedveilError("The job's id is malformed.")
        job = Job.from_json(job_json)
        task, plan = job.task.build(), plan_for(job)
    except FedveilError as error:
        raise Refused(site_pb2.JOB_INVALID, str(error)) from None

    dataset = policy.dataset_for(settings, job)
    policy.check_job(settings.policy, task, plan, job.task.partitions_at(settings.datasets[dataset]), datetime.now(UTC))
    return Offer(job, task, plan, dataset)


def admit(join: Join, settings: SiteSettings, ledger: Ledger) -> Offer:
    """Holds a job to the policy, the cap and the operator, and reserves its budget. It reads no record."""
    offer = job, _, plan, dataset = check_offer(join.job_id, join.job_json, settings)
    source, cap = settings.datasets[dataset], settings.cap_of(dataset)
    terms = Terms.of(join.job_json, job, plan, job.task.partitions_at(source), cap)
    standing = partial(
        standing_approval,
        policy=settings.policy,
        cap=cap,
        job_id=join.job_id,
        job=job,
        plan=plan,
        now=datetime.now(UTC),
    )
    ledger.admit(join.job_id, terms, cap, needs_approval=settings.policy.require_approval, standing_approval=standing)
    log.info("Admitted job %s (%s): epsilon %.3f per %s", join.job_id, job.name, plan.epsilon, plan.unit)
    return offer


def begin(job_id: str, offer: Offer, settings: SiteSettings, ledger: Ledger, device: torch.device) -> PacedJob:
    """Gets ready for a job that has been admitted. It reads no record either."""
    job, task, plan, dataset = offer
    is_charged = dataset in ledger.history.charged_datasets
    workspace = Workspace(settings.workspace_of(job.task.kind), device, is_charged, settings.register_key, job_id)
    return PacedJob(job_id, job, task, plan, ledger, settings, dataset, workspace)
