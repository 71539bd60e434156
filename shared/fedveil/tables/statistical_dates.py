"""Stata, SPSS and SAS store a date as a count. Only the format in which a column is shown says what it counts."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Literal

Program = Literal["Stata", "SPSS", "SAS"]
Writer = Callable[[float], str]

_1960, _GREGORIAN = datetime(1960, 1, 1), datetime(1582, 10, 14)
_DAY = 86_400


def _days(count: float) -> str:
    return (_1960 + timedelta(count)).date().isoformat()


def _moments(epoch: datetime, per_second: int = 1) -> Writer:
    def write(count: float) -> str:
        return (epoch + timedelta(milliseconds=round(count / per_second * 1000))).isoformat(" ", "seconds")

    return write


def _clock(seconds: float) -> str:
    """A count that is no time of day is a duration, and stays a number of seconds."""
    return _moments(_1960)(seconds)[11:] if 0 <= seconds < _DAY else str(seconds)


def _periods(per_year: int) -> Writer:
    """Stata's weeks, months, quarters and half years, each as its first day."""

    def write(count: float) -> str:
        years, period = divmod(int(count), per_year)
        month, weeks = (1, period) if per_year == 52 else (1 + period * 12 // per_year, 0)
        return (datetime(1960 + years, month, 1) + timedelta(weeks=weeks)).date().isoformat()

    return write


# The first pattern that matches the start of a format decides.
_FORMATS: dict[Program, tuple[tuple[str, Writer], ...]] = {
    "Stata": (
        (r"%-?t[cC][Hh]{2}[^DdNnYyC]*$", lambda count: _clock(count / 1000 % _DAY)),
        (r"%-?t[cC]", _moments(_1960, 1000)),
        (r"%-?t?d", _days),
        *((rf"%-?t{letter}", _periods(count)) for letter, count in (("w", 52), ("m", 12), ("q", 4), ("h", 2))),
    ),
    "SPSS": (
        (r"DATETIME|YMDHMS", _moments(_GREGORIAN)),
        (r"[AEJS]?DATE|QYR|MOYR|WKYR", lambda count: _moments(_GREGORIAN)(count)[:10]),
        (r"TIME", _clock),
    ),
    "SAS": (
        (r"(?i)DATETIME|DATEAMPM|MDYAMPM|DT[DMWY]|([BE]|IS)8601D[NTXZ]|NLDATM|EURDFDT", _moments(_1960)),
        (r"(?i)TIME|TOD|HHMM|([BE]|IS)8601T[MXZ]|NLTIM", _clock),
        (
            r"(?i)DATE|DDMMYY|MMDDYY|YYM|MMYY|MONYY|YYQ|YEAR|JULIAN|WEEKDAT|WORDDAT|([BE]|IS)8601DA|NLDATE|EURDF|NENGO",
            _days,
        ),
    ),
}

# Without a format, these could be the program's own count from 1960, a spreadsheet's days or Unix time.
_UNSURE_COUNTS = {"Stata": r"-?(\d{5}|\d{13})([.]\d+)?", "SAS": r"-?(\d{5}|\d{9,10})([.]\d+)?"}


def mark_unsure_date(program: Program, number: str) -> str:
    """For a number in a column of dates that has no date format. A year, or one such as 20190131, stays as it is."""
    is_unsure = program in _UNSURE_COUNTS and re.fullmatch(_UNSURE_COUNTS[program], number)
    return f"a count with no {program} date format" if is_unsure else number


def date_writer(program: Program, shown_as: str) -> Writer | None:
    """What writes the counts of a column in this format as ISO text. It is None for a column of plain numbers."""
    writer = next((writer for pattern, writer in _FORMATS[program] if re.match(pattern, shown_as)), None)
    if writer is None:
        return None

    def write(count: float) -> str:
        try:
            return writer(count)
        except (OverflowError, ValueError):
            # Unlike an empty cell, this is counted as a value that could not be read.
            return "out of range"

    return write
