"""Times a hospital's reading of its tables and images, or shows what each modality adds. All data is simulated."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from fedveil_tasks.nephropathy.simulated import PATIENT_TABLE, SITE_COLUMN, write_cohort

_DEMO_JOB = Path(__file__).parents[1] / "tasks/fedveil_tasks/nephropathy/commands/demo-nephropathy.toml"
_MODALITIES = ("series", "text", "fundus", "histology")
# What the daemon does when it joins a job, from the start of its process.
_READ_FOR_A_JOB = """
import sys, torch
from pathlib import Path
from fedveil import config
from fedveil.job import Job
from fedveil_tasks.nephropathy.source import NephropathySource
from fedveil.plugin.task import Workspace
folder = Path(sys.argv[1])
source, task = config.load(NephropathySource, folder / "source.toml"), Job.from_file(folder / "job.toml").task.build()
task.read(source, Workspace(folder / "state", torch.device("cpu"), key_file=folder / "register.key"))
"""


def write_job(path: Path, modalities: tuple[str, ...], **changes: Any) -> None:
    """The demo's, with only these modalities beside the records. A change of None takes its key out."""
    job = tomllib.loads(_DEMO_JOB.read_text())
    task = {key: value for key, value in job["task"].items() if key in modalities or key not in _MODALITIES} | changes
    path.write_text(tomli_w.dumps(job | {"task": {key: value for key, value in task.items() if value is not None}}))


def time_reading(case: str, folder: Path, keys: dict[str, Any]) -> None:
    (folder / "source.toml").write_text(
        tomli_w.dumps({"task": "nephropathy", "epsilon_cap": 3.0, "delta": 1e-6, **keys})
    )
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", _READ_FOR_A_JOB, folder])
    _, status, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{case} failed")
    print(f"{case:58}{seconds:6.1f} s {usage.ru_maxrss / 1e6:5.2f} GB", flush=True)


def time_tables(folder: Path, patients: int) -> None:
    keys = write_cohort(folder, patients, 0, ["simulated-referral"], images=False)
    write_job(folder / "job.toml", ("series",), features=None, text={})
    labs = (folder / keys["labs"]["path"]).read_bytes().count(b"\n") - 1
    time_reading(f"{patients:,} patients and notes, {labs:,} lab values", folder, keys)


def time_images(folder: Path, patients: int) -> None:
    keys = write_cohort(folder, patients, 0, ["simulated-eye-clinic"])
    write_job(folder / "job.toml", (), fundus={"encoder": "cnn", "size": 224})
    case = f"{len(list((folder / 'images').iterdir())):,} images, at 224 px"
    time_reading(case, folder, keys)
    time_reading(f"{case}, from the cache", folder, keys)


def compare_modalities(folder: Path, patients: int, splits: int) -> None:
    keys = write_cohort(folder, patients, 0)
    attached = [part for name, given in keys.items() if name != "path" for part in (f"--{name}", given["path"])]
    command = [sys.executable, "-m", "fedveil_cli", "compare", "job.toml", "--data", PATIENT_TABLE, *attached]
    command += ["--site-column", SITE_COLUMN, "--splits", str(splits), "--out", "study"]
    print(f"{'Simulated: AUC / C-index':26}{'fedavg':16}fedavg+dp")
    for modalities in [(), *((each,) for each in _MODALITIES), _MODALITIES]:
        write_job(folder / "job.toml", modalities)
        subprocess.run(
            [*command, "--method=fedavg", "--method=fedavg+dp"], cwd=folder, check=True, stdout=subprocess.DEVNULL
        )
        methods = json.loads((folder / "study/compare.json").read_text())["methods"]
        shown = "   ".join("{auc:.3f} / {c_index:.3f}".format(**methods[name]) for name in ("fedavg", "fedavg+dp"))
        print(f"{'all' if modalities == _MODALITIES else ' and '.join(['records', *modalities]):26}{shown}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modalities", action="store_true", help="compare them, in place of the timings")
    with tempfile.TemporaryDirectory(prefix="fedveil-") as temporary:
        folder = Path(temporary)
        if parser.parse_args().modalities:
            compare_modalities(folder, patients=1000, splits=5)
        else:
            time_tables(folder / "tables", 100_000)
            for patients in (1_000, 10_000):
                time_images(folder / f"images-{patients}", patients)


if __name__ == "__main__":
    main()
