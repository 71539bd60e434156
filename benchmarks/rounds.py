"""Times secure rounds without training, over real gRPC and TLS with real ledgers, beside stock Flower's SecAgg+."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from slow_link import slow_link
from stock_flower import time_flowers_rounds

from fedveil import config
from fedveil.job import Job
from fedveil_cli.control_client import ControlClient, ServerNotRunning
from fedveil_cli.provision import TRIAL_CAP, NewSite, provision
from fedveil_cli.simulation.local_federation import free_address
from fedveil_tasks.taxi.generated import generate_city
from fedveil_tasks.taxi.spec import TaxiSpec
from fedveil_tasks.taxi.trips import write_trips

_AREA = {"south": 30.0, "west": -40.0, "north": 30.05, "east": -39.94}
_TASK = {"kind": "taxi", "area": _AREA, "timezone": "UTC", "start": "2024-01-01", "end": "2024-01-15"}
_POLICY = {"max_parameters": 16_000_000, "max_memory_mb": 100_000}
_WAIT_SECONDS = 1200


@dataclass(frozen=True)
class Case:
    sites: int
    parameters: int = 20_000
    rounds: int = 30
    processes: int | None = None
    """That the sites share, as threads. By default each has its own."""
    round_trip: float = 0
    keys: str = "early"


@dataclass(frozen=True)
class Result:
    seconds: float
    """The median, without the first round."""
    bytes_up: float
    bytes_down: float
    server_megabytes: float


GROUPS = {
    "small": [Case(4), Case(16)],
    "delay": [Case(4, rounds=12, round_trip=0.1), Case(4, rounds=12, round_trip=0.1, keys="late")],
    "sites": [Case(sites, rounds=5, processes=2) for sites in (25, 50, 100)],
    "parameters": [Case(16, 1_000_000, rounds=5, processes=2), Case(16, 11_000_000, rounds=3, processes=2)],
}


def measure(case: Case) -> Result:
    with tempfile.TemporaryDirectory(prefix="fedveil-") as temporary, ExitStack() as stack:
        folder, address = Path(temporary), free_address()
        job = _job(case)
        assert isinstance(job.task, TaxiSpec)
        write_trips(folder / "trips.parquet", generate_city(job.task, seed=1)["generated-1"])
        dataset = {"task": "taxi", "path": "../trips.parquet", "timezone": "UTC", **TRIAL_CAP}
        sites = {f"site-{n:03}": NewSite(folder / f"site-{n:03}", dataset, policy=_POLICY) for n in range(case.sites)}
        provision(folder, sites, address, metrics_port=None)
        settings, shared_by = [site.folder / "site.toml" for site in sites.values()], case.processes or case.sites
        if case.round_trip:
            relay = stack.enter_context(slow_link(address, case.round_trip))
            for path in settings:
                path.write_text(path.read_text().replace(address, relay))

        groups = [[folder / "server/server.toml"], *(settings[first::shared_by] for first in range(shared_by))]
        members = [_start(case, paths, stack) for paths in groups]
        control, deadline = ControlClient(folder / "server/server.toml"), time.monotonic() + _WAIT_SECONDS
        job_id = ""
        while not job_id or (status := control.show(job_id)).rounds_done < case.rounds:
            if time.monotonic() > deadline or any(member.poll() is not None for member in members):
                sys.exit(f"{case} did not finish:\n{groups[0][0].with_suffix('.log').read_text()[-2000:]}")
            time.sleep(0.2)
            with suppress(ServerNotRunning):
                job_id = job_id or ("" if control.overview().sites_offline else control.submit(job).id)
        assert set(status.sites_per_round) == {case.sites}, "a site was missing from a round"
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{members[0].pid}/status").read_text())
        assert peak
        # The server notes its totals as it accepts each round.
        totals = re.findall(r"^bytes (\d+) (\d+)$", groups[0][0].with_suffix(".log").read_text(), re.MULTILINE)
    up, down = ((int(last) - int(before)) / case.sites for before, last in zip(*totals[-2:], strict=True))
    seconds = statistics.median(status.seconds_per_round[1:])
    return Result(seconds, up, down, int(peak[1]) * 1024 / 1e6)


def _job(case: Case) -> Job:
    table = {
        "name": "benchmark",
        "privacy": {"epsilon": 3.0, "delta": 1e-6},
        # It is stopped long before its end, since this model cannot be evaluated.
        "training": {"rounds": 1000},
        "federation": {"reply_seconds": 600.0, "min_sites": case.sites},
        "task": _TASK,
    }
    return config.check(Job, table, "The benchmark's job")


def _start(case: Case, settings: list[Path], stack: ExitStack) -> subprocess.Popen[bytes]:
    command = [sys.executable, Path(__file__).with_name("idle_member.py"), str(case.parameters), case.keys, *settings]
    log = stack.enter_context(settings[0].with_suffix(".log").open("wb"))
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    # A member ends when its input is closed.
    member = subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment)
    return stack.enter_context(member)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"Of {', '.join(GROUPS)} and flower. All by default.")
    chosen, results = parser.parse_args().groups or [*GROUPS, "flower"], {}
    print("SITES  PROCESSES  PARAMETERS  ROUND TRIP  KEYS   SECONDS  KB UP, A SITE  KB DOWN  SERVER MB")
    for case in (case for group in chosen for case in GROUPS.get(group, [])):
        result = results[case] = measure(case)
        print(
            f"{case.sites:5}{case.processes or case.sites:11}{case.parameters:12,}{1000 * case.round_trip:9.0f} ms"
            f"  {case.keys:5}{result.seconds:9.3f}{result.bytes_up / 1000:15,.0f}{result.bytes_down / 1000:9,.0f}"
            f"{result.server_megabytes:11,.0f}",
            flush=True,
        )
    if "flower" in chosen:
        case = Case(4)
        ours, theirs = (results.get(case) or measure(case)).seconds, time_flowers_rounds(case.sites, case.parameters)
        print(f"Stock Flower with SecAgg+, 4 sites: {theirs:.1f} s a round. Ours is {theirs / ours:.0f} times as fast.")


if __name__ == "__main__":
    main()
