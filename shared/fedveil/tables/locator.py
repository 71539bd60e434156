"""Says where a row lies, in words that lead its owner to it."""

from bisect import bisect_right
from dataclasses import dataclass


@dataclass(frozen=True)
class Locator:
    starts: list[int]
    """The position of the first row of each file or sheet that has any."""
    names: list[str]
    """Empty where there is only one file or sheet."""

    def place_of(self, position: int) -> str:
        """A position counts from 1, through all the files. Titles, headers and blank rows do not count."""
        if not self.names:
            return f"row {position:,} below the header"
        part = bisect_right(self.starts, position) - 1
        return f"row {position - self.starts[part] + 1:,} below the header of {self.names[part]}"
