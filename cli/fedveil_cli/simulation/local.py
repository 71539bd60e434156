"""`fedveil local`: rehearses a job on one file, then scores the saved model exactly."""

import signal
from pathlib import Path
from typing import Any

from fedveil.commands import service
from fedveil.commands.output import say, to_json
from fedveil.errors import FedveilError
from fedveil.job import Job
from fedveil.job.planning import plan_for
from fedveil.learning.weights import count_weights
from fedveil.models.file import read_model
from fedveil.models.folder import MODEL_FILE
from fedveil.privacy.display import show_guarantee
from fedveil.simulation.protocol import Split, simulation_of
from fedveil.storage import write_atomically
from fedveil.wire.control_pb2 import JobStatus
from fedveil_cli.control_client import released_metrics
from fedveil_cli.simulation.local_federation import run_federation
from fedveil_cli.simulation.run_folder import replacing_last_run, site_folder
from fedveil_cli.simulation.study.names import title_of
from fedveil_client.ledger.history import History, JobHistory

RESULT_VERSION = 1


def run_local(job: Job, split: Split, out: Path, *, generated: bool = False) -> None:
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    service.log_progress("%(message)s")
    plan = plan_for(job)
    if not generated:
        say(f"Reading {split.data}")
    simulation = simulation_of(job.task, split)
    say(*simulation.notes, sep="\n")
    sites = simulation.sites
    if job.federation.min_sites > len(sites):
        raise FedveilError(f"federation.min_sites is {job.federation.min_sites}, but there are {len(sites)} sites.")

    kind = "artificial sites" if split.site_column is None else "sites"
    say(f"Starting a server and {len(sites)} {kind}: {'; '.join(sites)}")
    guarantee = show_guarantee(plan.epsilon, plan.delta, plan.unit)
    say(f"The plan: {guarantee}. The noise multiplier is {plan.round.noise_multiplier:.2f}.")
    title = f"{job.name}{' (generated data)' if generated else ''}"
    with replacing_last_run(out) as run:
        folders = {site: site_folder(run, number) for number, site in enumerate(sites, start=1)}
        status = run_federation(job, simulation, run / MODEL_FILE, folders, _Progress())

        say("Scoring the saved model")
        accounts = {site: _account_of(site, folder, status.id) for site, folder in folders.items()}
        statistics = {
            site: {name: r.value for name, r in account.releases.items()} for site, account in accounts.items()
        }
        file = read_model(run / MODEL_FILE)
        model, baseline = file.network(), next(iter(simulation.wording.baselines))
        result = {
            "version": RESULT_VERSION,
            "job": job.model_dump(mode="json"),
            "job_id": status.id,
            "generated_data": generated,
            "artificial_sites": split.site_column is None,
            "sites": len(sites),
            "site_folders": {site: str(folder.relative_to(run)) for site, folder in folders.items()},
            "rounds": status.rounds_done,
            "seconds_per_round": list(status.seconds_per_round),
            "parameters": count_weights(model),
            "unit": plan.unit,
            "delta": plan.delta,
            "epsilon": {site: account.epsilon for site, account in accounts.items()},
            "epsilon_charged": {site: account.epsilon_charged for site, account in accounts.items()},
            "noise_multiplier": plan.round.noise_multiplier,
            "released_metrics": released_metrics(status),
            "best_round": status.best_round or None,
            "validation_losses": dict(sorted(status.validation_losses.items())),
            "metrics": simulation.score_shared(dict.fromkeys(sites, model), plan, statistics).overall,
            "baseline_metrics": simulation.score_baselines()[baseline].overall,
            **simulation.score_as_released(model, plan, statistics),
            "scored": simulation.describe(),
        }
        write_atomically(run / "result.json", f"{to_json(result)}\n".encode())
        picture = simulation.draw(file, plan, statistics, title, run)

    if status.detail:
        say(status.detail)
    _print_scores(title, result, baseline)
    shown = f"{simulation.wording.picture + ':':9}{out / picture.name}\n" if picture else ""
    say(f"\nModel:   {out / MODEL_FILE}\n{shown}Results: {out / 'result.json'}")


def _account_of(site: str, folder: Path, job_id: str) -> JobHistory:
    account = History.read(folder).jobs.get(job_id)
    if account is None or not account.last_attempt:
        raise FedveilError(f"{site} never took part. Its log is in {folder}.")
    return account


class _Progress:
    def __init__(self) -> None:
        self._rounds_shown = 0

    def __call__(self, status: JobStatus) -> None:
        for seconds in status.seconds_per_round[self._rounds_shown :]:
            self._rounds_shown += 1
            say(
                f"Round {self._rounds_shown:{len(str(status.rounds_planned))}}/{status.rounds_planned}  {seconds:.2f} s"
            )


def _print_scores(title: str, result: dict[str, Any], baseline: str) -> None:
    say(f"\nScores for {title}")
    say(f"{'':20}{'Exact':8}{baseline.capitalize():12}Released (95% interval)")
    for name, exact in result["metrics"].items():
        estimate = result["released_metrics"].get(name)
        released = "{value:.3f} ({low:.3f} to {high:.3f})".format(**estimate) if estimate else "-"
        say(f"{title_of(name):20}{exact:<8.3f}{result['baseline_metrics'][name]:<12.3f}{released}")
    epsilon = max(result["epsilon"].values())
    say(f"{'At each site':20}{show_guarantee(epsilon, result['delta'], result['unit'])}\n")
    say(result["scored"]["explanation"])
    say("Released: the noised figures that the server learnt. They cover only the rows of the sites' own tables.")
