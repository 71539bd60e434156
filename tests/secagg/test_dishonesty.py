from dataclasses import replace

import numpy as np
import pytest

from fedveil.identity import keys
from fedveil.secagg import shamir
from fedveil.secagg.participants import seed_digest
from fedveil.secagg.site import Participant
from fedveil.wire import ProtocolError
from support.secure_sum import Sum


@pytest.fixture
def run():
    return Sum([np.full(3, site, np.uint64) for site in range(7)])


def test_a_low_threshold_is_refused(run):
    with pytest.raises(ProtocolError, match="threshold"):
        replace(run.participants, threshold=4)


@pytest.mark.parametrize("fault", ["server's key", "other context", "other position", "unknown position"])
def test_an_advert_that_the_peer_did_not_sign_for_this_sum_is_refused(run, fault):
    adverts = run.adverts()
    adverts |= {
        "server's key": {1: Participant(run.participants, 1, keys.new_key()).advert},
        "other context": {1: Participant(replace(run.participants, context=bytes(32)), 1, run.identities[1]).advert},
        "other position": {1: adverts[2], 2: adverts[1]},
        "unknown position": {7: adverts[1]},
    }[fault]
    with pytest.raises(ProtocolError, match="not signed"):
        run.sites[0].share(adverts)


def test_a_site_does_not_mask_among_too_few_peers(run):
    with pytest.raises(ProtocolError, match="are needed"):
        run.sites[0].accept_shares({peer: share for peer, share in run.inboxes()[0].items() if peer < 4})


@pytest.mark.parametrize("fault", ["changed", "reflected", "meant for another"])
def test_a_false_share_is_refused(run, fault):
    inboxes = run.inboxes()
    false = {"changed": inboxes[0][1][::-1], "reflected": inboxes[1][0], "meant for another": inboxes[2][1]}[fault]
    with pytest.raises(ProtocolError, match="forged"):
        run.sites[0].accept_shares(inboxes[0] | {1: false})


@pytest.mark.parametrize("survivors", [[0, 1, 2, 3], [0, 1, 1, 1, 1], [1, 2, 3, 4, 5], [0, 1, 2, 3, 9]], ids=str)
def test_a_short_or_false_list_of_survivors_is_refused(run, survivors):
    run.survivors()
    with pytest.raises(ProtocolError):
        run.sites[0].confirm(survivors)


def test_two_lists_of_survivors_reveal_nothing(run):
    everyone = run.survivors()
    signatures = {
        number: site.confirm(everyone if number > 2 else everyone[:-1]) for number, site in enumerate(run.sites)
    }
    with pytest.raises(ProtocolError, match="same survivors"):
        run.sites[0].unmask(signatures)
    with pytest.raises(ProtocolError, match="are needed"):
        run.sites[3].unmask({number: signatures[number] for number in range(3, 7)})


def test_only_the_seed_of_a_survivor_and_only_the_key_of_a_dropout_can_be_rebuilt():
    run = Sum([np.zeros(1, np.uint64)] * 4, {3: "mask"})
    revealed = run.revealed()
    for site in range(4):
        secret = shamir.combine({holder: shares[site] for holder, shares in revealed.items()})
        assert (seed_digest(secret) == run.sites[site].advert.seed_digest) == (site != 3)


def test_no_stage_runs_twice(run):
    signatures = run.signatures()
    with pytest.raises(ProtocolError, match="out of order"):
        run.sites[0].confirm([0, 1, 2, 3, 4])
    with pytest.raises(ProtocolError, match="out of order"):
        run.sites[0].unmask(signatures)
    with pytest.raises(ProtocolError, match="out of order"):
        run.sites[1].mask(run.vectors[1])
    run.sites[2].unmask(signatures)
    with pytest.raises(ProtocolError, match="out of order"):
        run.sites[2].unmask(signatures)


@pytest.mark.parametrize("victim", [1, 6], ids=["seed", "key"])
def test_a_wrong_revealed_share_gives_an_error_and_never_a_wrong_sum(run, victim):
    run.silent_from = {6: "mask"}
    revealed = run.revealed()
    revealed[0][victim] = revealed[0][victim][::-1]
    with pytest.raises(ProtocolError, match="wrong share"):
        run.server.unmask(revealed)
