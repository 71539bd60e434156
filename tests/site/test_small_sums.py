"""A site holds the server to the job's min_sites, and the masks withstand as many colluders as it says."""

import os

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedveil.identity import keys
from fedveil.secagg import masks, shamir
from fedveil.secagg.limits import MAX_SITES, MIN_SITES, colluders_withstood, least_threshold
from fedveil.secagg.participants import Participants
from fedveil.secagg.site import Participant
from fedveil.wire import ProtocolError, site_pb2
from fedveil.wire.site_pb2 import TRAINING, Join, Request
from fedveil_server.store import State
from support.jobs import small_job
from support.models import command
from support.scripted_server import JOB_ID, ScriptedServer

OF_FOUR = small_job(federation={"min_sites": 4})


@pytest.mark.parametrize("participants", ["abc", "abcd"])
def test_a_site_enters_no_sum_that_fewer_than_min_sites_could_open(federation, participants):
    server = ScriptedServer(federation.folder, federation.ask)
    federation.ask("a", Request(join=Join(job_id=JOB_ID, job_json=OF_FOUR.to_json())))
    assert (
        federation.ask("a", server.opening(participants=list(participants), threshold=3)).refusal
        == site_pb2.COHORT_TOO_SMALL
    )
    assert federation.ask("a", server.opening(threshold=4)).HasField("advert")


def test_a_dropout_below_min_sites_costs_a_retry_and_opens_no_sum(federation):
    def lose_one_update(site, reply):
        is_first_round = site == "d" and len(federation.openings(TRAINING)) == 1
        return None if is_first_round and reply.masked_vector else reply

    federation.on_reply = lose_one_update
    record = federation.run(OF_FOUR)
    assert (record.state, record.trainings) == (State.FINISHED, 3)
    assert [sites for _, sites in federation.store.rounds(record.id)] == [4, 4]


@pytest.mark.parametrize(
    ("min_sites", "min_cohort", "least", "colluders"), [(3, 3, 3, 1), (16, 3, 16, 8), (4, 7, 7, 3)]
)
def test_the_approver_sees_how_many_colluders_the_masks_withstand(federation, min_sites, min_cohort, least, colluders):
    federation.restart_site("a", policy={"require_approval": True, "min_cohort": min_cohort})
    job = small_job(federation={"min_sites": min_sites})
    federation.ask("a", Request(join=Join(job_id=JOB_ID, job_json=job.to_json())))
    shown = command("site", "approve", "--config", federation.folder / "a/site.toml")
    assert f"at least {least} sites" in shown
    assert f"up to {colluders} colluding" in shown


def test_the_figure_holds_for_every_cohort_and_threshold_that_a_server_may_choose():
    for size in range(MIN_SITES, MAX_SITES + 1):
        for threshold in range(least_threshold(size), size + 1):
            # A site with a lower least sum claims no more than one whose least sum is this threshold.
            honest_in_any_quorum = threshold - (colluders := colluders_withstood(threshold))
            assert honest_in_any_quorum >= 2
            assert 2 * honest_in_any_quorum > size - colluders


def single_out(size, threshold, colluders):
    """Site 0 is shown only the colluders and a few honest peers, whom everyone else is told have dropped out."""
    identities = [keys.new_key() for _ in range(size)]
    participants = Participants(os.urandom(32), tuple(key.public_key() for key in identities), threshold, 3)
    sites = [Participant(participants, number, key) for number, key in enumerate(identities)]
    adverts = {number: site.advert for number, site in enumerate(sites)}
    sealed = [site.share(adverts) for site in sites]
    helping, dropped = range(1, colluders + 1), range(colluders + 1, threshold)
    vectors = []
    for number, site in enumerate(sites):
        senders = range(size if number else threshold)
        site.accept_shares({sender: sealed[sender][number] for sender in senders if sender != number})
        vectors.append(np.frombuffer(site.mask(np.arange(3, dtype=np.uint64) + 7 * number + 1), "<u8").copy())
    survivors = [number for number in range(size) if number not in dropped]
    signatures = {number: sites[number].confirm(survivors) for number in survivors[1:]}
    revealed = {number: sites[number].unmask(signatures) for number in signatures}

    def secret(of):
        return shamir.combine({holder: revealed[holder][of] for holder in list(revealed)[:threshold]})

    known = {number: sites[number]._masking_key for number in helping}
    known |= {number: X25519PrivateKey.from_private_bytes(secret(number)) for number in dropped}
    pairs = [masks.pair_mask(participants, peer, key, 0, adverts[0].masking_key) for peer, key in known.items()]
    masks.apply([masks.own_mask(participants, secret(0)).opposite(), *pairs], vectors[0])
    return vectors[0].tolist()


@pytest.mark.parametrize(("size", "threshold"), [(4, 3), (8, 6), (10, 7), (23, 16)])
def test_the_figure_is_tight_in_the_largest_cohort(size, threshold):
    withstood = colluders_withstood(threshold)
    with pytest.raises(ProtocolError, match="are needed"):
        single_out(size, threshold, withstood)
    assert single_out(size, threshold, withstood + 1) == [1, 2, 3]
