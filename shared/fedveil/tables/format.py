"""The settings that say how a table was saved. Quick to import."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from fedveil.config import Label, Section

DateOrder = Literal["month-first", "day-first", "year-first"]


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is no encoding; use a name such as utf-8, cp932 or cp1252") from None
    return name


class TableFormat(Section):
    encoding: Annotated[str, AfterValidator(_check_encoding)] = "utf-8"
    sheets: tuple[Label, ...] = ()
    header: str | None = Field(default=None, min_length=1, max_length=10_000)
    """The header line that a text file lacks. It shows the separator too, so that no row has to."""
    multiline_cells: bool | None = None
    """Whether a quoted CSV cell may span lines. If that is not stated, it may unless its last line looks like a row."""
    value_labels: bool = Field(default=True, exclude_if=bool)
    """Whether a Stata or SPSS value that has a label is read as that label, or else as its code."""
