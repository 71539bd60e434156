"""Units of measure. Those that a catalogue lists match in any spelling, and any other is parsed as UCUM."""

import re
import threading
import unicodedata
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from fedveil_tasks.nephropathy.catalogue import Conversion, Feature, unit_key
from fedveil_tasks.nephropathy.reading.vocabulary import standard_test

UNSTATED = "?"
"""Stands for a unit that is not known, and that need not be the catalogue's own."""
_MAX_CHARACTERS = 60
# How people and OMOP write what UCUM writes otherwise. They are applied in this order, in any letter case.
_RESPELLINGS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"(\bper |\s)+", lambda match: "/" if "per" in match[0].lower() else ""),
        # An eGFR is for a standard body surface, which is no part of its dimension.
        (r"(?<=[a-z])[/.*(]+(173\.10\*-2\.m2|\{1\.73\}m|1[.,]73?[._]?(m\^?2|sqm|m)?)\)?(bsa)?$", ""),
        # What is in braces has no meaning for the unit (UCUM, section 6).
        (r"[/.]\{[^{}]*\}(?=[/.]|$)|\{[^{}]*\}", ""),
        (r"(?<=g)alb(umin)?|(?<=[gl%])(of)?(total)?(cr|crea|creat|creatinine|hb|hgb)\.?$", ""),
        ("μ|mc(?=g|l|mol)|micro", "u"),
        (r"^[x\u00d7*]?10(\^|\*{1,2}|e)?(?=[1-9]/|12/)", "10*"),
        (r"^(k|thou(sand)?s?|[x\u00d7]?1,?000)/", "10*3/"),
        (r"^(cells|count|beats)/", "/"),
        (r"/(cu\.?mm|cmm)$", "/mm3"),
        (r"(?<=[a-z])\^", ""),
        (r"g%$", "g/dL"),
        (r"/100ml$", "/dL"),
        (r"\[u\]", "U"),
        (r"^iu/", "[IU]/"),
        (r"10\*-3\.eq|meq", "meq"),
        (r"^mmhg$", "mm[Hg]"),
        (r"^(years?|yrs?|y)$", "a"),
        (r"^months?$", "mo"),
        (r"^weeks?$", "wk"),
        (r"^days?$", "d"),
        (r"^(in|inch|inches)$", "[in_i]"),
    )
]
# A unit has a letter or a per cent sign. A long exponent would take long to work out.
_PARSED = re.compile(r"(?=.*[A-Za-z%])(?!.*[^\d/.(]\d{3})(?!.*\d{8})[!-~]{1,30}")
# UCUM reads 1.7 as one times seven, and 1/2 as a half. In an export, such a number is a slip or a part of the value.
_ODD_FACTOR = re.compile(r"(^|[/.(])(?!10*(?!\d))\d")
# Where these differ, equal dimensions mislead: mmol/mol is no mg/g, and an equivalent is not always a mole.
_KINDS = ("mol", "eq", "[iu]")

_lock = threading.Lock()


@dataclass(frozen=True)
class Unit:
    """The catalogue's value is factor * theirs + offset."""

    factor: float = 1.0
    offset: float = 0.0
    is_molar: bool = False


class Units:
    """The units that one feature's values can have."""

    def __init__(self, feature: Feature) -> None:
        listed = {text: _unit_of(text, each) for text, each in {feature.unit: Conversion(), **feature.units}.items()}
        self._anchors = [(_respell(text), unit) for text, unit in listed.items() if text]
        self._listed = {unit_key(text): unit for text, unit in [*self._anchors, *listed.items()]}
        for text, (multiple, other) in standard_test(feature).units.items():
            if unit := self.listed(other):
                self._listed.setdefault(unit_key(text), Unit(unit.factor * multiple, unit.offset))
        self.own = listed[feature.unit]

    def listed(self, text: str) -> Unit | None:
        """Matches without the parser, and so takes microseconds."""
        if len(text) > _MAX_CHARACTERS or text == UNSTATED:
            return None
        return self._listed.get(unit_key(text)) or self._listed.get(unit_key(_respell(text)))

    def parsed(self, text: str) -> Unit | None:
        """A multiple of a listed unit. It takes milliseconds, and a second the first time."""
        if len(text) > _MAX_CHARACTERS:
            return None
        respelt = _respell(text)
        # No laboratory means megagrams by Mg, so small letters go first.
        for spelling in dict.fromkeys([respelt.lower(), respelt]):
            if theirs := _measure(spelling):
                for anchor, unit in self._anchors:
                    if (ours := _measure(anchor)) and ours[1] == theirs[1]:
                        return Unit(float(f"{theirs[0] / ours[0]:.12g}") * unit.factor, unit.offset, unit.is_molar)
        return None

    def find(self, text: str) -> Unit | None:
        return self.listed(text) or self.parsed(text)


def _unit_of(text: str, conversion: Conversion) -> Unit:
    return Unit(conversion.factor, conversion.offset, "mol" in text.lower())


@lru_cache(maxsize=1024)
def _respell(text: str) -> str:
    # The normal form would turn the exponent of 10 to the ninth into a digit of 109, which the patterns expect too.
    text = unicodedata.normalize("NFKC", text)
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return text


@lru_cache(maxsize=1024)
def _measure(code: str) -> tuple[float, object] | None:
    """A UCUM code's size in base units, and what it measures."""
    if not _PARSED.fullmatch(code) or _ODD_FACTOR.search(code):
        return None
    with _lock:
        registry = _registry()
        try:
            quantity = registry.from_ucum(code).to_base_units()
            size = float(quantity.magnitude)
        except Exception:
            # The parser and the converter have no one error for a code that is no unit.
            return None
    return (size, (quantity.dimensionality, [kind in code.lower() for kind in _KINDS])) if size > 0 else None


@cache
def _registry() -> Any:
    # Imported here, because it is slow to load and most exports have only listed units.
    from ucumvert import PintUcumRegistry

    return PintUcumRegistry()
