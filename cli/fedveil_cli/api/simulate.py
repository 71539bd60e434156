"""`fedveil.simulate`: a job on one table, in memory."""

import math
import numbers
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from fedveil.errors import FedveilError
from fedveil.job.planning import plan_for
from fedveil.models.checks import check_job_model
from fedveil.models.predictor import PathLike, as_library_call, table_file
from fedveil.privacy.dpsgd.arithmetic import restoring_kernel_settings
from fedveil.simulation.protocol import Split
from fedveil_cli.api.arguments import JobLike, ShowProgress, job_of, reporter_of
from fedveil_cli.api.simulation_result import SimulationResult
from fedveil_cli.simulation.in_memory_job import run_in_memory
from fedveil_cli.simulation.results import read_sites, results_of

if TYPE_CHECKING:
    import pandas as pd

_SECONDS_BETWEEN_LINES = 5
_ONE_AT_A_TIME = threading.RLock()


def simulate(
    job: JobLike,
    data: "PathLike | pd.DataFrame",
    *,
    site_column: str | None = None,
    sites: int | None = None,
    reading: Mapping[str, object] | None = None,
    from_model: PathLike | None = None,
    seed: int | None = None,
    progress: ShowProgress = True,
) -> SimulationResult:
    """Divides one table between sites, and runs the job on them in memory, with the server's and the sites' own code.

    `job` is the path of a job's file, or the same tables as a dict. `data` is a path or a pandas DataFrame.
    `site_column` names each row's site, and `sites` then takes only so many of the largest. Without a column, the rows
    are dealt out to `sites` artificial sites, 4 by default. `reading` has the keys of a site's [datasets.NAME] table
    that say how to read. `from_model` is a model or a safetensors file to start from, or to evaluate in a job with no
    rounds. `progress` says whether to print progress to stderr, or is a function that takes each line.

    The noise is secure, so two runs differ. With a `seed` a run can be repeated, and its model then has no guarantee.
    No site's ledger is charged, so nothing adds up the privacy loss of several runs whose results you share.
    """
    report, sites, seed = reporter_of(progress), _whole(sites, "sites"), _whole(seed, "seed")
    if not isinstance(reading, Mapping | None):
        raise FedveilError("reading: give a dict with the keys of a site's [datasets.NAME] table.")
    with _borrowing_torch():
        checked, start = job_of(job, from_model)
        checked = checked.model_copy(update={"recur": None})
        # A job that has no plan, or whose model cannot be private, is refused before the data is read.
        plan_for(checked)
        check_job_model(checked)
        report("Reading the data")
        with table_file(data) as path:
            split = Split(path, None if site_column is None else str(site_column), sites, dict(reading or {}))
            simulation = read_sites(checked, split)
            for line in simulation.notes:
                report(line)
            report(f"Running {checked.name} on {len(simulation.sites)} sites")
            finished, ending = run_in_memory(checked, simulation, start, seed, _rounds(checked.training.rounds, report))
            report("Scoring")
            return SimulationResult(finished, simulation, results_of(finished, simulation, split), ending, seed)


@contextmanager
def _borrowing_torch() -> Iterator[None]:
    """Gives the caller back torch's generators and kernel settings. They belong to the process, so runs take turns."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    with _ONE_AT_A_TIME, as_library_call(), torch.random.fork_rng(devices=gpus), restoring_kernel_settings():
        yield


def _rounds(planned: int, report: Callable[[str], object]) -> Callable[[int], None]:
    """Reports the first round, the last, and one every few seconds between them."""
    shown = -math.inf

    def on_round(number: int) -> None:
        nonlocal shown
        if number == planned or time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            report(f"Round {number:,} of {planned:,}")

    return on_round


def _whole(number: object, argument: str) -> int | None:
    if number is None:
        return None
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise FedveilError(f"{argument}: give a whole number.")
    return int(number)
