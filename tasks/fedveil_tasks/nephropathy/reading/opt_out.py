"""The list of patients who have opted out. It is matched loosely: to leave out too many is the safe mistake."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from fedveil.errors import FedveilError
from fedveil.tables.headers import simplify

MAX_LIST_CHARACTERS = 2**24


@dataclass(frozen=True)
class OptOuts:
    lines: list[set[str]]
    """For each that is no blank or comment, the ids that it could mean."""

    def __contains__(self, patient: object) -> bool:
        return bool(self.lines) and key_of(str(patient)) in self.keys

    def unmatched(self, ids: list[str]) -> list[int]:
        """The lines that name none of these, from 1."""
        known = set(map(key_of, ids)) if self.lines else set()
        return [number for number, keys in enumerate(self.lines, start=1) if not keys & known]

    @cached_property
    def keys(self) -> set[str]:
        return set().union(*self.lines)


def read_opt_outs(path: Path | None) -> OptOuts:
    if path is None:
        return OptOuts([])
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_LIST_CHARACTERS + 1)
        if "\0" in text or len(text) > MAX_LIST_CHARACTERS:
            raise ValueError
    except OSError as error:
        raise FedveilError(f"opt_out: cannot read {path}: {error.strerror}. No record is read without it.") from None
    except ValueError:
        raise FedveilError(
            f"opt_out: {path} must be UTF-8 text of at most 16 MiB, with an id on each line. "
            "No record is read without it."
        ) from None
    return _parse(text)


# A running job reads the list before each release. An unchanged one is the same object.
@lru_cache(maxsize=4)
def _parse(text: str) -> OptOuts:
    return OptOuts([_ids_in(line) for line in text.splitlines() if line.strip() and not line.startswith("# ")])


def _ids_in(line: str) -> set[str]:
    parts = {line, *re.split(r"[,;\t|]", line), *re.split(r"[,;|\s]", line)}
    # As FHIR refers to a patient.
    parts |= {re.split(r"(?i)urn:uuid:|patient/", part)[-1] for part in parts}
    return {key_of(part) for part in parts if part.strip()}


def key_of(patient: str) -> str:
    """Without letter case, marks, leading zeros, or the .0 of a spreadsheet."""
    bare = re.sub(r"[.,]0+$", "", patient.strip().strip("\"'"))
    return (letters.lstrip("0") or "0") if (letters := simplify(bare)) else bare
