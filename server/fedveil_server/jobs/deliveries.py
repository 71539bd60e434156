"""Tells each site how a job ended, however long it is away. The site then keeps the model and frees unused budget."""

import logging
import threading
import time
from collections import defaultdict
from dataclasses import asdict

import numpy as np

from fedveil.errors import FedveilError
from fedveil.job import Job
from fedveil.models.file import read_shared_model
from fedveil.wire import refusals, site_pb2
from fedveil.wire.codec import GlobalModel, encode_model
from fedveil.wire.site_pb2 import Figure, Finish, Reply, Request
from fedveil_server.fleet import Fleet
from fedveil_server.store import Delivery, JobRecord, Store

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 600.0
_WILL_NEVER_TAKE_IT = (site_pb2.JOB_INVALID, site_pb2.REQUEST_TOO_LARGE)


class Deliveries:
    def __init__(self, store: Store, fleet: Fleet) -> None:
        self._store = store
        self._fleet = fleet
        self._pauses: dict[Delivery, tuple[float, float]] = {}
        """After a failure: when to try again, and how long that pause is."""

    def deliver(self) -> None:
        """To the sites that are online now."""
        if not (deliveries := self._store.deliveries()):
            return
        online, now = self._fleet.online(), time.monotonic()
        by_job = defaultdict(list)
        for delivery in deliveries:
            if delivery.site not in online:
                self._pauses.pop(delivery, None)
            elif self._pauses.get(delivery, (now, 0))[0] <= now:
                by_job[delivery.job].append(delivery)
        for job_id, due in by_job.items():
            self._deliver(self._store.get(job_id), due)

    def _deliver(self, record: JobRecord, deliveries: list[Delivery]) -> None:
        bare = Request(finish=Finish(job_id=record.id))
        try:
            seconds = Job.from_json(record.job_json).federation.reply_seconds
            whole = self._with_model(record) if any(delivery.with_model for delivery in deliveries) else bare
        except FedveilError as error:
            log.error("Job %s: its model cannot be handed out. %s", record.id, error)
            replies = {}
        else:
            requests = {delivery.site: whole if delivery.with_model else bare for delivery in deliveries}
            replies = self._fleet.exchange(requests, seconds, threading.Event())
        for delivery in deliveries:
            reply = replies.get(delivery.site, Reply())
            _, last_pause = self._pauses.pop(delivery, (0, 0))
            if reply.HasField("finished") or reply.refusal in _WILL_NEVER_TAKE_IT:
                self._store.settle(delivery)
                continue
            pause = min(2 * last_pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            self._pauses[delivery] = time.monotonic() + pause, pause
            cause = refusals.describe(reply.refusal or None)
            log.warning("Job %s: %s will be sent its end again: %s", record.id, delivery.site, cause)

    def _with_model(self, record: JobRecord) -> Request:
        file = read_shared_model(self._store.files.model(record.id))
        finish = Finish(
            job_id=record.id,
            job_json=record.job_json,
            rounds=file.rounds,
            model=encode_model(GlobalModel.of(file.network(), np.array(file.summary))),
            released={name: Figure(**asdict(estimate)) for name, estimate in file.released.items()},
        )
        return Request(finish=finish)
