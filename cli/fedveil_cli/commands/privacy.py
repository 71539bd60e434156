"""`fedveil privacy`: what a job or a training run costs, worked out with no data and no server."""

from typing import Annotated

from typer import Option

from fedveil.commands.options import AsJson, command_group
from fedveil.commands.output import say, to_json
from fedveil.errors import FedveilError
from fedveil_cli.options import JobFile, Rounds

app = command_group("Work out privacy costs before anything runs.")

_MAX_ROWS_CHANGED = 256


@app.command()
def plan(job_file: JobFile, rounds: Rounds = None, as_json: AsJson = False) -> None:
    """Show what a job will cost each site, and how that divides."""
    from fedveil.job import Job

    job = Job.from_file(job_file, {"training": {"rounds": rounds}})

    from fedveil_cli.views.plan import describe_plan, print_plan

    description = describe_plan(job)
    if as_json:
        say(to_json(description))
    else:
        print_plan(description)


@app.command()
def epsilon(
    noise: Annotated[float, Option(help="The noise multiplier.", metavar="S")],
    sample_rate: Annotated[float, Option(help="Each row's chance of being in a batch.", metavar="Q")],
    steps: Annotated[int, Option(help="Steps of DP-SGD in all.", metavar="T")],
    delta: Annotated[float, Option(help="The guarantee's delta.", metavar="D")],
    rows_changed: Annotated[
        int | None,
        Option(
            help="Rows of a fixed table that a unit changes. Without it, a unit is one added or removed.", metavar="K"
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Calculate the epsilon of DP-SGD with Poisson sampling."""
    rules = {
        "--noise must be 0, or from 0.01 to 1e6": noise == 0 or 0.01 <= noise <= 1e6,
        "--sample-rate must be from 1e-9 to 1": 1e-9 <= sample_rate <= 1,
        "--steps must be from 1 to 1e10": 1 <= steps <= 1e10,
        "--delta must be at least 1e-30, and less than 1": 1e-30 <= delta < 1,
        f"--rows-changed must be from 1 to {_MAX_ROWS_CHANGED}": rows_changed is None
        or 1 <= rows_changed <= _MAX_ROWS_CHANGED,
    }
    for rule, holds in rules.items():
        if not holds:
            raise FedveilError(f"{rule}.")

    from fedveil.privacy import accounting
    from fedveil.privacy.display import show_spent

    costs = accounting.TrainingRound(steps, sample_rate, 1, noise, rows_changed).cost(accounting.ORDERS)
    value = accounting.epsilon(costs, delta)
    change = f"changing {rows_changed} row(s) of a fixed table" if rows_changed else "adding or removing one example"
    say(to_json({"epsilon": value}) if as_json else f"Epsilon is {show_spent(value)} at delta {delta:g}, for {change}.")
