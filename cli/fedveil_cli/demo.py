"""A whole demo federation, with its data and jobs, ready to start."""

from pathlib import Path

from fedveil.commands.output import say
from fedveil.storage import write_atomically
from fedveil_cli import provision
from fedveil_cli.enrolment.coordinating import SERVER_FOLDER
from fedveil_cli.enrolment.server_folder import METRICS_PORT
from fedveil_cli.provision import NewSite
from fedveil_tasks.nephropathy.commands import demo as nephropathy
from fedveil_tasks.taxi.commands import demo as taxi

DEMOS = {"taxi": taxi, "nephropathy": nephropathy}


def provision_demo(folder: Path, address: str, tasks: tuple[str, ...] = ("taxi",)) -> None:
    """Does nothing a second time, so that a stack keeps its keys and its ledgers."""
    if provision.is_provisioned(folder):
        say(f"{folder} already holds a federation, which stays as it is.")
        return
    demos = {name: DEMOS[task] for task in tasks for name in DEMOS[task].SITES}
    provision.check_untouched(folder, list(demos), address)
    sites = {}
    for number, (name, demo) in enumerate(demos.items(), start=1):
        (folder / name).mkdir(parents=True, exist_ok=True)
        # Members of one machine need a port each. In containers they all take the one that the health check asks.
        port = METRICS_PORT + (number if provision.is_on_one_machine(address) else 0)
        dataset = demo.write_site(name, folder / name) | provision.TRIAL_CAP
        sites[name] = NewSite(folder / name, dataset, metrics=f"127.0.0.1:{port}")
    (folder / SERVER_FOLDER).mkdir(exist_ok=True)
    jobs = {folder / SERVER_FOLDER / demo.JOB_FILE.name: demo.JOB_FILE for demo in demos.values()}
    for path, job in jobs.items():
        write_atomically(path, job.read_bytes())
    provision.provision(folder, sites, address, METRICS_PORT)
    say(f"Made a federation of {len(sites)} sites with generated data in {folder}.")
    say(f"To submit: {', '.join(map(str, jobs))}")
    if provision.is_on_one_machine(address):
        provision.print_start_commands(folder, sites)
