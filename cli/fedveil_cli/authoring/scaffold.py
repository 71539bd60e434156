"""`fedveil task new`: an installable package with a task, a job and a generated table."""

import csv
import io
import re
import shlex
from datetime import date, timedelta
from importlib.resources import files
from pathlib import Path
from string import Template

import numpy as np

from fedveil.commands.output import say
from fedveil.errors import FedveilError
from fedveil.plugin import discovery

_PATIENTS = 3_000
_HOSPITALS = ("north", "east", "south", "west")


def write_package(folder: Path, given_name: str | None) -> None:
    name = given_name or re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).strip("-")
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > 50:
        raise FedveilError(
            "A task's name has up to 50 lower-case letters, digits and hyphens, and starts with a letter. "
            "Give one with --name."
        )
    if name in discovery.installed():
        raise FedveilError(f"A task named {name} is installed already. Give another name with --name.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FedveilError(f"{folder} exists and is no empty folder. Nothing was written.")

    # With the ending, no name can hide a module of Python's or of another package.
    words = re.split("[-_]", name)
    module = "_".join([*words, "task"])
    blanks = {"name": name, "module": module, "class_name": "".join(map(str.capitalize, words)) + "Task"}
    if blanks["class_name"] == "TableTask":
        blanks["class_name"] = "OwnTableTask"
    folder.mkdir(parents=True, exist_ok=True)
    for template, file in (("task.py", f"{module}.py"), ("pyproject.toml",) * 2, ("job.toml",) * 2):
        text = files("fedveil_cli.authoring").joinpath("template", f"{template}.txt").read_text(encoding="utf-8")
        (folder / file).write_text(Template(text).substitute(blanks), encoding="utf-8")
    (folder / "data.csv").write_text(_generated_table(), encoding="utf-8")

    # pip would look a bare name up in its index.
    place = shlex.quote(str(folder if folder.is_absolute() else f"./{folder}"))
    run = f"{place}/job.toml --data {place}/data.csv --site-column hospital"
    say(f"Wrote the task {name} to {folder / module}.py, with a job and a table of generated patients. Next:\n")
    say(f"  pip install -e {place}", f"  fedveil task check {run}", f"  fedveil local {run} --out out", sep="\n")


def _generated_table() -> str:
    generator, text = np.random.default_rng(0), io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["hospital", "patient", "day", "age", "ward", "pulse", "readmitted"])
    for number in range(_PATIENTS):
        age, pulse, is_surgical = generator.integers(30, 91), generator.normal(80, 12), generator.random() < 0.4
        is_readmitted = generator.logistic() < (age - 60) / 12 + (pulse - 80) / 8 - is_surgical
        admitted = date(2024, 1, 1) + timedelta(int(generator.integers(360)))
        for day in range(generator.integers(1, 5)):
            who = (_HOSPITALS[number % len(_HOSPITALS)], f"generated-{number + 1}")
            stay = (admitted + timedelta(day), age, "surgical" if is_surgical else "medical")
            table.writerow([*who, *stay, round(generator.normal(pulse, 4)), int(is_readmitted)])
    return text.getvalue()
