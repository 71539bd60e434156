"""Turns a job into its privacy plan. Each site does this for itself, so the server never sets the noise."""

from dataclasses import replace
from functools import lru_cache

from fedveil.errors import FedveilError
from fedveil.job.definition import Job
from fedveil.privacy.plan import Plan, Schedule, calibrate, without_noise

# It can take seconds, and a study, or a site that waits for approval, asks for the same plan again and again.
_calibrate = lru_cache(maxsize=8)(calibrate)


def plan_for(job: Job) -> Plan:
    training, privacy = job.training, job.privacy
    schedule = Schedule(
        training.most_rounds, training.steps_per_round, training.sample_rate, training.clip, training.validations
    )
    sensitivities = job.task.sensitivities()
    if not job.evaluates:
        sensitivities = replace(sensitivities, evaluation=None)
    if schedule.validations and sensitivities.validation is None:
        raise FedveilError(f"training.patience: the task {job.task.kind} has no early stopping.")
    if not privacy.noise:
        return without_noise(sensitivities, schedule)
    assert privacy.epsilon is not None and privacy.delta is not None
    try:
        return _calibrate(sensitivities, schedule, privacy.epsilon, privacy.delta)
    except ValueError as error:
        raise FedveilError(f"privacy.epsilon: {error}.") from None
