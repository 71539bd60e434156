"""A site with several data sets, and one whose tasks are not the job's."""

import json
import shutil
from datetime import UTC, datetime

import pytest

from fedveil import config
from fedveil.errors import FedveilError
from fedveil.job.planning import plan_for
from fedveil.job.recurrence import next_run
from fedveil.plugin import discovery
from fedveil.privacy.sensitivity import ALL_DATES, Partitions
from fedveil.wire import site_pb2
from fedveil.wire.site_pb2 import Finish, Join, Request
from fedveil_client import workspaces
from fedveil_client.daemon.policy import check_job
from fedveil_client.refusal import Refused
from fedveil_client.settings import Policy
from support.jobs import small_job
from support.models import command
from support.scripted_server import model


class Site:
    def __init__(self, federation):
        self.federation, self.folder, self.offers = federation, federation.folder / "a", 0
        shutil.copy(self.folder / "trips.parquet", self.folder / "more.parquet")
        self.first = config.read_toml(self.folder / "site.toml")["datasets"]["taxi"]

    def restart(self, first=None, **second):
        also = {"more": self.first | {"path": "more.parquet"} | second}
        self.federation.restart_site("a", dataset=first, also=also)

    def offer(self, job, job_id=None):
        """The data set that the job is admitted to, or the code of the refusal."""
        self.offers += 1
        job_id = job_id or f"{self.offers:08}"
        reply = self.federation.ask("a", Request(join=Join(job_id=job_id, job_json=job.to_json())))
        return reply.refusal or self.federation.history_of("a").jobs[job_id].terms.dataset

    def command(self, *arguments):
        return command("site", *arguments, "--config", self.folder / "site.toml")


@pytest.fixture
def site(federation):
    return Site(federation)


def test_a_job_names_one_of_several_data_sets(site, caplog):
    site.restart()
    assert site.offer(small_job(dataset="more")) == "more"
    assert site.offer(small_job(dataset="less")) == site_pb2.DATASET_UNKNOWN
    assert site.offer(small_job()) == site_pb2.DATASET_NOT_NAMED
    assert 'add dataset = "NAME" to the job; the data sets for the task taxi are: taxi, more' in caplog.text


def test_a_second_data_set_strands_neither_a_running_job_nor_its_later_runs(site):
    weekly = small_job(recur={"every": "week"})
    assert site.offer(weekly, "0000000a") == "taxi"
    site.restart()
    assert site.offer(weekly, "0000000a") == site.offer(next_run(weekly)) == "taxi"


def test_a_shared_budget_is_shown_for_both_data_sets(site):
    site.federation.run(small_job())
    site.restart(budget="taxi")
    shown = json.loads(site.command("budget", "--json"))["datasets"]
    assert shown["more"]["spent"] == shown["taxi"]["spent"] > 0
    assert (shown["more"]["shared_with"], shown["more"]["periods"]) == (["taxi"], [])
    registry = site.federation.handlers["a"]._metrics.registry
    assert registry.get_sample_value("fedveil_site_epsilon_spent", {"dataset": "more"}) == shown["more"]["spent"]
    site.command("report", "--out", site.folder / "report.html")
    assert "Nothing has been released" not in (site.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": "trips.parquet"}, "taxi reads that export too"),
        ({"path": "link.parquet"}, "taxi reads that export too"),
        ({"path": "."}, "taxi reads that export too"),
        ({"budget": "taxis"}, "no other data set has the budget 'taxis'"),
        ({"budget": "taxi", "epsilon_cap": 11.0}, "the same epsilon_cap"),
    ],
    ids=range(5),
)
def test_settings_that_would_give_a_second_budget_by_mistake_are_refused(site, keys, message):
    (site.folder / "link.parquet").hardlink_to(site.folder / "trips.parquet")
    with pytest.raises(FedveilError, match=message):
        site.restart(**keys)


@pytest.mark.parametrize(("before", "after"), [({"budget": "taxi"}, {}), ({}, {"budget": "taxi"})])
def test_a_data_set_neither_joins_nor_leaves_a_budget_once_a_job_is_on_it(site, before, after):
    site.restart(**after)
    site.restart(**before)
    assert site.offer(small_job(dataset="more")) == "more"
    with pytest.raises(FedveilError, match=r"datasets\.more\.budget: .*cannot change its budget"):
        site.restart(**after)


def test_a_retired_data_set_still_counts_against_its_budget(site):
    site.federation.restart_site("a", dataset={"epsilon_cap": 3.5})
    site.federation.run(small_job())
    successor = site.first | {"path": "more.parquet", "budget": "taxi", "epsilon_cap": 3.5}
    site.federation.restart_site("a", datasets={"more": successor}, retired_datasets=["taxi"])
    assert site.offer(small_job(task={"start": "2025-01-01", "end": "2025-01-15"})) == site_pb2.CAP_EXCEEDED


def test_the_released_folder_stays_with_the_data_set_that_was_charged(tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/register").touch()

    def folders(*names):
        return [workspaces.folder_of(tmp_path, "task", name, is_alone=len(names) == 1) for name in names]

    assert folders("old") == [tmp_path / "task"]
    with pytest.raises(FedveilError, match="Write the right name"):
        workspaces.assign(tmp_path, "task", ["new", "old"], {"new", "old"})
    workspaces.assign(tmp_path, "task", ["../new", "old"], {"old"})
    found = folders("../new", "old", "./new")
    assert (found[1], len(set(found)), {each.parent for each in found}) == (tmp_path / "task", 3, {tmp_path})
    workspaces.assign(tmp_path, "task", ["../new"], {"old"})
    assert folders("../new") == found[:1]


def test_only_a_job_on_all_dates_may_reach_days_to_come():
    job, now = small_job(), datetime.now(UTC)
    check_job(Policy(), job.task.build(), plan_for(job), Partitions((ALL_DATES,), (), (ALL_DATES,)), now)
    mixed = Partitions(job.task.partitions().training, (), (ALL_DATES,))
    with pytest.raises(Refused, match="every day before"):
        check_job(Policy(), job.task.build(), plan_for(job), mixed, now)


def test_a_job_for_another_version_of_the_task_is_refused_by_site_and_server(site):
    job = small_job(task={"version": "2"})
    assert site.offer(job) == site_pb2.TASK_VERSION_DIFFERS
    with pytest.raises(FedveilError, match="pins version 2 of taxi, and the server has 1"):
        site.federation.queue.submit(job)


def test_the_ledger_opens_after_its_task_is_uninstalled(site, monkeypatch):
    job = small_job(recur={"every": "week"})
    site.federation.restart_site("a", policy={"require_approval": True})
    site.offer(job, "0000000a")
    site.command("approve", "0000000a", "--series")
    site.offer(job, "0000000a")
    before = site.command("budget")
    monkeypatch.delitem(discovery.installed(), "taxi")
    assert site.offer(job) == site_pb2.TASK_NOT_ALLOWED
    assert site.command("budget") == before
    assert "task taxi" in site.command("approve", "0000000a", "--show")
    site.command("approve", "0000000a", "--withdraw")
    site.command("report", "--out", site.folder / "report.html")
    assert site.federation.ask("a", Request(finish=Finish(job_id="0000000a", model=model()))).HasField("finished")


@pytest.mark.parametrize("order", [("more", "taxi"), ("taxi", "more")])
def test_a_path_cannot_widen_over_the_export_of_another_budget(site, order):
    for name in ("x", "y"):
        (site.folder / "exports" / name).mkdir(parents=True)
        shutil.copy(site.folder / "trips.parquet", site.folder / "exports" / name)

    def restart(**paths):
        site.federation.restart_site("a", datasets={name: site.first | {"path": paths[name]} for name in order})

    site.federation.restart_site("a", datasets={"taxi": site.first | {"path": "exports/x"}})
    site.federation.run(small_job())
    with pytest.raises(FedveilError, match="must not have two budgets"):
        restart(taxi="exports", more="exports/y")


def test_a_charged_link_cannot_be_moved_onto_the_export_of_another_budget(site):
    (link := site.folder / "current.parquet").symlink_to("more.parquet")
    site.restart(path=link.name)
    for dataset in ("taxi", "more"):
        assert site.offer(small_job(dataset=dataset)) == dataset
        site.federation.handlers["a"]._ledger.charge(f"{site.offers:08}", "round")
    link.unlink()
    link.symlink_to("trips.parquet")
    with pytest.raises(FedveilError, match="must not get a second one"):
        site.restart(path=link.name)
