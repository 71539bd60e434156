"""A daemon takes up its changed settings file between releases."""

import shutil

import pytest
import tomli_w
import torch

from fedveil import config
from fedveil.privacy import timing
from fedveil.wire import site_pb2
from fedveil.wire.site_pb2 import Join, Request
from fedveil_client.daemon.handler import SiteHandler
from fedveil_client.daemon.metrics import SiteMetrics
from fedveil_client.ledger.audit_log import AuditLog
from fedveil_client.settings import SiteSettings
from support.federation import credentials_of
from support.jobs import small_job


class Site:
    def __init__(self, federation):
        self.federation, self.folder = federation, federation.folder / "a"
        self.file = self.folder / "site.toml"
        self.table, settings = config.read_toml(self.file), config.load(SiteSettings, self.file)
        self.handler = SiteHandler(settings, credentials_of(self.folder), torch.device("cpu"), SiteMetrics())
        federation.handlers["a"] = self.handler

    def save(self, policy=None, taxi=None, more=None, **keys):
        first = self.table["datasets"]["taxi"]
        datasets = {"taxi": first | (taxi or {})} | ({"more": first | more} if more else {})
        table = self.table | keys | {"policy": self.table["policy"] | (policy or {}), "datasets": datasets}
        self.file.write_text(tomli_w.dumps(table))

    def run_while(self, change):
        """Makes the change as the second round opens. Returns the job, and how many rounds the site paid for."""

        def on_request(site, request):
            if site == "a" and request.open.round == 2 and request.open.purpose == site_pb2.TRAINING:
                change()
            return request

        self.federation.on_request = on_request
        record = self.federation.run(small_job())
        return record, self.federation.history_of("a").jobs[record.id].charges["round"]

    def offer(self, **keys):
        return self.federation.ask("a", Request(join=Join(job_id="0000000a", job_json=small_job(**keys).to_json())))

    def recorded(self):
        return [entry.detail for entry in AuditLog(self.folder / "state").read_new() if entry.kind == "settings"]


@pytest.fixture
def site(federation):
    return Site(federation)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"taxi": {"epsilon_cap": 2.0}}, site_pb2.CAP_EXCEEDED),
        ({"policy": {"tasks": []}}, site_pb2.TASK_NOT_ALLOWED),
        ({"policy": {"pinned_peers": {}}}, site_pb2.PEER_NOT_PINNED),
    ],
    ids=range(3),
)
def test_a_tightened_setting_stops_a_running_job_before_its_next_release(site, change, code):
    record, rounds = site.run_while(lambda: site.save(**change))
    assert (rounds, site.federation.store.declined(record.id)) == (1, {"a": code})
    assert len(site.recorded()) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"policy": {"min_cohrt": 5}}, "policy.min_cohrt: there is no such key"),
        ({"taxi": {"timezone": "Asia/Tokyo", "epsilon_cap": 2.0}}, "timezone: set it back"),
        ({"threads": 3}, "only when the daemon starts again: threads"),
    ],
    ids=range(3),
)
def test_what_cannot_be_taken_up_is_said_once_and_changes_nothing(site, caplog, change, message):
    _, rounds = site.run_while(lambda: site.save(**change))
    assert (rounds, len(site.recorded()), caplog.text.count(message)) == (2, 1, 1)
    assert message in site.handler.why_settings_differ()
    site.save()
    site.handler.refresh_settings()
    assert not site.handler.why_settings_differ()


def test_a_new_data_set_is_offered_once_its_export_is_there_and_takes_its_declared_time(site, monkeypatch):
    waits = []
    monkeypatch.setattr(timing, "sleep", waits.append)
    site.save(more={"path": "more.parquet", "reading_seconds": 7.0})
    assert site.offer(dataset="more").refusal == site.offer(dataset="more").refusal == site_pb2.DATASET_UNKNOWN
    assert "more.parquet" in site.handler.why_settings_differ()
    shutil.copy(site.folder / "trips.parquet", site.folder / "more.parquet")
    assert site.offer(dataset="more").HasField("joined")
    assert waits == [7, 7]
    assert list(site.recorded()[-1]["datasets"]) == ["taxi", "more"]
