"""Generated ids and notes for the audit, chosen as an attacker who knows the task's code would choose them."""

import itertools
from collections.abc import Iterator

from fedveil.plugin.units import Fold, Holdout
from fedveil_tasks.nephropathy.text import buckets_of


def training_ids() -> Iterator[str]:
    """Rising ids that the default split does not hold out."""
    ids = (f"p{number:06}" for number in itertools.count())
    return (each for each in ids if Holdout(0).folds_of([each])[0] != Fold.TEST)


def words_for_buckets(buckets: int) -> list[str]:
    """One word for each bucket of the text encoder, in order."""
    found: dict[int, str] = {}
    words = (f"w{number}" for number in itertools.count())
    while len(found) < buckets:
        word = next(words)
        found.setdefault(buckets_of([word], buckets)[0], word)
    return [found[bucket] for bucket in range(buckets)]
