"""A site's signed word on how far its ledger has come. Only the site can make one, and anyone can check it."""

from fedveil.identity import keys
from fedveil.identity.keys import PrivateKey, PublicKey
from fedveil.wire.site_pb2 import Counter

_PURPOSE = "ledger counter"
# The largest integer that SQLite stores.
_MAX_COUNT = 2**63 - 1


def sign_counter(key: PrivateKey, count: int) -> Counter:
    return Counter(count=count, signature=keys.sign(key, _PURPOSE, count.to_bytes(8)))


def is_genuine_counter(key: PublicKey, counter: Counter) -> bool:
    return counter.count <= _MAX_COUNT and keys.is_signed(key, _PURPOSE, counter.count.to_bytes(8), counter.signature)
