"""Gets a job's secure sums made: waits for enough sites, and tries again until a sum succeeds."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fedveil.errors import FedveilError
from fedveil.identity.keys import fingerprint
from fedveil.job import Job
from fedveil.plugin.task import Task
from fedveil.secagg.fixed_point import OutOfRange
from fedveil.secagg.participants import ProtocolError
from fedveil.wire import refusals
from fedveil.wire.codec import GlobalModel, decode_participants, encode_model
from fedveil.wire.purposes import vector_length
from fedveil.wire.site_pb2 import TRAINING, Advert, Join, Open, Purpose, Request
from fedveil_server.aggregation.secure_sum import SecureSum, Total
from fedveil_server.aggregation.selection import ClientSelection
from fedveil_server.jobs.services import Services
from fedveil_server.store import JobRecord, State

log = logging.getLogger(__name__)

_MAX_FAILURES_IN_A_ROW = 20
_PAUSE_SECONDS = 0.2

Result = TypeVar("Result")


class Cancelled(Exception):
    pass


class Sums:
    def __init__(self, record: JobRecord, job: Job, task: Task, services: Services, cancelled: threading.Event) -> None:
        self._id, self._job_json = record.id, record.job_json
        self._job = job
        self._task = task
        self._services = services
        self._store = services.store
        self._cancelled = cancelled
        self._next_adverts: dict[str, Advert] = {}
        self._sites = ClientSelection(
            self._offers,
            job.federation,
            services.fleet,
            services.membership,
            self.report,
            partial(self._store.set_declined, record.id),
        )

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
        """Until `read` accepts a sum. `before_try` may give up by raising. `before_work` runs before sites pay."""
        metrics = self._services.metrics

        def unless_cancelled() -> None:
            self._check_cancelled()
            before_work()

        for tries in range(_MAX_FAILURES_IN_A_ROW):
            before_try()
            attempt = self._prepare(purpose, round_number, model, tries)
            try:
                result = read(attempt.run(unless_cancelled))
                self._next_adverts, metrics.last_progress = attempt.next_adverts, time.time()
                return result
            except (ProtocolError, OutOfRange) as error:
                self._check_cancelled()
                metrics.failed_sums.inc()
                metrics.retries.inc(purpose == TRAINING and attempt.is_paid_for)
                self.report(f"attempt {attempt.opening.attempt} failed: {error}")
            finally:
                for dropout in attempt.dropouts:
                    is_member = dropout.site in self._services.membership.current().roster.sites
                    why = refusals.describe(dropout.refusal) if is_member else "it was revoked"
                    self.report(f"{dropout.site} dropped out at {dropout.stage}: {why}")
                    if dropout.refusal is not None:
                        self._sites.withdraw(dropout.site, dropout.refusal)
            self._cancelled.wait(_PAUSE_SECONDS)
        raise FedveilError(f"{_MAX_FAILURES_IN_A_ROW} attempts in a row failed. The job's events say why.")

    def wait_for_sites(self, everyone_until: float = 0) -> list[str]:
        """Waits for the job's least number of sites, and until `everyone_until` for all the others too."""
        shown = ""
        while True:
            self._check_cancelled()
            self._services.deliveries.deliver()
            self._sites.invite(self._cancelled)
            ready = self._sites.ready()
            is_gathering = time.monotonic() < everyone_until and self._sites.missing()
            if len(ready) >= self._job.federation.min_sites and not is_gathering:
                if shown:
                    self._store.set_state(self._id, State.RUNNING)
                return ready
            if (waiting := self._sites.describe_wait()) != shown:
                shown = waiting
                self._store.set_state(self._id, State.RUNNING, waiting)
                log.info("Job %s: %s", self._id, waiting)
            self._cancelled.wait(_PAUSE_SECONDS)

    def report(self, text: str) -> None:
        log.info("Job %s: %s", self._id, text)
        self._store.add_event(self._id, text)

    def _offers(self, sites: set[str]) -> dict[str, Request]:
        """The job for each site, with the highest counter that its present key has signed."""
        roster, counters = self._services.membership.current().roster, self._store.counters()
        held = {site: counters.get(fingerprint(key)) for site, key in roster.sites.items()}
        return {
            site: Request(join=Join(job_id=self._id, job_json=self._job_json, counter=held.get(site))) for site in sites
        }

    def _prepare(self, purpose: Purpose, round_number: int, model: GlobalModel, tries: int) -> SecureSum:
        services = self._services
        while True:
            ready, members = self.wait_for_sites(), services.membership.current()
            # Unless one was revoked this very moment.
            if set(ready) <= members.roster.sites.keys():
                break
        fraction = self._job.federation.site_fraction if purpose == TRAINING else 1
        choice = self._sites.choose(ready, fraction, self._job.training.seed, round_number, tries)
        services.metrics.sites_chosen.set(len(choice.sites))
        early, self._next_adverts = self._next_adverts, {}
        opening = Open(
            job_id=self._id,
            purpose=purpose,
            round=round_number,
            attempt=self._store.next_attempt(self._id),
            participants=choice.sites,
            threshold=choice.threshold,
            roster=members.signed,
            model=encode_model(model),
            adverts=dict(enumerate(map(early.__getitem__, choice.sites))) if set(choice.sites) <= early.keys() else {},
        )
        length = vector_length(purpose, self._task, len(model.weights))
        participants = decode_participants(opening, self._job_json, members.roster, length)
        # One site's bad advert would make every other site refuse the sum.
        if not all(participants.is_genuine_advert(site, advert) for site, advert in opening.adverts.items()):
            opening.ClearField("adverts")
            participants = decode_participants(opening, self._job_json, members.roster, length)
        return SecureSum(
            services.fleet,
            services.metrics,
            self._job.federation,
            self._cancelled,
            opening,
            participants,
            self._store.keep_counters,
        )

    def _check_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled
