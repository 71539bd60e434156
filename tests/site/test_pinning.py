"""After a charge, no setting can move a record to another budget, and the others can still be corrected."""

import re

import pytest

from fedveil import config
from fedveil.errors import FedveilError
from fedveil_client.daemon.live_settings import LiveSettings
from fedveil_client.ledger.ledger import Ledger
from fedveil_client.ledger.terms import ROUND
from fedveil_client.settings import SiteSettings
from fedveil_tasks.nephropathy.catalogue import DEFAULT_CATALOGUE, read_catalogue
from fedveil_tasks.taxi.reading.export import read_trips
from support.ledgers import CAP, terms_of

TAXI = {"task": "taxi", "timezone": "UTC"}
HOSPITAL = {"task": "nephropathy"}


class Site:
    def __init__(self, state):
        self.folder, self.ledger = state.parent, Ledger(state)

    def export(self, *days):
        rows = "".join(f"{day} 10:00,30.01,-39.99\n" for day in days)
        (self.folder / "data.csv").write_text(f"pickup_time,pickup_lat,pickup_lon\n{rows}")

    def start(self, keys, *, reads=False):
        dataset = {"path": "data.csv", "epsilon_cap": 5.0, "delta": 1e-6} | keys
        settings = config.check(SiteSettings, {"datasets": {CAP.dataset: dataset}}, "The settings", self.folder)
        return LiveSettings(settings, self.ledger, "a", inspects=reads).current.datasets[CAP.dataset]

    def charge(self):
        self.ledger.admit("one", terms_of(), CAP)
        self.ledger.charge("one", ROUND)


@pytest.fixture
def site(folder):
    return Site(folder)


MOVING = [
    (TAXI | {"date_order": "day-first"}, {"date_order": "month-first"}, "date_order: set it back to 'day-first'"),
    (TAXI, {"times_in_utc": True}, "times_in_utc: set it back to false"),
    (TAXI, {"header": "a,b,c"}, "header: take it out again"),
    (TAXI, {"columns": {"pickup_time": "booked"}}, "columns.pickup_time: take it out"),
    (TAXI | {"columns": {"date": "day"}}, {"columns": {"date": "billed"}}, "columns.date: set it back to 'day'"),
    (TAXI, {"columns": {"vehicle": "driver"}}, "columns.vehicle"),
    (TAXI, {"values": {"pickup": "off"}}, "values"),
    (TAXI, {"vehicle_per_file": True}, "vehicle_per_file"),
    (HOSPITAL | {"date_order": "day-first"}, {"date_order": "month-first"}, "date_order"),
    (HOSPITAL, {"columns": {"id": "visit"}}, "columns.id"),
    (HOSPITAL, {"columns": {"first_seen": "last_seen"}}, "columns.first_seen"),
    (HOSPITAL, {"columns": {"index_date": "First Seen"}}, "headers tried for first_seen"),
    (HOSPITAL, {"encoding": "cp1252"}, "encoding"),
    (HOSPITAL, {"header": "id,age"}, "header"),
]


@pytest.mark.parametrize(("first", "change", "message"), MOVING, ids=[f"{a['task']} {b}" for a, b, _ in MOVING])
def test_a_setting_that_moves_records_is_free_until_the_first_charge(site, first, change, message):
    site.start(first | change)
    site.start(first)
    site.charge()
    with pytest.raises(FedveilError, match=message):
        site.start(first | change)
    site.start(first)


def test_a_catalogue_cannot_name_another_column_as_the_id(site):
    text = read_catalogue(DEFAULT_CATALOGUE)
    (site.folder / "own.toml").write_text(text)
    site.start(HOSPITAL)
    site.charge()
    site.start(HOSPITAL | {"catalogue": "own.toml"})
    (site.folder / "own.toml").write_text(re.sub(r"(?m)^id = \[", 'id = ["visit_id", ', text, count=1))
    with pytest.raises(FedveilError, match="headers tried for id"):
        site.start(HOSPITAL | {"catalogue": "own.toml"})


@pytest.mark.parametrize(
    ("first", "change"),
    [
        (TAXI, {"path": "new", "encoding": "cp1252", "sheets": ["May"], "zones": "zones.csv", "closed": "2025-01-01"}),
        (TAXI, {"columns": {"pickup_lat": "y", "dropoff_time": "ended"}, "epsilon_cap": 4.0}),
        (HOSPITAL, {"columns": {"hba1c": "sugar"}, "decimal_comma": True, "opt_out": "out.txt", "path": "new"}),
    ],
    ids=range(3),
)
def test_a_setting_that_moves_no_record_stays_free(site, first, change):
    site.start(first)
    site.charge()
    site.start(first | change)
    assert site.ledger.history.datasets[CAP.dataset]["path"].endswith(change.get("path", "data.csv"))


def test_a_later_export_is_read_in_the_order_that_was_detected_before_the_charge(site):
    site.export("13/01/2024")
    site.start(TAXI, reads=True)
    site.charge()
    site.export("2024-01-13")
    site.start(TAXI, reads=True)
    site.export("01/02/2024")
    source = site.start(TAXI, reads=True)
    assert str(read_trips(source.path, source, "UTC").trips.times[0]).startswith("2024-02-01")
    assert site.start(TAXI | {"date_order": "day-first"}, reads=True) == source


def test_a_row_in_the_other_order_cannot_change_the_pinned_one(site):
    site.export("13/01/2024")
    site.start(TAXI, reads=True)
    site.charge()
    site.export("01/02/2024", "01/13/2024")
    source = site.start(TAXI)
    assert [str(time)[:10] for time in read_trips(source.path, source, "UTC").trips.times] == ["2024-02-01"]


def test_a_site_that_has_had_only_iso_dates_is_pinned_by_its_first_charge_with_an_order(site):
    site.export("2024-01-13")
    assert site.start(TAXI, reads=True).date_order is None
    site.charge()
    site.start(TAXI | {"date_order": "month-first"}, reads=True)
    site.export("13/01/2024")
    assert site.start(TAXI, reads=True).date_order == "day-first"
    site.charge()
    with pytest.raises(FedveilError, match="date_order"):
        site.start(TAXI | {"date_order": "month-first"})
