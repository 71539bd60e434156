"""The results of a simulated job, which `fedveil local` and `fedveil.simulate` both give."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fedveil.commands.output import to_json
from fedveil.errors import FedveilError
from fedveil.job import Job
from fedveil.job.guarantee import guarantee_of
from fedveil.learning.weights import count_weights
from fedveil.models.file import ModelFile, Released
from fedveil.plugin.task import Statistics
from fedveil.privacy.plan import Plan
from fedveil.simulation.protocol import Simulation, Split, simulation_of
from fedveil.storage import write_atomically
from fedveil_cli.exports import figure_files, write_files

RESULT_FILE = "result.json"
RESULT_VERSION = 1
RELEASED_MEANING = (
    "Released: the noised figures that the server learnt. They cover only the rows of the sites' own tables."
)


@dataclass(frozen=True, kw_only=True)
class FinishedJob:
    """What a job left, over either transport."""

    id: str
    job: Job
    """As its results describe it. Every claim of privacy follows from this."""
    plan: Plan
    """That the sites followed."""
    model: ModelFile | None
    """None if the job trains nothing."""
    evaluated: nn.Module | None
    """The trained model, or the one that was given. None if the job releases only statistics."""
    released: Released
    statistics: Mapping[str, Statistics]
    """Each site's own, with their noise."""
    epsilon: Mapping[str, float]
    """By site."""
    seconds_per_round: Sequence[float]
    best_round: int | None
    validation_losses: Mapping[int, float]


def read_sites(job: Job, split: Split) -> Simulation:
    """Reads the file and divides it between sites, of which there must be enough for the job."""
    simulation = simulation_of(job.task, split)
    if job.federation.min_sites > (sites := len(simulation.sites)):
        raise FedveilError(f"federation.min_sites is {job.federation.min_sites}, but there are {sites} sites.")
    return simulation


def results_of(finished: FinishedJob, simulation: Simulation, split: Split) -> dict[str, Any]:
    """What result.json holds. It scores the model exactly, so it is outside epsilon."""
    plan, network = finished.plan, finished.evaluated
    results = {
        "version": RESULT_VERSION,
        "job": finished.job.model_dump(mode="json"),
        "job_id": finished.id,
        "artificial_sites": split.site_column is None,
        "sites": len(simulation.sites),
        "rounds": len(finished.seconds_per_round),
        "seconds_per_round": list(finished.seconds_per_round),
        "parameters": 0 if network is None else count_weights(network),
        "unit": plan.unit,
        "delta": finished.job.privacy.delta or 0,
        "epsilon": dict(finished.epsilon),
        "noise_multiplier": plan.round.noise_multiplier,
        "released_metrics": {name: asdict(figure) for name, figure in sorted(finished.released.items())},
        "best_round": finished.best_round,
        "validation_losses": dict(sorted(finished.validation_losses.items())),
        "scored": simulation.describe(),
    }
    if network is None:
        return results | {"metrics": {}, "metrics_by_site": {}, "baseline": None, "baseline_metrics": {}}
    scores = simulation.score_shared(dict.fromkeys(simulation.sites, network), plan, finished.statistics)
    baseline = next(iter(simulation.wording.baselines))
    return results | {
        "metrics": scores.overall,
        "metrics_by_site": scores.by_site,
        "baseline": baseline,
        "baseline_metrics": simulation.score_baselines()[baseline].overall,
        **simulation.score_as_released(network, plan, finished.statistics),
    }


def write_results(
    folder: Path, results: Mapping[str, Any], finished: FinishedJob, simulation: Simulation, title: str
) -> Path | None:
    """Writes all but the model's own files. Returns the path of the task's picture, if it drew one."""
    write_atomically(folder / RESULT_FILE, f"{to_json(results)}\n".encode())
    if finished.model:
        return simulation.draw(finished.model, finished.plan, finished.statistics, title, folder)
    job = finished.job
    write_files(folder, figure_files(finished.released, finished.id, job.name, guarantee_of(job).text))
    return None
