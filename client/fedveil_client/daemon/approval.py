"""Standing approvals: what the operator has agreed to in advance, so that a job need not wait."""

from datetime import datetime

from fedveil.job import Job
from fedveil.privacy import accounting
from fedveil.privacy.plan import Plan
from fedveil_client.ledger.history import History
from fedveil_client.ledger.series import series_covering
from fedveil_client.ledger.terms import Cap
from fedveil_client.settings import Policy


def standing_approval(
    history: History, *, policy: Policy, cap: Cap, job_id: str, job: Job, plan: Plan, now: datetime
) -> str | None:
    """The standing approval that covers the job, in words for the audit log, or None."""
    if first := series_covering(history, job_id, job, cap.dataset, now):
        return f"the series of job {first}"
    limit, stated = policy.approve_up_to_epsilon, job.privacy.epsilon
    if limit is None or stated is None or stated > limit:
        return None
    # A job could otherwise buy a small epsilon with a large delta.
    if plan.delta > cap.delta and accounting.epsilon(plan.cost(), cap.delta) > limit:
        return None
    return f"jobs up to epsilon {limit:g}"
