"""What a job leaves behind, and who gets it."""

from datetime import UTC, datetime

import numpy as np
import pytest

from fedveil.errors import FedveilError
from fedveil.learning.weights import get_weights
from fedveil.models.file import load_model
from fedveil.models.folder import start_from
from fedveil.wire.site_pb2 import EVALUATION, SUMMARY, TRAINING, Finish, Request
from fedveil_cli.enrolment.authority_folder import AuthorityFolder
from fedveil_server.store import State
from support.federation import SITES
from support.jobs import small_job
from support.scripted_server import model


def model_at(federation, site, record):
    return federation.folder / site / "state/models" / f"{record.id}.safetensors"


def weights_in(path):
    return get_weights(load_model(path)).tobytes()


def when_opened(federation, purpose, action):
    """Once, when the first sum for that purpose reaches a site."""

    def on_request(site, request):
        if request.HasField("open") and request.open.purpose == purpose:
            federation.on_request = lambda site, request: request
            action()
        return request

    federation.on_request = on_request


@pytest.mark.parametrize("took_part", [False, True])
def test_a_site_that_was_away_gets_the_model_even_from_a_restarted_server(federation, took_part):
    if took_part:
        federation.on_request = lambda site, ask: None if site == "d" and ask.HasField("finish") else ask
    else:
        del federation.handlers["d"]
    record = federation.run(small_job())
    assert list(federation.services.board.show(record.id).undelivered) == ["d"]
    assert not model_at(federation, "d", record).exists()

    federation.on_request = lambda site, request: request
    federation.restart_server()
    federation.restart_site("d")
    federation.services.deliveries.deliver()
    assert weights_in(model_at(federation, "d", record)) == weights_in(federation.store.files.model(record.id))
    assert not federation.store.deliveries()
    assert not any(job.is_open for job in federation.history_of("d").jobs.values())


@pytest.mark.parametrize("policy", [{"require_approval": True}, {"max_parameters": 10}, {"tasks": []}], ids=min)
def test_a_site_keeps_no_model_of_a_job_that_it_would_not_have_let_in(federation, policy):
    del federation.handlers["d"]
    record = federation.run(small_job())
    federation.restart_site("d", policy=policy)
    federation.services.deliveries.deliver()
    assert not federation.store.deliveries()
    assert not model_at(federation, "d", record).exists()


def test_a_site_that_declined_is_sent_no_model(federation):
    federation.restart_site("a", dataset={"epsilon_cap": 1.0})
    federation.run(small_job())
    sent = {site: ask.finish.HasField("model") for site, ask, _ in federation.history if ask.HasField("finish")}
    assert sent == {"a": False, "b": True, "c": True, "d": True}


def test_a_model_that_a_site_holds_is_never_replaced(federation):
    record = federation.run(small_job())
    before = weights_in(model_at(federation, "a", record))
    federation.ask("a", Request(finish=Finish(job_id=record.id, model=model(1))))
    assert weights_in(model_at(federation, "a", record)) == before


def test_a_site_that_comes_in_the_middle_trains_and_gets_the_model(federation):
    del federation.handlers["d"]
    when_opened(federation, TRAINING, lambda: federation.restart_site("d"))
    record = federation.run(small_job())
    assert [sites for _, sites in federation.store.rounds(record.id)] == [3, 4]
    assert model_at(federation, "d", record).exists()


def test_a_site_that_is_revoked_in_the_middle_gets_nothing_more(federation):
    def revoke():
        coordinator = AuthorityFolder.open(federation.folder / "authority", datetime.now(UTC))
        coordinator.revoke("d")
        coordinator.sign(datetime.now(UTC))
        coordinator.write_bulletin(federation.folder / "server/credentials")

    when_opened(federation, TRAINING, revoke)
    record = federation.run(small_job())
    assert (record.state, federation.store.contributors(record.id)) == (State.FINISHED, ["a", "b", "c"])
    assert not model_at(federation, "d", record).exists()


def test_a_job_cancelled_just_before_a_crash_is_still_wound_up(federation):
    record = federation.queue.submit(small_job())

    def cancel_and_crash():
        federation.queue.cancel(record.id)
        raise KeyboardInterrupt

    when_opened(federation, EVALUATION, cancel_and_crash)
    with pytest.raises(KeyboardInterrupt):
        federation.queue.run_next()
    federation.restart_server()
    federation.queue.run_next()
    assert "cancelled" in federation.store.files.model(record.id).with_name("model-card.md").read_text()
    assert all(model_at(federation, site, record).exists() for site in SITES)


@pytest.mark.parametrize("purpose", [SUMMARY, EVALUATION])
def test_nonsense_in_a_sum_of_counts_is_not_believed(federation, purpose):
    def spoil_once(site, reply):
        if reply.masked_vector:
            federation.on_reply = lambda site, reply: reply
            reply.masked_vector = np.random.default_rng(0).bytes(len(reply.masked_vector))
        return reply

    when_opened(federation, purpose, lambda: setattr(federation, "on_reply", spoil_once))
    assert federation.run(small_job()).state == State.FINISHED
    assert len(federation.openings(purpose)) == 2


def test_one_sites_bad_early_keys_cost_a_stage_and_no_round(federation):
    def spoil(site, reply):
        if site == "b" and reply.HasField("next_advert"):
            reply.next_advert.masking_key = bytes(32)
        return reply

    federation.run(small_job())
    assert all(opening.adverts for opening in federation.openings(TRAINING))
    federation.history.clear()
    federation.on_reply = spoil
    assert federation.run(small_job()).trainings == 2
    assert not any(opening.adverts for opening in federation.openings(TRAINING))


def test_a_job_starts_from_anothers_model_and_says_so(federation):
    folder = federation.store.files.model(federation.run(small_job()).id).parent
    job, content = start_from(small_job(name="second"), folder)
    with pytest.raises(FedveilError, match="Cannot read the model"):
        federation.queue.submit(job)
    with pytest.raises(FedveilError, match="does not describe"):
        federation.queue.submit(small_job(), content)
    federation.history.clear()
    record = federation.run(job, content)
    assert federation.openings(TRAINING)[0].model.weights == weights_in(folder / "model.safetensors")
    assert '"small"' in federation.services.board.show(record.id).started_from[1]
    assert not list((federation.folder / "server/state/first-models").iterdir())


def test_a_model_too_large_to_send_is_refused_when_it_is_submitted(federation, monkeypatch):
    monkeypatch.setattr("fedveil.models.checks.MAX_PARAMETERS", 100)
    with pytest.raises(FedveilError, match="164 parameters, past the limit of 100"):
        federation.queue.submit(small_job())
