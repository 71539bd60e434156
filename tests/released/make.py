"""Has commit 10fe89b, the first release, write federation.tar.xz and expected.json.

    python tests/released/make.py CHECKOUT_OF_10fe89b

The two files are a record of that release. Never make them again to get a test to pass, and never with later code.
Keys and noise are random, so each run gives other bytes.

Every key in the archive is a throwaway that guards nothing, and every trip and patient is generated.

The release runs as it is, with one exception: what its authority signs is valid for a century, and its certificates
from ten years before. A real authority ends after ten years, and the tests must outlast that.
"""

import json
import lzma
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

HERE = Path(__file__).parent
SITES = ("north", "south", "east")

COMMAND = """
from datetime import timedelta
from fedveil.identity import authority
authority._AUTHORITY_LIFE = authority.MEMBER_LIFE = timedelta(days=36_500)
authority.Authority.__init__.__defaults__ = (authority.MEMBER_LIFE,)
authority.CLOCK_SKEW = timedelta(days=3650)
from fedveil_cli.main import main
main()
"""

GENERATE = """
import sys
from pathlib import Path
from fedveil.job import Job
from fedveil.tasks.nephropathy.simulated import write_cohort
from fedveil.tasks.taxi.generated import generate_city

hospitals = {"simulated-referral": 110, "simulated-community": 40, "simulated-rural": 40}
city = generate_city(Job.from_file(Path("jobs/taxi.toml")).task, 1)
for site, trips, (hospital, patients) in zip(sys.argv[1:], city.values(), hospitals.items()):
    write_cohort(Path(site), patients, 0, [hospital])
    rows = sorted(f"{t},{y:.3f},{x:.3f}\\n" for t, y, x in zip(trips.times.astype("M8[m]"), trips.lat, trips.lon))
    Path(site, "trips.csv").write_text("pickup_time,pickup_lat,pickup_lon\\n" + "".join(rows[::6]))
"""

PREDICT = """
import dataclasses, json, fedveil
taxi, kidneys = fedveil.load_model("models/taxi"), fedveil.load_model("models/kidneys")
reading = {name: {"path": f"north/simulated-{name}.csv"} for name in ("labs", "notes", "fundus", "histology")}
answers = {
    "taxi": (taxi, taxi.predict("north/trips.csv", time="2024-01-29T00:00")),
    "kidneys": (kidneys, kidneys.predict("north/simulated-patients.csv", reading=reading)),
}
figures = {
    name: {
        "name": model.name,
        "task": model.task,
        "metrics": dict(model.metrics),
        "guarantee": model.guarantee.jobs,
        "answers": answer.cells if name == "taxi" else answer.patients[:8],
    }
    for name, (model, answer) in answers.items()
}
print(json.dumps(figures, default=lambda each: vars(each) if dataclasses.is_dataclass(each) else str(each)))
"""

TAXI_JOB = """\
version = 1
name = "{name}"

[privacy]
{privacy}

[training]
rounds = {rounds}
steps_per_round = 10
learning_rate = 0.02
retries = 2

[federation]
gather_seconds = 1

[personalisation]
steps = 40

[task]
kind = "taxi"
area = {{ south = 30.0, west = -40.0, north = 30.035, east = -39.96 }}
timezone = "UTC"
start = 2024-01-01
end = 2024-01-29
hidden = [{width}]
"""

KIDNEY_JOB = """\
version = 1
name = "kidneys"

[privacy]
epsilon = 4.0
delta = 1e-6

[training]
rounds = 2
steps_per_round = 3
sample_rate = 0.15
clip = 2.0
learning_rate = 0.035

[federation]
gather_seconds = 1

[personalisation]
steps = 10

[task]
kind = "nephropathy"
cohorts = ["2010..2017"]
outputs = ["detection", "progression"]
features = ["age", "sex", "diabetes_duration", "hba1c", "sbp", "bmi", "insulin", "bun"]
width = 4
fusion = 6
evaluation_share = 0.4
series = { features = ["bun"], steps = 8, width = 4 }
text = { buckets = 32, width = 2 }
fundus = { encoder = "cnn", size = 16, channels = [4], width = 2, most = 1 }
histology = { encoder = "cnn", size = 16, channels = [4], width = 2, most = 1 }
"""

HOSPITAL = """
[datasets.nephropathy]
task = "nephropathy"
path = "simulated-patients.csv"
epsilon_cap = 30.0
delta = 1e-6
labs = { path = "simulated-labs.csv" }
notes = { path = "simulated-notes.csv" }
fundus = { path = "simulated-fundus.csv" }
histology = { path = "simulated-histology.csv" }
"""

NOTICE = "Every key here is a throwaway for tests, and guards nothing. Every trip and patient is generated.\n"


class Release:
    """Runs the release's code within one folder."""

    def __init__(self, checkout, folder):
        self.checkout, self.folder = checkout, folder
        path = os.pathsep.join(str(checkout / part) for part in ("shared", "server", "client", "cli"))
        self.environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}

    def python(self, code, *arguments, member="", check=True):
        command = [sys.executable, "-c", code, *arguments]
        done = subprocess.run(command, cwd=self.folder / member, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0 or not check, f"{arguments}: {done.stdout}{done.stderr}"
        return done.stdout

    def run(self, member, command, check=True):
        print(f"{member}: fedveil {command}", flush=True)
        return self.python(COMMAND, *command.split(), member=member, check=check)

    def start(self, stack, member):
        role = ["server", "run", "--metrics", free_address()] if member == "server" else ["site", "run"]
        process = subprocess.Popen(
            [sys.executable, "-c", COMMAND, *role], cwd=self.folder / member, env=self.environment
        )
        stack.callback(process.wait)
        stack.callback(process.terminate)
        return process

    def start_server(self, stack):
        server = self.start(stack, "server")
        wait_until(lambda: self.run("server", "job list --json", check=False))
        return server

    def submit(self, name, options=""):
        return self.run("server", f"job submit ../jobs/{name}.toml {options}").strip()

    def approve(self, job):
        wait_until(lambda: self.run("south", f"site approve {job}", check=False))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def write_inputs(release):
    jobs, noised = release.folder / "jobs", "epsilon = 3.0\ndelta = 1e-6"
    (jobs / "catalogues").mkdir(parents=True)
    (release.folder / "README").write_text(NOTICE)
    for name, privacy, rounds, width in (
        ("taxi", noised, 3, 8),
        ("wider", noised, 2, 12),
        ("unnoised", "noise = false", 2, 8),
        ("interrupted", noised, 6, 8),
    ):
        (jobs / f"{name}.toml").write_text(TAXI_JOB.format(name=name, privacy=privacy, rounds=rounds, width=width))
    (jobs / "kidneys.toml").write_text(KIDNEY_JOB)
    for name in ("abu-dhabi.toml", "catalogues/abu-dhabi.toml"):
        shutil.copy(release.checkout / "examples" / name, jobs / name)
    release.python(GENERATE, *SITES)


def enrol(release, address):
    """The newcomer has not taken its answer yet, and nobody has answered the applicant."""
    release.run("", f"federation init --server {address}")
    for site in (*SITES, "newcomer", "applicant"):
        (release.folder / site).mkdir(exist_ok=True)
        release.run(site, f"site init --name {site} --data trips.csv --timezone UTC --epsilon-cap 30")
    for site in ("newcomer", *SITES):
        release.run("", f"federation admit {site}/request.pem --offline --out {site}/answer.json")
    for name in ("roster.json", "issued.pem"):
        shutil.copy(release.folder / "authority" / name, release.folder / "server/credentials")
    for site in SITES:
        release.run(site, "site join answer.json")
        settings = release.folder / site / "site.toml"
        text = settings.read_text() + HOSPITAL
        if site == "south":
            text = text.replace("require_approval = false", "require_approval = true")
        if site == "east":
            text += "\n" + release.run(site, "site peers")
        settings.write_text(text)
    release.run("applicant", "site recover --yes")


def train(release):
    """Three jobs finish, the sites decline one, and the server is stopped in the middle of the last."""
    jobs = {}
    with ExitStack() as stack:
        server = release.start_server(stack)
        for site in SITES:
            release.start(stack, site)
        for name in ("taxi", "wider", "kidneys"):
            jobs[name] = release.submit(name)
            release.approve(jobs[name])
            release.run("server", f"job show {jobs[name]} --watch")
        jobs["unnoised"] = release.submit("unnoised")
        release.run("server", f"job show {jobs['unnoised']} --watch", check=False)
        release.run("server", f"job export {jobs['taxi']} --out ../models/taxi")
        release.run("north", f"site model export {jobs['kidneys']} --out ../models/kidneys")
        jobs["interrupted"] = release.submit("interrupted", "--from-model ../models/taxi")
        release.approve(jobs["interrupted"])
        checkpoints = release.folder / "server/state/checkpoints" / jobs["interrupted"]
        wait_until(lambda: any(checkpoints.glob("round-[2-4].safetensors")))
        server.terminate()
        server.wait()
    assert any(checkpoints.glob("*.safetensors")), "the last job ended too soon"
    return jobs


def serve(release, jobs):
    """North's operator overrules the shelf. It is left with forecasts that are scored, and one that is not yet."""
    export = release.folder / "north/trips.csv"
    header, *trips = export.read_text().splitlines(keepends=True)

    def forecast_at(moment):
        export.write_text("".join([header, *(trip for trip in trips if trip < moment)]))
        release.run("north", f"taxi forecast --time {moment}")

    forecast_at("2024-01-24T08:00")
    models = json.loads(release.run("north", "site model list --json"))["models"]
    (passed_over,) = {jobs["taxi"], jobs["wider"]} - {model["id"] for model in models if model["serving"]}
    release.run("north", f"site model use {passed_over}")
    forecast_at("2024-01-25T08:00")
    forecast_at("2024-01-26T17:00")
    export.write_text("".join([header, *trips]))
    release.run("north", "nephropathy predict --patient s3-000001")


def pack(folder, archive):
    """Files keep their times, by which a site orders its models and dates its export."""

    def anonymous(entry):
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        return entry

    with tarfile.open(archive, "w:xz", preset=9 | lzma.PRESET_EXTREME) as tar:
        for path in sorted(filter(Path.is_file, folder.rglob("*")), key=lambda path: (path.suffix, path)):
            tar.add(path, path.relative_to(folder), filter=anonymous)


def read_figures(release, jobs):
    """What the release says of its own files, by member and command."""
    questions = [
        ("", "federation list --json"),
        *((site, "site budget --json") for site in (*SITES, "applicant")),
        ("north", "site model list --json"),
        ("north", "taxi forecast --time 2024-01-29T00:00 --json"),
        ("north", "nephropathy predict --patient s3-000001 --json"),
        ("north", "site check simulated-patients.csv --catalogue ../jobs/catalogues/abu-dhabi.toml --json"),
    ]
    figures = {f"{member}: {command}": json.loads(release.run(member, command)) for member, command in questions}
    figures["north's models after that forecast"] = json.loads(release.run("north", "site model list --json"))
    figures["heads"] = {site: release.run(site, "site verify").split()[-1] for site in (*SITES, "applicant")}
    figures["load_model"] = json.loads(release.python(PREDICT))
    with ExitStack() as stack:
        release.start_server(stack)
        for name, job in jobs.items():
            figures[f"job {name}"] = json.loads(release.run("server", f"job show {job} --json"))
    return json.loads(json.dumps(figures).replace(f"{release.folder}/", ""))


def main(checkout):
    archive, address = HERE / "federation.tar.xz", free_address()
    with tempfile.TemporaryDirectory() as folder:
        release = Release(checkout, Path(folder))
        write_inputs(release)
        enrol(release, address)
        jobs = train(release)
        serve(release, jobs)
        pack(release.folder, archive)
        figures = {"address": address, "jobs": jobs, **read_figures(release, jobs)}
    (HERE / "expected.json").write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
