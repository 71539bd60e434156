"""The parts of a server that every job uses."""

from dataclasses import dataclass

from fedveil_server.fleet import Fleet
from fedveil_server.jobs.deliveries import Deliveries
from fedveil_server.membership import Membership
from fedveil_server.monitoring.metrics import ServerMetrics
from fedveil_server.monitoring.status import StatusBoard
from fedveil_server.store import Store


@dataclass(frozen=True)
class Services:
    store: Store
    fleet: Fleet
    membership: Membership
    deliveries: Deliveries
    board: StatusBoard
    metrics: ServerMetrics
    waits_for_every_site: bool

    @staticmethod
    def around(store: Store, fleet: Fleet, membership: Membership, *, waits_for_every_site: bool = False) -> "Services":
        board = StatusBoard(store, fleet, membership)
        metrics = ServerMetrics(store, fleet, membership, board)
        return Services(store, fleet, membership, Deliveries(store, fleet), board, metrics, waits_for_every_site)
