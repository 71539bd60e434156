"""Which patients a job reads. That follows from each patient's own record alone."""

import numpy as np

from fedveil.plugin.cohorts import days_of
from fedveil.plugin.register import Register
from fedveil_tasks.nephropathy.reading.charts import Charts, Mask, Numbers, day_of
from fedveil_tasks.nephropathy.reading.patient_table import PATIENTS
from fedveil_tasks.nephropathy.spec import NephropathySpec


def in_cohorts(charts: Charts, spec: NephropathySpec, otherwise: str | None, register: Register | None) -> Mask:
    """By visit. `otherwise` is the cohort of patients who have no date."""
    visits = charts.visits
    # The last place is that of the patient -1.
    days = np.full(len(charts.ids) + 1, np.nan)
    np.fmin.at(days, visits.patient, visits.first_seen)
    if otherwise:
        days[np.isnan(days)] = day_of(days_of(otherwise).first)
    if register:
        pinned = np.array([*register.pinned(charts.ids), None], float)
        moved = ~np.isnan(pinned + days) & (pinned != days)
        why = "row(s) of patients who stay in the cohort that an earlier job found them in"
        charts.findings.count(PATIENTS, why, visits.position[moved[visits.patient]])
        days = np.where(np.isnan(pinned), days, pinned)
    days[-1] = np.nan
    is_named: Mask = _is_named(days, spec)[visits.patient]
    left_out = visits.position[~is_named & (visits.patient >= 0)]
    charts.findings.count(PATIENTS, "row(s) of patients outside the job's cohorts", left_out)
    if register:
        register.pin({charts.ids[patient]: int(days[patient]) for patient in np.unique(visits.patient[is_named])})
    return is_named


def _is_named(days: Numbers, spec: NephropathySpec) -> Mask:
    is_named = np.zeros(len(days), bool)
    for span in spec.partitions().training:
        is_named |= (days >= day_of(span.first)) & (days < day_of(span.end))
    return is_named
