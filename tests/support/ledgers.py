"""Jobs as a ledger sees them, with no data behind them."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from fedveil.job.planning import plan_for
from fedveil_client.ledger import budget
from fedveil_client.ledger.audit_log import LOG_FILE
from fedveil_client.ledger.terms import ROUND, Cap, Terms
from fedveil_client.refusal import Refused
from support.jobs import small_job

CAP = Cap(dataset="trips", epsilon=5.0, delta=1e-6)


def terms_of(cap=CAP, **sections):
    job = small_job(**{"training": {"rounds": 4, "retries": 1, "sample_rate": 0.5}} | sections)
    return Terms.of(job.to_json(), job, plan_for(job), job.task.partitions(), cap)


def spend_all(ledger, job_id, cap=CAP, **sections):
    terms = terms_of(cap, **sections)
    ledger.admit(job_id, terms, cap)
    for name in terms.items.keys() - {ROUND}:
        ledger.release(job_id, name, "", lambda: np.zeros(1))
    for _ in range(terms.items[ROUND].most):
        ledger.charge(job_id, ROUND)
    ledger.finish(job_id)


def most_committed(ledger, cap=CAP):
    return max((period.committed for period in budget.periods(ledger.history, cap)), default=0)


def code_of(action):
    with pytest.raises(Refused) as raised:
        action()
    return raised.value.code


def tamper(folder, script):
    """As someone with write access to the file would, past the triggers."""
    with closing(sqlite3.connect(folder / LOG_FILE)) as database:
        database.executescript(f"DROP TRIGGER no_update; DROP TRIGGER no_delete; {script}")
