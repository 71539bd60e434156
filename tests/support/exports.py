"""Small exports of patients and trips, read as a site reads them."""

from fedveil_tasks.nephropathy.reading.hospital import read_site
from fedveil_tasks.nephropathy.source import NephropathySource
from fedveil_tasks.taxi.reading.export import inspect_trips, read_trips
from fedveil_tasks.taxi.source import TaxiSource

_BUDGET = {"epsilon_cap": 6.0, "delta": 1e-6}


def hospital(path, **keys):
    return NephropathySource(task="nephropathy", path=path, cohort="2021", **_BUDGET, **keys)


def company(path, **keys):
    return TaxiSource(task="taxi", path=path, timezone="America/Chicago", **_BUDGET, **keys)


def patients_in(charts):
    """For each usable row: its id, age, the day it was first seen, and its note."""
    visits = charts.visits.select(charts.visits.patient >= 0)
    ids = [charts.ids[each] for each in visits.patient]
    ages, days = visits.values[:, charts.column("age")], visits.first_seen
    return [
        (each, f"{age:g}", f"{day:g}", text) for each, age, day, text in zip(ids, ages, days, visits.text, strict=True)
    ]


def trips_in(export):
    trips = export.trips
    return list(
        zip(trips.times.astype("datetime64[m]").astype(str), trips.lat.tolist(), trips.lon.tolist(), strict=True)
    )


def read_patients(path, **keys):
    """Starts a site, and reads for a job. Both must see the same."""
    source = hospital(path, **keys)
    at_start = read_site(source, examines=True)
    charts = read_site(source.model_copy(update={"date_order": at_start.date_order}), examines=False)
    assert patients_in(charts) == patients_in(at_start)
    assert charts.findings.problems == at_start.findings.problems
    return charts


def read_export(path, **keys):
    """Starts a site, and reads for a job. Both must see the same."""
    source = company(path, **keys)
    at_start = inspect_trips(path, source, source.timezone)
    export = read_trips(path, source.model_copy(update={"date_order": at_start.date_order}), source.timezone)
    assert (trips_in(export), export.dropped, export.notes) == (trips_in(at_start), at_start.dropped, at_start.notes)
    return export
