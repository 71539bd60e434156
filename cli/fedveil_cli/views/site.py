"""A site's budget and waiting job, for the terminal."""

import json
from textwrap import indent

import tomli_w

from fedveil.commands.output import print_table, say, to_json
from fedveil.errors import FedveilError
from fedveil.job import Job
from fedveil.job.planning import plan_for
from fedveil.privacy.display import show_guarantee, show_left, show_spent
from fedveil.secagg.limits import colluders_withstood
from fedveil_client.ledger.budget import periods_after
from fedveil_client.ledger.history import RESTORED
from fedveil_client.ledger.terms import Cap, Terms
from fedveil_client.reporting.statement import Statement
from fedveil_client.settings import SiteSettings

_CHANGED = "The settings file has a different policy or cap. It applies once the site restarts."
_MASKS = """
This site helps to open only sums of at least {least} sites. Within one sum, the masks hide its part from the server
and up to {colluders} colluding site(s). A server can still work a part out by comparing sums over different sites.
Epsilon does not rely on the masks."""
_LEGEND = """\
SPENT is on the cap's own scale, where the first job takes a large step and later ones take smaller steps.
So it can be more than that job's own epsilon, and NEXT JOB can be more than REMAINING.
NEXT JOB estimates the largest epsilon that one more job on those days could have. It runs high where that is
much more than the first job's epsilon; `fedveil site budget --job JOB.toml` is exact."""


def print_budget(statement: Statement) -> None:
    if statement.history.is_restored:
        say(f"{RESTORED} The figures below may be too low.\n")
    for budget in statement.budgets():
        cap = budget.cap
        say(f"{cap.dataset}: the cap is epsilon {cap.epsilon:g} per {budget.unit}, delta {cap.delta:g}")
        rows = [
            (
                period.days,
                show_spent(period.spent),
                show_spent(period.committed) if period.committed > period.spent else "-",
                show_left(budget.remaining(period)),
                show_left(period.room),
                len(period.jobs),
            )
            for period in budget.periods
        ]
        whole = show_left(budget.cap.epsilon)
        heading = ("RECORDS DATED", "SPENT", "WITH RUNNING JOB", "REMAINING", "NEXT JOB", "JOBS")
        print_table([heading, *rows, ("any other day" if rows else "any day", "0.00", "-", whole, whole, 0)], "  ")
        say()
    for job in statement.history.jobs.values():
        if job.admitted and not job.ended:
            say(f"The running job is {job.id}. To leave it for good: fedveil site approve {job.id} --decline\n")
    say(_LEGEND)
    if statement.settings_have_changed:
        say(_CHANGED)


def print_budget_json(statement: Statement) -> None:
    datasets = {
        budget.cap.dataset: {
            "epsilon_cap": budget.cap.epsilon,
            "delta": budget.cap.delta,
            "spent": budget.spent,
            "committed": budget.committed,
            "remaining": budget.remaining(),
            "periods": [
                {
                    "start": period.days.first,
                    "end": period.days.end,
                    "spent": period.spent,
                    "committed": period.committed,
                    "remaining": budget.remaining(period),
                    "next_job": period.room,
                    "jobs": period.jobs,
                }
                for period in budget.periods
            ],
        }
        for budget in statement.budgets()
    }
    say(to_json({"datasets": datasets, "restart_needed": statement.settings_have_changed}))


def print_waiting(statement: Statement) -> None:
    waiting = [job for job in statement.history.jobs.values() if job.is_waiting]
    if not waiting:
        say("No job is waiting for approval.")
    for job in waiting:
        terms, cap = job.terms, statement.caps()[job.terms.dataset]
        say(f"Job {job.id}, {terms.name}, has been waiting since {job.first_seen:%Y-%m-%d %H:%M} UTC.\n")
        # Through a hook, because TOML has no null for the keys that were left out.
        table = json.loads(terms.job_json, object_hook=lambda keys: {k: v for k, v in keys.items() if v is not None})
        offered = Job.from_json(terms.job_json)
        # The files that travel with a job, such as a catalogue, are pages long. Their hashes stand for them.
        table["task"] = {key: value for key, value in table["task"].items() if key in offered.task.describe().table}
        say(indent(tomli_w.dumps(table), "  "))
        _print_effect(statement, cap, job.id, terms)
        least = max(statement.settings["policy"]["min_cohort"], offered.federation.min_sites)
        say(_MASKS.format(least=least, colluders=colluders_withstood(least)))
        say(f"\nTo decide: fedveil site approve {job.id}, or add --decline")
        if offered.recur:
            say("It recurs. To approve its later runs too, add --series")
    for first in statement.history.series:
        name = statement.history.jobs[first].terms.name
        say(
            f"The later runs of job {first}, {name}, are approved. To end that: fedveil site approve {first} --withdraw"
        )
    if limit := statement.settings["policy"].get("approve_up_to_epsilon"):
        say(f"Every noised job up to epsilon {limit:g} is approved, by policy.approve_up_to_epsilon.")


def print_fit(statement: Statement, settings: SiteSettings, job: Job) -> None:
    """Against the cap in the settings file. It reads no record, and reserves nothing."""
    dataset = settings.dataset_of(job.task.kind)
    if dataset is None:
        raise FedveilError(f"This site has no data set for the task {job.task.kind}.")
    cap = settings.cap_of(dataset)
    terms = Terms.of(job.to_json(), job, plan_for(job), job.task.partitions_at(settings.datasets[dataset]), cap)
    most = _print_effect(statement, cap, "unsubmitted", terms)
    say("It fits the cap." if most <= cap.epsilon else "It does not fit the cap.")
    if statement.settings_have_changed:
        say(_CHANGED)


def _print_effect(statement: Statement, cap: Cap, job_id: str, terms: Terms) -> float:
    """Returns the most that any day would then have spent."""
    say(f"Its plan: {show_guarantee(terms.epsilon(terms.whole_plan), terms.delta, terms.unit)}.")
    say(f"With it, {cap.dataset} would stand as follows, against a cap of {cap.epsilon:g}:")
    periods = periods_after(statement.history, cap, job_id, terms)
    rows = [(period.days, show_spent(period.spent), show_spent(period.committed)) for period in periods]
    print_table([("RECORDS DATED", "NOW", "AT MOST"), *rows], "  ")
    say("These are on the cap's own scale. The first job takes a larger step than its epsilon, and later ones less.")
    return max(period.committed for period in periods)
