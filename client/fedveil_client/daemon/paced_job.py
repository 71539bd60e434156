"""A job as the server sees it: each contribution is ready at a time that follows from public figures."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fedveil.errors import FedveilError
from fedveil.job import Job
from fedveil.learning.weights import count_unbuilt
from fedveil.plugin.source import Source
from fedveil.plugin.task import Task, Workspace
from fedveil.privacy.plan import Plan
from fedveil.privacy.randomness import Randomness
from fedveil.privacy.timing import MARGIN, Schedule
from fedveil.secagg.fixed_point import Ring
from fedveil.secagg.participants import ProtocolError
from fedveil.storage import state_of
from fedveil.wire import site_pb2
from fedveil.wire.codec import GlobalModel
from fedveil.wire.site_pb2 import Purpose, Refusal
from fedveil_client.daemon.joined_job import JoinedJob, is_planned
from fedveil_client.ledger.ledger import Ledger
from fedveil_client.refusal import Refused
from fedveil_client.settings import SiteSettings

log = logging.getLogger(__name__)

# For what a contribution does beside its work of a fixed shape: the charge and the noise.
_SECONDS_BESIDE_THE_WORK = 0.05
# Freeing the records is far quicker than reading them.
_FREEING_SHARE = 1 / 16
_TRY_AGAIN_SECONDS = 600


class PacedJob:
    """It reads no record until the first contribution, which is charged, and then reads the export only once."""

    def __init__(
        self,
        job_id: str,
        job: Job,
        task: Task,
        plan: Plan,
        ledger: Ledger,
        settings: SiteSettings,
        dataset: str,
        workspace: Workspace,
    ) -> None:
        self.id, self.job, self.task = job_id, job, task
        self.weight_count = count_unbuilt(task.model)
        self._plan, self._ledger, self._settings = plan, ledger, settings
        self._dataset, self._workspace = dataset, workspace
        self._work: JoinedJob | None = None
        self._seconds: dict[Purpose, float] = {}
        self._fault: tuple[Refusal, str, object, float] | None = None
        """Why the data could not be read, how the files then stood, and when."""
        source = settings.datasets[dataset]
        with self._refusing_faults():
            self._reading_seconds = source.reading_seconds + MARGIN * task.warm_up(source, workspace)

    def check_readable(self) -> None:
        """After a fault, the site stays out until its files change. Otherwise it would spoil sum after sum."""
        if self._fault:
            code, reason, files, when = self._fault
            if files == self._state_of_files() and time.monotonic() - when < _TRY_AGAIN_SECONDS:
                raise Refused(code, reason)
            self._fault = None

    def contribution(self, purpose: Purpose, model: GlobalModel) -> Ring:
        if not is_planned(purpose, self._plan):
            raise ProtocolError(f"the job's plan has no {Purpose.Name(purpose).lower()}")
        self.check_readable()
        work = self._work or self._read()
        with self._time_for_reading() as schedule:
            if not self._follow_opt_outs(work):
                schedule.waive()
        if purpose not in self._seconds:
            self._seconds[purpose] = _SECONDS_BESIDE_THE_WORK + MARGIN * work.seconds_for(purpose)
        with Schedule(self._seconds[purpose]):
            return work.contribution(purpose, model)

    def close(self) -> None:
        """Frees the records, which takes longer the more there are."""
        if self._work:
            with Schedule(self._reading_seconds * _FREEING_SHARE, doubles=True):
                self._work = None

    def _read(self) -> JoinedJob:
        log.info(
            "Reading %s for job %s. The answer leaves after %.3g s.", self._dataset, self.id, self._reading_seconds
        )
        self._ledger.check_open(self.id)
        with self._time_for_reading():
            with self._refusing_faults():
                records = self.task.read(self._settings.source_now(self._dataset), self._workspace)
            device, randomness = self._workspace.device, Randomness.secure()
            work = JoinedJob(self.id, self.job, self.task, self._plan, self._ledger, records, device, randomness)
            work.prepare()
            self._follow_opt_outs(work)
        self._work = work
        return work

    @contextmanager
    def _time_for_reading(self) -> Iterator[Schedule]:
        """For work whose amount the records decide."""
        schedule = Schedule(self._reading_seconds, doubles=True)
        try:
            with schedule:
                yield schedule
        finally:
            # The server sees a late refusal as well as a late answer.
            if schedule.multiple > 1:
                seconds = schedule.multiple * self._reading_seconds
                log.warning(
                    "Reading overran, and took %.3g s. Raise datasets.%s.reading_seconds.", seconds, self._dataset
                )
                self._ledger.record("late", self.id, {"planned": self._reading_seconds, "seconds": seconds})

    def _follow_opt_outs(self, work: JoinedJob) -> bool:
        """Returns whether the list has changed. The server may see that it has, but not whom it names."""
        with self._refusing_faults():
            count = work.records.follow_opt_outs(self._settings.source_now(self._dataset))
        if count is not None:
            log.info("Job %s leaves out %d who have opted out", self.id, count)
            self._ledger.record("opt_out", self.id, {"count": count})
        return count is not None

    @contextmanager
    def _refusing_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            code = site_pb2.DATA_UNAVAILABLE if isinstance(error, FedveilError) else site_pb2.SITE_ERROR
            # At once, since the refusal itself waits for its time.
            log.warning("Cannot read %s: %s", self._dataset, error)
            self._fault = code, str(error), self._state_of_files(), time.monotonic()
            raise Refused(code, str(error)) from error

    def _state_of_files(self) -> object:
        paths = [*self._settings.files_of(self._dataset), self._workspace.folder]
        return [state_of(path) for path in paths]


def inspect_timed(dataset: str, source: Source) -> tuple[Source, str | None]:
    """Inspects the source, and gives a warning too if that took so long that a job's reading could overrun."""
    start, inspected = time.monotonic(), source.inspect()
    if (seconds := time.monotonic() - start) < source.reading_seconds / 3:
        return inspected, None
    return inspected, (
        f"Reading {dataset} took {seconds:.1f} s. If a job takes over {source.reading_seconds:g} s, the server will "
        f"see that. Set datasets.{dataset}.reading_seconds to {math.ceil(4 * seconds)} or more."
    )
