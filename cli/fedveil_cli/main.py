"""The commands and their options. Each imports its own work, so that `--help` never waits for torch."""

import atexit
import gc
import io
import os
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fedveil.commands import service
from fedveil.commands.options import StopWithParent, command_group, with_option_groups
from fedveil.commands.service import LogFormat
from fedveil.errors import FedveilError
from fedveil_cli import options
from fedveil_cli.commands import job as job_commands
from fedveil_cli.commands import privacy as privacy_commands
from fedveil_cli.commands import site as site_commands
from fedveil_cli.enrolment import commands as enrolment_commands
from fedveil_cli.file_options import Division, JobChanges, Reading
from fedveil_cli.options import Logs, Metrics, ServerConfig, TaskName
from fedveil_tasks.nephropathy.commands import app as nephropathy_commands
from fedveil_tasks.taxi.commands import app as taxi_commands

app = command_group("Train one model across organisations that cannot share their data.")
server_app = command_group("The coordinator's server.")
app.add_typer(enrolment_commands.app, name="federation")
app.add_typer(server_app, name="server")
app.add_typer(site_commands.app, name="site")
app.add_typer(job_commands.app, name="job")
app.add_typer(privacy_commands.app, name="privacy")
app.add_typer(taxi_commands.app, name="taxi")
app.add_typer(nephropathy_commands.app, name="nephropathy")
site_commands.app.command()(nephropathy_commands.check)

Data = Annotated[Path, Option(help="A file with every site's rows, or a folder of such files.", metavar="FILE")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fedveil {version('fedveil')}")
        raise typer.Exit


@app.callback()
def _common(
    _: Annotated[bool, Option("--version", help="Print the version.", callback=_print_version, is_eager=True)] = False,
) -> None:
    pass


@app.command()
def demo(
    task: Annotated[
        TaskName, Argument(help="Taxi companies in a generated city, or simulated hospitals.")
    ] = TaskName.TAXI,
    out: Annotated[
        Path | None, Option(help="Folder for the results: fedveil-demo, or fedveil-demo/nephropathy.")
    ] = None,
) -> None:
    """Run a federation of four sites on generated data."""
    from fedveil_cli.demo import DEMOS

    DEMOS[task].run_demo(out or Path("fedveil-demo", "" if task == TaskName.TAXI else task))


@app.command()
@with_option_groups
def local(
    job_file: options.JobFile,
    data: Data,
    out: Annotated[Path, Option(help="Folder for the model, result.json and the logs.")],
    division: Division,
    changes: JobChanges,
    reading: Reading,
) -> None:
    """Split one file between sites, and run a real server and daemons on this machine."""
    job = changes.applied_to(job_file)

    from fedveil_cli.simulation.local import run_local

    run_local(job, division.of(data, reading), out)


@app.command()
@with_option_groups
def compare(
    job_file: options.JobFile,
    data: Data,
    out: Annotated[Path, Option(help="Folder for compare.json and report.html.")],
    division: Division,
    changes: JobChanges,
    reading: Reading,
    method: Annotated[
        list[str] | None, Option(help="Train only this method, such as fedavg+dp. Repeat it for more.", metavar="NAME")
    ] = None,
    from_model: Annotated[
        Path | None, Option(help="Also score a model that was trained elsewhere.", metavar="DIR")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**31, help="Seeds the study's noise and batches.")] = 0,
    splits: Annotated[
        int | None, Option(min=1, max=1000, help="Average over N splits of the patients (20 by default).", metavar="N")
    ] = None,
) -> None:
    """Compare pooled, local, federated and personalised models on one file, with and without noise."""
    job = changes.applied_to(job_file)

    from fedveil_cli.simulation.study.run import run_study

    run_study(job, division.of(data, reading), out, method or [], from_model, seed, splits)


@app.command()
def audit(
    out: Annotated[Path, Option(help="Folder for the picture and audit.json.")] = Path("fedveil-audit"),
    seed: Annotated[int, Option(min=0, max=2**31, help="Seeds the generated data. It never reaches the noise.")] = 0,
) -> None:
    """Attack the real trainer on generated data, with and without protection. Fails if a claim is broken."""
    from fedveil_cli.audit.run import run_audit

    run_audit(out, seed)


@app.command()
def provision(
    folder: Annotated[Path, Argument(help="Where to make a folder for the authority, the server and each site.")],
    site: Annotated[list[str] | None, Option(help="A site's name. Give three or more.", metavar="NAME")] = None,
    server: Annotated[str, Option(help="Where sites reach the server.", metavar="HOST:PORT")] = "localhost:9092",
    task: Annotated[
        list[TaskName] | None, Option(help="What the sites hold: taxi by default. With --demo, repeat it for both.")
    ] = None,
    timezone: Annotated[str | None, Option(help="Where taxi sites work, such as America/Chicago.")] = None,
    demo: Annotated[bool, Option("--demo", help="Make a demo's four sites, generated data and job.")] = False,
) -> None:
    """Make the keys, roster, settings and ledgers of a trial federation, all on this machine."""
    if demo and site:
        raise FedveilError("Give --demo or --site, not both.")
    tasks = tuple(dict.fromkeys(map(str, task or [TaskName.TAXI])))
    if len(tasks) > 1 and not demo:
        raise FedveilError("Give one --task. A site's settings can take a second data set later.")
    if demo:
        from fedveil_cli.demo import provision_demo

        provision_demo(folder, server, tasks)
    else:
        from fedveil_cli.provision import provision_trial

        provision_trial(folder, site or [], server, tasks[0], timezone)


@server_app.command("run")
def server_run(
    config: ServerConfig = Path("server.toml"),
    metrics: Metrics = None,
    log_format: Logs = LogFormat.TEXT,
    stop_with_parent: StopWithParent = False,
) -> None:
    """Serve sites and run queued jobs, until stopped."""
    from fedveil.config import load
    from fedveil_server.settings import ServerSettings

    with service.running(stop_with_parent, log_format):
        settings = options.with_metrics(load(ServerSettings, config), metrics)
        # Loading PyTorch can take half a minute from a cold disk.
        service.log.info("Starting the server")

        from fedveil_server.app import run_server

        run_server(settings)


def main() -> None:
    # gRPC's core would repeat each failed connection on stderr. The transports explain them once.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # A name that the terminal cannot show must not end a job.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # However the command is told to stop, it cleans up as it does for Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Importing torch makes millions of objects that live for ever. Looking for garbage among them, then and
    # again at exit, costs each process about a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="fedveil")
    except FedveilError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.strerror}: {error.filename}" if error.filename else f"Error: {error}")
