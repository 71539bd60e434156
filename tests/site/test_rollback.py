"""A restored ledger is noticed from the mark beside the key, and from the counter that the server hands back."""

import shutil

import pytest

from fedveil.identity import keys
from fedveil.wire.counters import sign_counter
from fedveil.wire.site_pb2 import LEDGER_RESTORED, UPDATE_OUT_OF_RANGE, Counter, Join, Request
from fedveil_client.ledger import audit_log, pairing
from fedveil_client.ledger.audit_log import LedgerError
from fedveil_client.ledger.ledger import Ledger
from support.commands import refusal
from support.federation import credentials_of
from support.jobs import small_job
from support.models import command
from support.scripted_server import JOB_ID, ScriptedServer


def back_up(folder):
    """Returns the way to restore it."""
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-backup"))

    def restore():
        shutil.rmtree(folder)
        shutil.copytree(copy, folder)

    return restore


def recover(federation):
    command("site", "recover", "--yes", "--config", federation.folder / "a/site.toml")
    federation.restart_site("a", policy={"allow_without_noise": True})


def offer(federation, counter=None, job=None):
    join = Join(job_id=JOB_ID, job_json=(job or small_job()).to_json(), counter=counter)
    return federation.ask("a", Request(join=join))


def counters_of(federation):
    return [reply.counter for site, _, reply in federation.history if site == "a" and reply.masked_vector]


def test_a_restored_state_folder_does_not_start_until_it_is_recovered(federation):
    restore = back_up(federation.folder / "a/state")
    federation.run(small_job())
    restore()
    with pytest.raises(LedgerError, match=r"older copy.*fedveil site recover"):
        federation.restart_site("a")
    recover(federation)
    federation.run(small_job())
    assert federation.refusals_of("a") == ["CAP_EXCEEDED"]


@pytest.mark.parametrize("verb", ["report", "budget", "verify", "approve"])
def test_nor_does_it_give_the_operator_figures_that_are_too_low(federation, verb):
    restore = back_up(federation.folder / "a/state")
    federation.run(small_job())
    restore()
    assert "older copy" in refusal("site", verb, "--config", federation.folder / "a/site.toml")


def test_a_charge_that_is_answered_with_a_refusal_is_not_forgotten_either(federation):
    restore = back_up(federation.folder / "a/state")
    federation.run(small_job(training={"optimiser": "sgd", "learning_rate": 1.0, "clip": 1000.0, "sample_rate": 1e-3}))
    last = [reply for site, _, reply in federation.history if site == "a" and reply.refusal == UPDATE_OUT_OF_RANGE][-1]
    assert last.counter.count == federation.history_of("a").counter > counters_of(federation)[-1].count
    assert last.counter.count in [each.count for each in federation.store.counters().values()]
    assert f'"counter":{last.counter.count}' in (federation.folder / "a/credentials/ledger.json").read_text()
    restore()
    with pytest.raises(LedgerError, match="older copy"):
        federation.restart_site("a")


def test_a_backup_from_which_nothing_sent_is_missing_runs(federation):
    federation.run(small_job())
    restore = back_up(federation.folder / "a")
    federation.run(small_job(privacy={"epsilon": 50.0}))
    restore()
    federation.restart_site("a")
    record = federation.run(small_job())
    assert federation.history_of("a").jobs[record.id].charges["round"] == 2


def test_a_restored_site_folder_releases_nothing_even_if_the_server_then_keeps_quiet(federation):
    restore = back_up(federation.folder / "a")
    federation.run(small_job())
    restore()
    federation.restart_server()
    federation.restart_site("a")
    record = federation.run(small_job())
    assert federation.store.declined(record.id) == {"a": LEDGER_RESTORED}
    federation.restart_site("a")
    assert offer(federation).refusal == LEDGER_RESTORED
    assert not federation.history_of("a").jobs
    assert "fedveil site recover" in federation.handlers["a"].why_halted()
    assert "older copy" in command("site", "budget", "--config", federation.folder / "a/site.toml")
    command("site", "report", "--out", federation.folder / "a.html", "--ledger", federation.folder / "a/state")
    report = (federation.folder / "a.html").read_text()
    assert "This ledger is an older copy" in report
    assert "Nothing has been released" not in report


def test_the_counter_also_stops_a_job_that_the_restored_site_has_joined(federation):
    server = ScriptedServer(federation.folder, federation.ask)
    server.offer()
    inboxes = server.inboxes()
    Ledger(federation.folder / "a/state").record("rollback", "", {"counter": 5})
    assert federation.ask("a", Request(mask=inboxes[0])).refusal == LEDGER_RESTORED


@pytest.mark.parametrize("fate", ["restored", "lost"])
def test_after_recovery_no_earlier_counter_stops_the_site_and_undoing_it_is_noticed(federation, fate):
    restore = back_up(federation.folder / "a")
    federation.run(small_job())
    restore()
    if fate == "lost":
        shutil.rmtree(federation.folder / "a/state")
    recover(federation)
    open_job = small_job(privacy={"noise": False, "epsilon": None, "delta": None})
    assert all(offer(federation, counter, open_job).HasField("joined") for counter in counters_of(federation))
    for site in "bcd":
        federation.restart_site(site, policy={"allow_without_noise": True})
    assert not federation.store.declined(federation.run(open_job).id)
    restore()
    federation.restart_site("a")
    assert offer(federation, counters_of(federation)[-1]).refusal == LEDGER_RESTORED
    recover(federation)
    assert offer(federation, counters_of(federation)[-1], open_job).HasField("joined")


def test_a_server_cannot_stop_a_site_with_an_old_changed_or_foreign_counter(federation):
    federation.run(small_job())
    own = counters_of(federation)
    shown = [
        *own,
        Counter(count=99, signature=own[-1].signature),
        Counter(count=2**64 - 1, signature=b"x"),
        sign_counter(credentials_of(federation.folder / "b").key, 99),
        sign_counter(keys.new_key(), 99),
    ]
    assert all(offer(federation, counter).HasField("joined") for counter in shown)


def test_the_server_keeps_the_highest_counter_that_a_site_really_signed(federation):
    federation.run(small_job())
    key = keys.fingerprint(credentials_of(federation.folder / "a").key.public_key())
    first, *_, last = counters_of(federation)
    for forged in (first, Counter(count=2**64 - 1, signature=last.signature)):

        def swap(site, reply, forged=forged):
            if site == "a" and reply.masked_vector:
                reply.counter.CopyFrom(forged)
            return reply

        highest, federation.on_reply = federation.store.counters()[key].count, swap
        federation.run(small_job(privacy={"epsilon": 1.0}))
        assert federation.store.counters()[key].count == highest == 10


def test_the_counter_counts_the_charges_and_vectors_and_no_other_entry(federation):
    def add_an_entry(site, request):
        Ledger(federation.folder / site / "state").record("refuse", "", {"code": "SITE_ERROR", "reason": ""})
        return request

    federation.on_request = add_an_entry
    federation.run(small_job())
    assert [counter.count for counter in counters_of(federation)] == [4, 6, 8, 10]


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("writes_before", range(9))
def test_a_crash_at_any_write_raises_no_alarm(federation, monkeypatch, writes_before, is_written):
    server, write, paths = ScriptedServer(federation.folder, federation.ask), pairing.write_atomically, []

    def crash(path, *rest, **options):
        paths.append(path)
        if len(paths) <= writes_before or is_written:
            write(path, *rest, **options)
        if len(paths) > writes_before:
            raise SystemExit

    server.offer()
    inboxes = server.inboxes()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(audit_log, "write_atomically", crash)
        patch.setattr(pairing, "write_atomically", crash)
        federation.ask("a", Request(mask=inboxes[0]))
    assert (paths[-1].name == pairing.PAIRING_FILE) == (writes_before == 8)
    federation.restart_site("a")
    server.offer()
    assert server.honest_sum() == 4


def test_no_vector_leaves_unless_the_mark_is_written(federation):
    server = ScriptedServer(federation.folder, federation.ask)
    server.offer()
    inboxes = server.inboxes()
    (mark := federation.folder / "a/credentials" / pairing.PAIRING_FILE).unlink()
    mark.mkdir()
    assert federation.ask("a", Request(mask=inboxes[0])).WhichOneof("body") == "refusal"
