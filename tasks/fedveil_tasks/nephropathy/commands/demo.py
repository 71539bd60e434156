"""The demo with four simulated hospitals."""

import shlex
import shutil
from pathlib import Path
from typing import Any

from fedveil.commands.options import SiteStudy
from fedveil.commands.output import say
from fedveil.commands.task import Demo
from fedveil.errors import FedveilError
from fedveil.simulation.protocol import Split
from fedveil_tasks.nephropathy.commands.predict import Answer, run_predict
from fedveil_tasks.nephropathy.simulated import HOSPITALS, PATIENT_TABLE, SITE_COLUMN, write_cohort

JOB_FILE = Path(__file__).with_name("demo-nephropathy.toml")
_PATIENTS_EACH = 1000
_SEED = 0


class SimulatedHospitals(Demo):
    introduction = (
        "Fedveil demo: four simulated hospitals. None of these patients exists, and every result is simulated."
    )
    job_file = JOB_FILE
    sites = tuple(HOSPITALS)

    def write_data(self, folder: Path) -> Split:
        trained = folder / "trained"
        keys = _attachments(trained, write_cohort(trained, _PATIENTS_EACH, _SEED))
        return Split(trained / PATIENT_TABLE, SITE_COLUMN, None, keys)

    def write_site(self, site: str, folder: Path) -> dict[str, Any]:
        return {"task": "nephropathy", **write_cohort(folder, _PATIENTS_EACH, _SEED, [site])}

    def show_model(self, out: Path, folder: Path) -> None:
        new = folder / "new"
        keys = _attachments(new, write_cohort(new, 1, _SEED + 1))
        run_predict(out, new / PATIENT_TABLE, SiteStudy(), keys, Answer(out / "patients.html", None, as_json=False))


def write_simulation(folder: Path, patients_each: int, seed: int) -> None:
    if any(folder.glob("*")):
        raise FedveilError(f"{folder} is not empty, and nothing in it is ever replaced. Name a new folder.")
    say(f"Simulating {patients_each * len(HOSPITALS):,} patients. None of them exists.")
    keys = _attachments(folder, write_cohort(folder, patients_each, seed))
    job = shutil.copyfile(JOB_FILE, folder / "job.toml")
    options = [part for name, given in keys.items() for part in (f"--{name}", given["path"])]
    command = ["fedveil", "local", job, "--data", folder / PATIENT_TABLE, "--site-column", SITE_COLUMN, *options]
    say(f"To train on them:\n  {shlex.join(map(str, [*command, '--out', folder / 'out']))}")


def _attachments(folder: Path, keys: dict[str, Any]) -> dict[str, Any]:
    return {name: {"path": folder / given["path"]} for name, given in keys.items() if name != "path"}
