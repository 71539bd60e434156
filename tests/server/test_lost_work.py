"""Budget cannot be earned back, so no fault of the server's files may lose a model or pay for a round twice."""

import errno
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedveil.errors import FedveilError
from fedveil.learning.local import LocalTrainer
from fedveil.models.file import read_model
from fedveil.wire.site_pb2 import EVALUATION, TRAINING
from fedveil_server import disk
from fedveil_server.aggregation import selection
from fedveil_server.jobs import sums
from fedveil_server.store import State
from support.federation import SITES
from support.jobs import small_job


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(sums, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(selection, "_ASK_AGAIN_SECONDS", 0)


@pytest.fixture
def state(federation):
    return federation.folder / "server/state"


def crash_as_it_opens(federation, purpose, number):
    """Runs the submitted job until that sum, and stops the server."""

    def crash(site, request):
        if (request.open.purpose, request.open.round) == (purpose, number):
            raise KeyboardInterrupt
        return request

    federation.on_request = crash
    with pytest.raises(KeyboardInterrupt):
        federation.queue.run_next()
    federation.on_request = lambda site, request: request


def resume(federation, record):
    federation.restart_server()
    federation.queue.run_next()
    return federation.store.get(record.id)


def truncate(path):
    os.truncate(path, path.stat().st_size - 1)


def rounds_charged(federation, record):
    return {federation.history_of(site).jobs[record.id].charges["round"] for site in SITES}


def sites_with_the_model(federation, record):
    return [site for site in SITES if (federation.folder / site / f"state/models/{record.id}.safetensors").exists()]


def test_a_server_without_its_database_does_not_start_and_deletes_nothing(federation, state):
    record = federation.queue.submit(small_job())
    crash_as_it_opens(federation, TRAINING, 2)
    (state / "server.sqlite").rename(federation.folder / "backup")
    before = set(state.rglob("*"))
    with pytest.raises(FedveilError, match=r"server\.sqlite is missing, but .*checkpoints holds"):
        federation.restart_server()
    assert set(state.rglob("*")) == before
    (federation.folder / "backup").rename(state / "server.sqlite")
    assert resume(federation, record).state == State.FINISHED


@pytest.mark.parametrize("knows_the_job", [False, True])
def test_an_older_database_deletes_no_checkpoint_that_it_has_no_record_of(federation, state, knows_the_job):
    shutil.copy(state / "server.sqlite", federation.folder / "backup")
    record = federation.queue.submit(small_job(training={"rounds": 5}))
    if knows_the_job:
        crash_as_it_opens(federation, TRAINING, 2)
        shutil.copy(state / "server.sqlite", federation.folder / "backup")
        federation.restart_server()
    crash_as_it_opens(federation, TRAINING, 5)
    shutil.copy(federation.folder / "backup", state / "server.sqlite")
    federation.restart_server()
    federation.run(small_job(name="another"))
    assert read_model(federation.store.files.checkpoint(record.id, 4)).rounds == 4


@pytest.mark.parametrize("damage", [truncate, os.unlink])
@pytest.mark.parametrize("last", [1, 2])
def test_a_job_with_a_damaged_checkpoint_resumes_from_the_one_before(federation, damage, last):
    record = federation.queue.submit(small_job(training={"rounds": 3, "patience": 9}))
    crash_as_it_opens(federation, TRAINING, last + 1)
    damage(federation.store.files.checkpoint(record.id, last))
    record = resume(federation, record)
    assert (record.state, record.rounds_done, rounds_charged(federation, record)) == (State.FINISHED, 3, {4})
    first, again = (each for each in federation.openings(TRAINING) if each.round == last)
    assert first.model == again.model
    assert federation.refusals_of("a") == []


def test_a_model_that_went_back_a_round_does_not_bear_the_figures_of_the_lost_one(federation, monkeypatch):
    record = federation.queue.submit(small_job(training={"retries": 0}))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(federation.queue, "_end", lambda *_: sys.exit())
        federation.queue.run_next()
    truncate(federation.store.files.checkpoint(record.id, 2))
    record = resume(federation, record)
    model = read_model(federation.store.files.model(record.id))
    assert (model.rounds, model.released, record.released_metrics) == (1, {}, {})
    assert sites_with_the_model(federation, record) == SITES


def test_a_job_with_no_whole_checkpoint_fails_and_keeps_its_files(federation):
    record = federation.queue.submit(small_job())
    crash_as_it_opens(federation, EVALUATION, 2)
    paths = [federation.store.files.checkpoint(record.id, number) for number in (1, 2)]
    for path in paths:
        truncate(path)
    record = resume(federation, record)
    assert (record.state, "round-2.safetensors is damaged" in record.detail) == (State.FAILED, True)
    assert all(path.exists() for path in paths)


@pytest.mark.parametrize("folder", ["models", "checkpoints"])
def test_a_job_waits_for_a_read_only_folder_and_pays_for_nothing_twice(federation, state, monkeypatch, folder):
    record, shown, mkdir = federation.queue.submit(small_job(training={"retries": 0})), [], os.mkdir

    # Root may write whatever the permissions say.
    def refuse(path, *rest):
        if len(shown) < 3 and state / folder in path.parents:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        mkdir(path, *rest)

    monkeypatch.setattr(os, "mkdir", refuse)
    monkeypatch.setattr(disk, "sleep", lambda _: shown.append(asked_meanwhile(federation, record)))
    federation.queue.run_next()
    assert shown == [(True, f"Waiting until the server can use {state / folder}: Permission denied.")] * 3
    record = federation.store.get(record.id)
    assert (record.state, rounds_charged(federation, record)) == (State.FINISHED, {2})
    assert (sites_with_the_model(federation, record), federation.services.board.problems()) == (SITES, [])


def asked_meanwhile(federation, record):
    """From another thread, as a command is, so that it would hang if the queue held a lock while it waited."""

    def ask():
        federation.queue.cancel(federation.queue.submit(small_job()).id)
        status = federation.services.board.show(record.id)
        return status.is_waiting, status.detail

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(ask).result(60)


def test_a_server_on_a_read_only_disk_says_so(federation, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(FedveilError, match=r"Cannot write to .*state: its disk is read-only"):
        federation.restart_server()


@pytest.mark.parametrize("good_rounds", [0, 1])
def test_updates_out_of_range_cost_the_retries_and_no_more(federation, monkeypatch, good_rounds):
    record, update = federation.queue.submit(small_job(training={"rounds": 10, "retries": 1})), LocalTrainer.update

    def diverge(*given):
        return update(*given) * (1 if federation.store.get(record.id).rounds_done < good_rounds else np.nan)

    monkeypatch.setattr(LocalTrainer, "update", diverge)
    federation.queue.run_next()
    record = federation.store.get(record.id)
    assert rounds_charged(federation, record) == {good_rounds + 2}
    assert record.state == (State.FINISHED if good_rounds else State.FAILED)
    assert re.search(r"retries were spent.* a, b, c, d: UPDATE_OUT_OF_RANGE.*learning_rate", record.detail)
