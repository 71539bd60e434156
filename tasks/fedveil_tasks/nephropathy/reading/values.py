"""A column of cells as one feature's values: in the catalogue's unit, within its range, and NaN otherwise."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedveil.tables.headers import simplify
from fedveil_tasks.nephropathy.catalogue import Conversion, Feature, unit_key
from fedveil_tasks.nephropathy.reading.charts import Integers, Mask, Numbers

# As `simplify` leaves them, so that "?", "-" and "." are the empty one.
_MISSING = {"", "na", "nan", "null", "none", "nil", "missing", "unknown", "unk", "notdone", "nd", "pending"}
_NO = ("no", "n", "false", "f", "absent", "negative", "neg")
_YES = ("yes", "y", "true", "t", "present", "positive", "pos")
FLAG_WORDS = {**dict.fromkeys(("0", *_NO), 0), **dict.fromkeys(("1", *_YES), 1)}

_QUANTITY = re.compile(r"([<>≤≥]?)=? ?([-+]?[.,]?\d(?:[\d.,]{0,30}\d)?) ?(\D.{0,40})?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DOTTED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
_GROUPING = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
# A laboratory's flag for high or low.
_NO_UNIT = {"", "h", "l"}

# Enough to put ">300" in the category above 300.
_JUST = 1e-6

UNREADABLE = "that cannot be read"
UNKNOWN_WORD = "that the catalogue lacks; say what each means under `values`, or with --value"
AMBIGUOUS = "whose comma could mark decimals or thousands; set decimal_comma"
UNKNOWN_UNIT = "in a unit that the catalogue lacks"
OUT_OF_RANGE = "out of range"


@dataclass(frozen=True)
class Coded:
    """Texts that repeat: each row's place among the distinct ones. Place 0 is the empty text."""

    places: Integers
    texts: Sequence[str]

    def select(self, rows: Mask | Integers) -> "Coded":
        return Coded(self.places[rows], self.texts)


@dataclass(frozen=True)
class Cells:
    numbers: Numbers
    """Of the cells that hold a plain number."""
    words: Coded
    """Of the others."""

    def select(self, rows: Mask | Integers) -> "Cells":
        return Cells(self.numbers[rows], self.words.select(rows))


@dataclass(frozen=True)
class Values:
    values: Numbers
    problems: dict[str, Mask]
    unconverted: Numbers
    """The plain numbers that were taken to be in the catalogue's own unit."""


class _Refused(Exception):
    pass


def read_choices(feature: Feature, cells: Cells, own_words: Mapping[str, str]) -> Values:
    """A flag is 0 or 1, and a category the number of its level."""
    meanings = choices_of(feature)
    meanings |= {choice_key(word): meanings[choice_key(meaning)] for word, meaning in own_words.items()}
    values, is_unreadable = np.full(len(cells.numbers), np.nan), np.zeros(len(cells.numbers), bool)
    is_number, is_word = ~np.isnan(cells.numbers), cells.words.places > 0
    numbers, number_places = np.unique(cells.numbers[is_number], return_inverse=True)
    words, word_places = np.unique(cells.words.places[is_word], return_inverse=True)
    for rows, places, keys in (
        (is_number, number_places, [f"{number:.15g}" for number in numbers]),
        (is_word, word_places, [choice_key(cells.words.texts[word]) for word in words]),
    ):
        values[rows] = np.array([meanings.get(key, np.nan) for key in keys])[places]
        is_unreadable[rows] = np.array([key not in meanings and key not in _MISSING for key in keys], bool)[places]
    return Values(values, {UNKNOWN_WORD: is_unreadable}, np.zeros(0))


def choices_of(feature: Feature) -> dict[str, int]:
    levels = enumerate(feature.levels.items())
    return {choice_key(word): n for n, (level, words) in levels for word in (level, *words)} or dict(FLAG_WORDS)


def choice_key(word: str) -> str:
    try:
        return f"{float(word):.15g}"
    except ValueError:
        return simplify(word)


def read_quantities(feature: Feature, cells: Cells, units: Coded, decimal_comma: bool | None) -> Values:
    """An empty unit is the catalogue's own."""
    used, unit_places = np.unique(units.places, return_inverse=True)
    conversions = [
        feature.conversions.get(unit_key(units.texts[place])) if units.texts[place] else Conversion() for place in used
    ]
    factors = np.array([each.factor if each else np.nan for each in conversions])[unit_places]
    offsets = np.array([each.offset if each else np.nan for each in conversions])[unit_places]
    with np.errstate(over="ignore"):
        values = cells.numbers * factors + offsets
    problems = {what: np.zeros(len(values), bool) for what in (UNREADABLE, AMBIGUOUS)}
    problems[UNKNOWN_UNIT] = np.isnan(factors) & ~np.isnan(cells.numbers)

    rows = np.flatnonzero(cells.words.places)
    pairs, places = np.unique(cells.words.places[rows] * len(used) + unit_places[rows], return_inverse=True)
    parsed, reasons = np.full(len(pairs), np.nan), np.full(len(pairs), "", object)
    for number, pair in enumerate(pairs.tolist()):
        word, unit = divmod(pair, len(used))
        try:
            parsed[number] = _read_quantity(feature, cells.words.texts[word], conversions[unit], decimal_comma)
        except _Refused as refusal:
            reasons[number] = str(refusal)
    values[rows] = parsed[places]
    for what, mask in problems.items():
        mask[rows] = (reasons == what)[places]

    problems[OUT_OF_RANGE] = (values < feature.range[0]) | (values > feature.range[1])
    unconverted = cells.numbers[(factors == 1) & np.isfinite(cells.numbers)]
    return Values(np.where(problems[OUT_OF_RANGE], np.nan, values), problems, unconverted)


def _read_quantity(feature: Feature, text: str, conversion: Conversion | None, decimal_comma: bool | None) -> float:
    """`>5` is just over 5, and `<5` just under, or half of 5 on a log scale. Each is moved into the range."""
    if simplify(text) in _MISSING:
        return math.nan
    if not (match := _QUANTITY.fullmatch(_GROUPING.sub("", " ".join(text.replace("\u2212", "-").split())))):
        raise _Refused(UNREADABLE)
    bound, digits, unit = match.groups("")
    if unit_key(unit) not in _NO_UNIT and not (conversion := feature.conversions.get(unit_key(unit))):
        raise _Refused(UNREADABLE)
    if conversion is None:
        raise _Refused(UNKNOWN_UNIT)
    low, high = feature.range
    readings = [number * conversion.factor + conversion.offset for number in _readings(digits, decimal_comma)]
    plausible = [reading for reading in readings if low <= reading <= high] or readings[:1]
    if len(plausible) != 1:
        raise _Refused(AMBIGUOUS if plausible else UNREADABLE)
    value = plausible[0]
    if bound in ("<", "≤") and value <= high:
        return max(value / 2 if feature.log else value - _JUST * (bound == "<"), low)
    return min(value + _JUST * (bound == ">"), high) if bound in (">", "≥") else value


def _readings(digits: str, decimal_comma: bool | None) -> list[float]:
    spellings = []
    if _THOUSANDS.fullmatch(digits) and not decimal_comma:
        spellings.append(digits.replace(",", ""))
    if _DOTTED_THOUSANDS.fullmatch(digits) and (decimal_comma or "," in digits or digits.count(".") > 1):
        spellings.append(digits.replace(".", "").replace(",", "."))
    elif digits.count(",") + digits.count(".") <= 1 and not (spellings and decimal_comma is False):
        spellings.append(digits.replace(",", "."))
    return [float(spelling) for spelling in spellings]


def scaled(feature: Feature, values: Numbers) -> Numbers:
    """How many of the catalogue's scales each value lies from its centre."""
    if feature.log:
        return np.log(np.maximum(values, feature.centre / 1e3) / feature.centre) / feature.scale
    return (values - feature.centre) / feature.scale


def judge_unit(feature: Feature, numbers: Numbers) -> tuple[bool, str | None]:
    """Whether most numbers lie far from what is typical, and the unit in which they would not."""
    if not len(numbers) or not feature.unit:
        return False, None
    middle = np.median(numbers)

    def distance(conversion: Conversion) -> float:
        value = middle * conversion.factor + conversion.offset
        return (
            float(abs(scaled(feature, np.array(value)))) if feature.range[0] <= value <= feature.range[1] else math.inf
        )

    own = distance(Conversion())
    best = min(feature.units, key=lambda unit: distance(feature.units[unit]), default=None)
    if best is not None and own > 3 and distance(feature.units[best]) < 2:
        return True, best
    return own == math.inf, None
