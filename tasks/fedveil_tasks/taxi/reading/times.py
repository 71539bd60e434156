"""The times at which trips start and end."""

from pathlib import Path

import numpy as np

from fedveil.errors import FedveilError
from fedveil.tables.dates import define_stamp, first_time
from fedveil.tables.format import DateOrder
from fedveil.tables.loading import Loaded
from fedveil_tasks.taxi.reading.clock import Stamps

_NOT_A_TIME = np.iinfo(np.int64).min


def read_stamps(loaded: Loaded, end: str, order: DateOrder | None, timezone: str, *, in_utc: bool) -> Stamps:
    """Each row by itself. Without an `order`, 01/02/2019 and 13/02/2019 alike are NaT."""
    define_stamp(loaded, order, timezone)
    readings = {f"{end}_wall": "wall({})", f"{end}_utc": "utc({})", f"{end}_text": "stamp({})"}
    cases = [f"WHEN {name} NOTNULL THEN {sql.format(name)}" for name, sql in readings.items() if name in loaded.columns]
    # One number for the seconds and whether they are UTC, so that the text is read only once.
    packed = loaded.fetch(f"coalesce(try(CASE {' '.join(cases)} END), {_NOT_A_TIME})::BIGINT")
    seconds = (packed >> 1).view("datetime64[s]")
    is_plausible = (seconds >= np.datetime64("1900-01-01")) & (seconds < np.datetime64("2201-01-01"))
    seconds[~is_plausible] = np.datetime64("NaT")
    says_utc = f"{end}_says_utc" in loaded.columns and loaded.numbers(f"{end}_says_utc") == 1
    return Stamps(seconds, (packed & 1).astype(bool) | in_utc | says_utc)


def require_clock(path: Path, loaded: Loaded) -> None:
    """Refuses a table of bare dates, which would put every trip at midnight."""
    example = first_time(loaded, "true")
    if example and not first_time(
        loaded, r"regexp_matches(start_text, '[:時]| \d\d?\.\d\d|^\d{9}|^\d{5}[.,]\d*[1-9]')"
    ):
        raise FedveilError(
            f"The times in {path}, such as {example[:40]!r}, have no time of day that can be read. Save them in a "
            "form such as 2019-01-31 15:04, or name the column of clock times with --column pickup_time=HEADER."
        )
