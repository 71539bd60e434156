"""One site or job must not stall the rest. Each stall here would last an hour, so no test measures a time."""

import re

import pytest

from fedveil_client.ledger.history import History
from support.commands import wait_until
from support.federation import SITES, refusals_in
from support.jobs import small_job
from support.models import command
from support.processes import Processes
from support.running import Running

ALL_FOUR = {"min_sites": 4}
CHEAP = {"epsilon": 1.0}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Processes() as processes:
        yield Running(tmp_path_factory.mktemp("f"), processes)


def charges(running, site, job_id):
    job = History.read(running.folder / site / "state").jobs.get(job_id)
    return job.charges if job else {}


def test_sites_leave_a_long_round_when_it_is_declined_or_cancelled(running):
    training = {"rounds": 1, "steps_per_round": 10_000, "sample_rate": 0.5}
    long = small_job(privacy=CHEAP, training=training, task={"hidden": [512] * 3}, federation=ALL_FOUR)
    job_id = running.control.submit(long).id
    wait_until(lambda: all(charges(running, site, job_id).get("round") for site in SITES))
    command("site", "approve", job_id, "--decline", "--config", running.folder / "a/site.toml")
    wait_until(lambda: refusals_in(running.folder / "a/state") == ["DECLINED_BY_OPERATOR"])
    running.control.cancel(job_id)
    following = running.control.submit(small_job(privacy=CHEAP, federation=ALL_FOUR)).id
    running.wait_for(following, lambda status: status.state == "finished")
    assert [refusals_in(running.folder / site / "state") for site in "bcd"] == [["REQUEST_WITHDRAWN"]] * 3


def test_a_job_neither_starts_late_nor_pauses_for_a_site_that_is_still_reading(running):
    settings = running.folder / "d/site.toml"
    settings.write_text(re.sub(r"reading_seconds = .*", "reading_seconds = 3600", settings.read_text()))
    federation = {"gather_seconds": 1, "work_seconds": 3600}
    job = small_job(privacy=CHEAP, training={"rounds": 10_000, "steps_per_round": 1}, federation=federation)
    job_id = running.control.submit(job).id

    def goes_on_while_it_reads():
        wait_until(lambda: f"Reading taxi for job {job_id}" in (running.folder / "d.log").read_text())
        before = running.control.show(job_id).rounds_done
        status = running.wait_for(job_id, lambda status: status.rounds_done > before + 1)
        assert (list(status.getting_ready), set(status.sites_per_round)) == (["d"], {3})
        assert "still getting ready: d\n" in running.job("show", job_id)
        assert "Still getting ready" in running.get(f"/jobs/{job_id}")

    goes_on_while_it_reads()
    # It now joins in the middle of the job, as a site with a broken file does each time that it tries again.
    running.kill("d")
    running.wait_for(job_id, lambda status: not status.getting_ready)
    running.start("d")
    goes_on_while_it_reads()
    assert "round" not in charges(running, "d", job_id)
