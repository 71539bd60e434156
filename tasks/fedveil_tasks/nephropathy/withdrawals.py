"""Follows the opt-out list while a job runs."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedveil.plugin.source import Source
from fedveil_tasks.nephropathy.images.cache import forget_patients
from fedveil_tasks.nephropathy.reading.charts import Integers
from fedveil_tasks.nephropathy.reading.opt_out import OptOuts, key_of, read_opt_outs
from fedveil_tasks.nephropathy.source import NephropathySource


class Withdrawals:
    """A patient who has left a job stays out of it, also if their line is taken off the list."""

    def __init__(self, ids: Sequence[Sequence[str]], left_out: int, cache_folder: Path) -> None:
        """`ids` has all the ids of each of the job's patients. `left_out` is how many had opted out before it."""
        self.count = left_out
        self._cache_folder = cache_folder
        self._followed: OptOuts | None = None
        # Indexed now, so that to follow the list later takes time by its length and not by the patients'.
        self._staying: dict[str, list[int]] = defaultdict(list)
        for place, own in enumerate(ids):
            for each in own:
                self._staying[key_of(each)].append(place)
        self._left: set[int] = set()

    def new_in(self, source: Source) -> Integers | None:
        """The places of the patients who have newly opted out, or None if the list is as it was."""
        assert isinstance(source, NephropathySource)
        if source.opt_out is None or (listed := read_opt_outs(source.opt_out)) is self._followed:
            return None
        forget_patients(self._cache_folder, listed)
        leaving = {place for key in listed.keys for place in self._staying.pop(key, ())} - self._left
        self._left |= leaving
        self._followed, self.count = listed, self.count + len(leaving)
        return np.array(sorted(leaving), np.int64)
