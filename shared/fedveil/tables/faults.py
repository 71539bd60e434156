"""What can be wrong with one row, and when a fault is that of the whole file."""

from enum import Enum, IntEnum

MAX_ROW_BYTES = 2_000_000
MUCH = 0.2
"""The share of a table or a column whose loss gets a warning."""


class Fault(IntEnum):
    """What is wrong with a row. A row with a positive fault is left out, and one with a negative fault is read."""

    NUL = -2
    STRAY_QUOTE = -1
    SURPLUS = 1
    QUOTE = 2
    ENCODING = 3
    LENGTH = 4
    FRAGMENT = 5
    HEADER = 6
    REPEAT = 7

    @property
    def cause(self) -> str:
        """Words that can follow "rows with"."""
        return _CAUSES[self]


_CAUSES = {
    Fault.NUL: "a NUL byte, read as a space",
    Fault.STRAY_QUOTE: "a stray quote, read as one line (see `multiline_cells`)",
    Fault.SURPLUS: "more fields than the header",
    Fault.QUOTE: "a quote that does not close",
    Fault.ENCODING: "bytes that are not in the encoding (see `encoding`)",
    Fault.LENGTH: f"more than {MAX_ROW_BYTES:,} bytes",
    Fault.FRAGMENT: "too few fields",
    Fault.HEADER: "the header repeated",
    Fault.REPEAT: "a repeat of a row in another file",
}


class Scrutiny(Enum):
    """How far the rows of a file may get it refused. A unit is a trip, or a patient with all their rows."""

    JOB = "job"
    """Never, because the server would learn of it."""
    SITE = "site"
    """Only for a fault that most units share, and never for one unit's."""
    PERSON = "person"
    """For a command whose user reads the answer. One unit is enough, if it is the file's only one."""

    @property
    def spared(self) -> int:
        """How many units may have a fault, even if the file has no others."""
        return int(self is not Scrutiny.PERSON)

    def refuses(self, faulty: int, units: int) -> bool:
        return self is not Scrutiny.JOB and faulty > max(self.spared, units / 2)
