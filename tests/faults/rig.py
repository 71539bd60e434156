"""A real server and four real daemons running one job, for faults to be done to."""

import json
import os
import resource
import sqlite3
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from fedveil.learning.weights import get_weights
from fedveil.models.file import load_model
from fedveil_cli.control_client import ControlClient, ServerNotRunning
from fedveil_client.ledger.audit_log import AuditLog
from fedveil_client.ledger.history import History
from support.commands import wait_until
from support.federation import SITES, provision_four
from support.jobs import small_job

SERVER = "server"
MEMBERS = [SERVER, *SITES]
_SMALL_DISK = "96m"


class Rig(ExitStack):
    """With a `network`, which needs root, each member also keeps its state on a small disk of its own."""

    def __init__(self, folder, network=None):
        super().__init__()
        self.folder, self.network = folder, network
        self.processes, self.records, self._readers = {}, defaultdict(list), []
        self.seconds = defaultdict(list)
        """What was timed, by name."""
        self.spoilt = 0
        self._rounds_seen = 0

    def begin(self, rounds, *, allowed=1):
        provision_four(self.folder, address=self.network and f"{self.network.hosts[SERVER]}:9092")
        (self.folder / "server/state").mkdir()
        self.control = ControlClient(self.folder / "server/server.toml")
        self._allow(allowed)
        for name in MEMBERS:
            if self.network:
                self._mount_small_disk(self.folder / name / "state")
            self.start(name)
        self.callback(self._stop_all)
        wait_until(lambda: self.online() == set(SITES))
        deadlines = {"reply_seconds": 3.0, "work_seconds": 4.0, "gather_seconds": 60.0}
        self.job = small_job(training={"rounds": rounds, "steps_per_round": 1, "retries": rounds}, federation=deadlines)
        self.id = self.control.submit(self.job).id
        wait_until(lambda: self.status().rounds_done)

    def start(self, name):
        role, (reading, writing) = "server" if name == SERVER else "site", os.pipe()
        command = [sys.executable, "-P", Path(__file__).with_name("member.py"), self.folder / name, str(writing)]
        command += [role, "run", "--config", self.folder / name / f"{role}.toml", "--stop-with-parent"]
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [*(self.network.within(name) if self.network else []), *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[writing],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        os.close(writing)
        self._readers.append(threading.Thread(target=self._read_record, args=(name, reading), daemon=True))
        self._readers[-1].start()

    def ended(self, name):
        """Waits for the process's end, and returns its status."""
        self.processes[name].wait(120)
        self.processes[name].stdin.close()
        return self.processes[name].returncode

    def kill(self, name):
        self.processes[name].kill()
        self.ended(name)

    def spring(self, name, place, act):
        """Lets rounds through until the trap has gone off."""
        before = len(self._recorded(name, "sprung"))
        _write(self.folder / name / "trap", f"{place} {act}")
        self.run_until(lambda: len(self._recorded(name, "sprung")) > before)

    def run_until(self, condition):
        """Lets one more round through every so often."""
        deadline, step_at = time.monotonic() + 180, 0
        while not condition():
            assert time.monotonic() < deadline, f"it never came true; the logs are in {self.folder}"
            if time.monotonic() > step_at and (status := self.status()):
                assert status.state == "running", status.detail
                self._allow(min(status.rounds_done + 1, status.rounds_planned - 1))
                step_at = time.monotonic() + 0.3
            time.sleep(0.03)

    def round_with(self, *sites, without=()):
        """Until a new round is accepted that has those sites in it, and lacks the others."""
        first = len(self.accepted())

        def has_come():
            return any(set(sites) <= set(each) - set(without) == set(each) for each in self.accepted()[first:])

        self.run_until(has_come)

    def accepted(self):
        """The sites in each accepted round. Read beside the server, and so also while it is down."""
        with closing(sqlite3.connect(self.folder / "server/state/server.sqlite", timeout=60)) as database:
            rows = database.execute("SELECT round, sites FROM rounds ORDER BY round").fetchall()
        assert [number for number, _ in rows] == list(range(1, len(rows) + 1))
        assert len(rows) >= self._rounds_seen, "an accepted round was lost"
        self._rounds_seen = len(rows)
        return [json.loads(sites) for _, sites in rows]

    def status(self):
        with suppress(ServerNotRunning):
            return self.control.show(self.id)

    def online(self):
        with suppress(ServerNotRunning):
            return set(self.control.overview().sites_online)
        return set()

    def logged(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    @contextmanager
    def timing(self, what):
        started = time.monotonic()
        yield
        self.seconds[what].append(time.monotonic() - started)

    @contextmanager
    def disk_full(self, name):
        """Without root, a limit on the size of files stands in: every write fails as it does past a quota."""
        if self.network:
            ballast = self.folder / name / "state/ballast"
            with suppress(OSError), ballast.open("wb", buffering=0) as file:
                while True:
                    file.write(bytes(4096))
            yield
            ballast.unlink()
        else:
            process, unlimited = self.processes[name].pid, resource.RLIM_INFINITY
            resource.prlimit(process, resource.RLIMIT_FSIZE, (0, unlimited))
            yield
            resource.prlimit(process, resource.RLIMIT_FSIZE, (unlimited, unlimited))

    def finish(self):
        self._allow(self.job.training.rounds)

    def check_outcome(self):
        """The job finished, its model is FedAvg of each accepted round once, and no ledger is below what was sent."""
        status = wait_until(
            lambda: (now := self.status()) and now.state != "running" and not now.undelivered and now, 900
        )
        assert (status.state, status.rounds_done) == ("finished", self.job.training.rounds), status.detail
        accepted, final = self.accepted(), get_weights(load_model(Path(status.model_path)))
        self._stop_all()
        self._check_rounds(accepted, final)
        unknown = 0
        for site in SITES:
            state = self.folder / site / "state"
            assert get_weights(load_model(state / f"models/{self.id}.safetensors")).tobytes() == final.tobytes()
            received = [each for each in self._recorded(SERVER, "received") if each["site"] == site]
            logged = {entry.detail["sha256"] for entry in AuditLog(state).read_new() if entry.kind == "send"}
            unknown += sum(each["sha256"] not in logged for each in received)
            account = History.read(state).jobs[self.id]
            assert account.charges["round"] >= len(self._recorded(site, "update"))
            assert account.charges["round"] >= sum(each["is_training"] for each in received)
            assert account.ended and account.epsilon_charged <= self.job.privacy.epsilon
        assert unknown <= self.spoilt, "the server holds a vector that no ledger knows of"

    def _check_rounds(self, accepted, final):
        opened = defaultdict(list)
        for each in self._recorded(SERVER, "opened"):
            opened[each["round"]].append(each)
        updates = {(site, each["attempt"]): each for site in SITES for each in self._recorded(site, "update")}
        for number, sites in enumerate(accepted, start=1):
            last = max(opened[number], key=lambda each: each["attempt"])
            assert all(each["weights"] == last["weights"] for each in opened[number])
            sent = [updates[site, last["attempt"]] for site in sites]
            step = np.average([each["update"] for each in sent], 0, [each["weight"] for each in sent])
            following = opened[number + 1][0]["weights"] if number < len(accepted) else final
            np.testing.assert_allclose(following, last["weights"] + step, rtol=0, atol=3e-6)

    def _recorded(self, name, kind):
        return self.records[name, kind]

    def _read_record(self, name, descriptor):
        with os.fdopen(descriptor) as lines:
            for line in lines:
                # A killed process may leave half a line, of something that it had not yet sent.
                if line.endswith("\n"):
                    entry = json.loads(line)
                    self.records[name, entry["kind"]].append(entry)

    def _allow(self, rounds):
        _write(self.folder / "server/allowed", str(rounds))

    def _mount_small_disk(self, state):
        files = {path: path.read_bytes() for path in state.iterdir()}
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={_SMALL_DISK}", "fedveil", state], check=True)
        self.callback(subprocess.run, ["umount", "--lazy", state], check=True)
        for path, content in files.items():
            path.write_bytes(content)

    def _stop_all(self):
        for name in self.processes:
            self.kill(name)
        for reader in self._readers:
            reader.join()


def _write(path, text):
    path.with_suffix(".draft").write_text(text)
    path.with_suffix(".draft").replace(path)
