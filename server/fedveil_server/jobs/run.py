"""Runs one job from wherever the store says it is: summary, rounds of FedAvg with early stopping, evaluation."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from fedveil.errors import FedveilError
from fedveil.job import Job
from fedveil.job.planning import plan_for
from fedveil.learning import stopping
from fedveil.learning.rounds import first_model
from fedveil.learning.stopping import Check
from fedveil.learning.weights import get_weights, set_weights
from fedveil.models.file import Estimate, Released, load_model, save_model
from fedveil.plugin.task import Vector
from fedveil.secagg import fixed_point
from fedveil.wire.codec import GlobalModel
from fedveil.wire.site_pb2 import EVALUATION, SUMMARY, TRAINING, VALIDATION
from fedveil_server.aggregation.secure_sum import Total
from fedveil_server.jobs.checks import Checks
from fedveil_server.jobs.services import Services
from fedveil_server.jobs.sums import Cancelled, Sums
from fedveil_server.store import JobRecord, State

log = logging.getLogger(__name__)

# Long enough for every running site to find a restarted server.
_GATHER_AGAIN_SECONDS = 2.0


class _RetriesSpent(Exception):
    pass


class _CheckLost(Exception):
    pass


class JobRun:
    def __init__(self, record: JobRecord, services: Services, cancelled: threading.Event) -> None:
        self._record, self._id = record, record.id
        self._store, self._files, self._metrics = services.store, services.store.files, services.metrics
        self._job = Job.from_json(record.job_json)
        self._task = self._job.task.build()
        self._sums = Sums(record, self._job, self._task, services, cancelled)
        self._checks = Checks(self._store, record.id)
        self._rounds_done = record.rounds_done
        if record.rounds_done:
            self._network = load_model(self._files.checkpoint(record.id, record.rounds_done))
        elif self._job.started_from:
            self._network = load_model(self._files.first_model(self._job.started_from[0].sha256))
        else:
            self._network = first_model(self._task.model, self._job.training.seed)
        summary = np.array(record.summary or np.zeros(self._task.summary_size))
        self._model = GlobalModel(get_weights(self._network), summary)

    def run(self) -> tuple[State, str]:
        """Returns how the job ended, for the caller to store. Its model is then its last round's checkpoint."""
        self._store.set_state(self._id, State.RUNNING)
        self._metrics.last_progress = time.time()
        self._sums.report(f"resumed after round {self._rounds_done}" if self._record.attempts else "started")
        try:
            state, detail = State.FINISHED, self._advance()
        except Cancelled:
            state, detail = State.CANCELLED, ""
        except FedveilError as error:
            state, detail = State.FAILED, str(error)
        self._sums.report(f"{state}. {detail}".strip())
        return state, detail

    def _advance(self) -> str:
        """Returns what the coordinator should know about how the job ended."""
        released: Released = {name: Estimate(**fields) for name, fields in self._record.released_metrics.items()}
        if not released:
            gather = self._job.federation.gather_seconds
            gather = min(gather, _GATHER_AGAIN_SECONDS) if self._record.attempts else gather
            self._sums.wait_for_sites(everyone_until=time.monotonic() + gather)
            if self._record.summary is None:
                self._summarise()
            self._train()
        note, kept_round = self._why_it_stopped(), self._rounds_done
        if best := stopping.best_check(self._checks.so_far):
            self._model = replace(self._model, weights=get_weights(load_model(self._checks.model_of(best))))
            note, kept_round = (
                f"{note} Its model is that of round {best.round}, the best by its validation loss.",
                best.round,
            )
            self._save(self._rounds_done, self._model, kept_round, released)
        self._save(self._rounds_done, self._model, kept_round, released or self._evaluate())
        return note.strip()

    def _train(self) -> None:
        training = self._job.training
        while True:
            if training.is_validated(self._rounds_done):
                self._validate()
            if self._rounds_done == training.rounds or stopping.has_run_out(self._checks.so_far, training.patience):
                return
            try:
                self._train_round()
            except _RetriesSpent:
                if not self._rounds_done:
                    raise FedveilError("No round succeeded before the reserved retries were spent.") from None
                return

    def _why_it_stopped(self) -> str:
        if self._rounds_done == self._job.training.rounds:
            return ""
        if stopping.has_run_out(self._checks.so_far, self._job.training.patience):
            return f"Its patience ran out after round {self._rounds_done}."
        return f"The reserved retries were spent, so the job ended after round {self._rounds_done}."

    def _summarise(self) -> None:
        self._sums.report("the sites are reading their records, each for as long as its reading_seconds")
        summary, sites = self._sums.make(SUMMARY, 0, self._model, _read_counts)
        self._task.check_summary(plan_for(self._job), summary, len(sites))
        self._model = replace(self._model, summary=summary)
        self._store.set_summary(self._id, summary.tolist())

    def _train_round(self) -> None:
        def check_retries() -> None:
            if self._store.get(self._id).trainings >= self._job.training.most_rounds:
                raise _RetriesSpent

        started, number = time.monotonic(), self._rounds_done + 1
        count = partial(self._store.count_training, self._id)
        update, sites = self._sums.make(
            TRAINING, number, self._model, _read_mean, before_try=check_retries, before_work=count
        )
        update += self._model.weights
        model = replace(self._model, weights=update.astype(np.float32))
        self._save(number, model, number, {})
        seconds = time.monotonic() - started
        self._store.accept_round(self._id, number, seconds, sites)
        self._model, self._rounds_done = model, number

        self._metrics.rounds.inc()
        self._metrics.round_seconds.observe(seconds)
        self._metrics.round_sites.set(len(sites))
        planned = self._job.training.rounds
        log.info("Job %s: round %d of %d, %d sites, %.2f s", self._id, number, planned, len(sites), seconds)

    def _validate(self) -> None:
        number = self._rounds_done

        def check_unpaid() -> None:
            if self._checks.has_begun(number):
                raise _CheckLost

        with suppress(_CheckLost):
            begin = partial(self._checks.begin, number)
            total, sites = self._sums.make(
                VALIDATION, number, self._model, _read_counts, before_try=check_unpaid, before_work=begin
            )
            self._checks.finish(Check(number, stopping.mean_loss(total), tuple(sites)))

    def _evaluate(self) -> Released:
        total, sites = self._sums.make(EVALUATION, self._rounds_done, self._model, _read_counts)
        estimates = self._task.estimate(plan_for(self._job), total, len(sites))
        self._store.set_released_metrics(self._id, estimates)
        return estimates

    def _save(self, checkpoint: int, model: GlobalModel, rounds: int, released: Released) -> None:
        path = self._files.checkpoint(self._id, checkpoint)
        path.parent.mkdir(parents=True, exist_ok=True)
        set_weights(self._network, model.weights)
        save_model(path, self._network, self._job, rounds, model.summary.tolist(), released)


def _read_counts(total: Total) -> tuple[Vector, list[str]]:
    return fixed_point.decode_counts(total.vector, len(total.sites)), total.sites


def _read_mean(total: Total) -> tuple[Vector, list[str]]:
    return fixed_point.decode_weighted_mean(total.vector, len(total.sites)), total.sites
