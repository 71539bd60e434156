"""Carries one secure sum's five stages between the aggregator and the sites."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fedveil.identity.keys import PublicKey, fingerprint
from fedveil.job import Federation
from fedveil.secagg.aggregator import Aggregator
from fedveil.secagg.fixed_point import Ring
from fedveil.secagg.participants import Participants
from fedveil.wire.counters import is_genuine_counter
from fedveil.wire.site_pb2 import Advert, Adverts, BytesBySite, Counter, Open, Refusal, Reply, Request, Survivors
from fedveil_server.fleet import Fleet, Quorum, Take, keep_whole
from fedveil_server.monitoring.metrics import ServerMetrics
from fedveil_server.readiness import Readiness


@dataclass(frozen=True)
class Dropout:
    site: str
    stage: str
    refusal: Refusal | None
    """None if the site did not answer."""


@dataclass(frozen=True)
class Total:
    vector: Ring
    sites: list[str]


@dataclass
class SecureSum:
    fleet: Fleet
    metrics: ServerMetrics
    federation: Federation
    abandon: threading.Event
    opening: Open
    participants: Participants
    keep_counters: Callable[[Mapping[str, Counter]], None]
    """Stores the sites' counters, by the fingerprint of the key that signed each."""
    readiness: Readiness
    seconds_for_reading: float
    """How long sites that must first read their records are waited for, once the sum can do without them."""
    dropouts: list[Dropout] = field(default_factory=list)
    next_adverts: dict[str, Advert] = field(default_factory=dict)
    """Not yet checked."""
    is_paid_for: bool = False

    def run(self, before_work: Callable[[], None]) -> Total:
        """Raises ProtocolError if too few sites stay. `before_work` runs before sites spend any budget."""
        aggregator = Aggregator(self.participants)
        everyone = range(len(self.participants.members))

        if self.opening.adverts:
            aggregator.collect_adverts(self.opening.adverts)
            replies = self._ask("share", dict.fromkeys(everyone, Request(open=self.opening)), "sealed_shares")
        else:
            replies = self._ask("open", dict.fromkeys(everyone, Request(open=self.opening)), "advert")
            adverts = aggregator.collect_adverts({site: reply.advert for site, reply in replies.items()})
            request = Request(share=Adverts(by_site=adverts))
            replies = self._ask("share", dict.fromkeys(adverts, request), "sealed_shares")
        inboxes = aggregator.route_shares({site: reply.sealed_shares.by_site for site, reply in replies.items()})

        signed: list[tuple[PublicKey, Counter]] = []

        def add_and_forget(name: str, reply: Reply) -> Reply:
            self.readiness.note_answered(name)
            site = list(self.opening.participants).index(name)
            # A copy, or it would keep the whole reply in memory.
            signed.append((self.participants.members[site], Counter.FromString(reply.counter.SerializeToString())))
            if not reply.HasField("masked_vector"):
                return Reply(refusal=reply.refusal)
            aggregator.add_masked(site, reply.masked_vector)
            return Reply(masked_vector=b"")

        before_work()
        self.is_paid_for = True
        requests = {site: Request(mask=BytesBySite(by_site=inbox)) for site, inbox in inboxes.items()}
        asked = [self.opening.participants[site] for site in requests]
        quorum = self.readiness.quorum_for_vectors(asked, self.opening.threshold, self.seconds_for_reading)
        self._ask("mask", requests, "masked_vector", add_and_forget, quorum)
        self.keep_counters({fingerprint(key): counter for key, counter in signed if is_genuine_counter(key, counter)})
        survivors = aggregator.name_survivors()

        request = Request(confirm=Survivors(sites=survivors))
        replies = self._ask("confirm", dict.fromkeys(survivors, request), "survivors_signature")
        signatures = aggregator.collect_signatures({site: reply.survivors_signature for site, reply in replies.items()})

        request = Request(unmask=BytesBySite(by_site=signatures))
        replies = self._ask("unmask", dict.fromkeys(signatures, request), "revealed_shares")
        vector = aggregator.unmask({site: reply.revealed_shares.by_site for site, reply in replies.items()})
        self.next_adverts = {self.opening.participants[site]: reply.next_advert for site, reply in replies.items()}
        return Total(vector, [self.opening.participants[site] for site in survivors])

    def _ask(
        self,
        stage: str,
        requests: Mapping[int, Request],
        expected: str,
        take: Take = keep_whole,
        quorum: Quorum | None = None,
    ) -> dict[int, Reply]:
        names = self.opening.participants
        seconds = self.federation.work_seconds if stage == "mask" else self.federation.reply_seconds
        with self.metrics.stage_seconds.labels(stage).time():
            replies = self.fleet.exchange(
                {names[site]: request for site, request in requests.items()}, seconds, self.abandon, take, quorum
            )
        answers = {}
        for site in requests:
            reply = replies.get(names[site], Reply())
            if reply.WhichOneof("body") == expected:
                answers[site] = reply
            elif not self.abandon.is_set():
                self.dropouts.append(Dropout(names[site], stage, reply.refusal or None))
                self.metrics.dropouts.labels(stage).inc()
        return answers
