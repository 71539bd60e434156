"""Reads a loaded column as numbers, dates or levels. Each cell is read by itself, so no row changes another's value."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedveil.tables.ids import SPELLING, spell_ids
from fedveil.tables.loading import Loaded

Mask = NDArray[np.bool_]

_MISSING = ["na", "n/a", "#n/a", "nan", "null", "none", "missing", "unknown", "?", "-", ".", r"\n"]
_YES, _NO = ["yes", "y", "true", "t"], ["no", "n", "false", "f"]
_COMMA_OR_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"
_GROUPED = r"[-+]?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{point}]\d+)?"
# pandas counts nanoseconds, which reach from 1677 to 2262.
_MOST_SECONDS = 9e9


def is_stated(loaded: Loaded, column: str) -> Mask:
    """Which cells claim to hold a value."""
    missing = ", ".join(f"'{word}'" for word in _MISSING)
    return loaded.fetch(f"coalesce(lower({column}) NOT IN ({missing}), false)")


def is_ambiguous(loaded: Loaded, column: str) -> Mask:
    """Which cells are spelt as 1,200 is."""
    return loaded.fetch(f"coalesce(regexp_full_match({column}, '{_COMMA_OR_THOUSANDS}'), false)")


def numbers_in(loaded: Loaded, column: str, decimal_comma: bool | None) -> NDArray[np.float64]:
    """Yes and no are 1 and 0. What is no finite number is NaN."""
    text = f"replace({column}, '\u2212', '-')"
    thousands, point = ".," if decimal_comma else ",."
    unsure = f"regexp_full_match({text}, '{_COMMA_OR_THOUSANDS}')" if decimal_comma is None else "false"
    numbers = loaded.fetch(
        f"""coalesce(CASE
            WHEN {unsure} THEN NULL
            WHEN regexp_full_match({text}, '{_GROUPED.format(thousands=thousands, point=point)}')
                THEN try_cast(replace(replace({text}, '{thousands}', ''), ',', '.') AS DOUBLE)
            WHEN lower({column}) IN {_YES} THEN 1
            WHEN lower({column}) IN {_NO} THEN 0
            ELSE try_cast(replace({text}, ',', '.') AS DOUBLE)
        END, 'NaN')::DOUBLE"""
    )
    return np.where(np.isfinite(numbers), numbers, np.nan)


def dates_in(loaded: Loaded, column: str) -> NDArray[np.datetime64]:
    """It needs the macro of `define_stamp`. A time with an offset is given in UTC, and a bare year is its first day."""
    text = rf"regexp_replace({column}, '^(\d{{4}})(\.0)?$', '\1-01-01')"
    seconds = loaded.fetch(f"coalesce(floor(try(stamp({text})) / 2), 'NaN')::DOUBLE")
    is_read = np.abs(seconds) < _MOST_SECONDS
    moments = np.where(is_read, seconds, 0).astype(np.int64).astype("datetime64[s]")
    return np.where(is_read, moments, np.datetime64("NaT")).astype("datetime64[ns]")


def levels_in(loaded: Loaded, column: str, levels: tuple[str, ...]) -> pd.Categorical:
    """Letter case is ignored, and 1.0 is the level 1. The categories are the levels, whatever the table holds."""
    codes = {spelt: code for code, spelt in enumerate(spell_ids(*levels))}
    cells = loaded.fetch(f"coalesce({SPELLING.format(column)}, '')")
    return pd.Categorical.from_codes(np.array([codes.get(cell, -1) for cell in cells], np.int64), list(levels))
