"""A column of cells as one feature's values: in the catalogue's unit, within its range, and NaN otherwise."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedveil.tables.headers import simplify
from fedveil_tasks.nephropathy import kidney
from fedveil_tasks.nephropathy.catalogue import Conversion, Feature, unit_key
from fedveil_tasks.nephropathy.reading.charts import Integers, Mask, Numbers, ranks_of
from fedveil_tasks.nephropathy.reading.units import Unit, Units
from fedveil_tasks.nephropathy.reading.vocabulary import standard_test

# As `choice_key` leaves them.
_MISSING = {"", "-", "na", "nan", "null", "none", "nil", "missing", "unknown", "unk", "notdone", "nd", "pending"}
_NO = ("no", "n", "false", "f", "absent", "negative", "neg")
_YES = ("yes", "y", "true", "t", "present", "positive", "pos")
FLAG_WORDS = {**dict.fromkeys(("0", *_NO), 0), **dict.fromkeys(("1", *_YES), 1)}

_QUANTITY = re.compile(r"([<>]=?|=[<>]?|[≤≥]?) ?([-+]?[.,]?\d(?:[\d.,]{0,30}\d)?) ?(\D.{0,40})?")
_COMPARATORS = {"": "", "=": "", "≤": "<=", "=<": "<=", "≥": ">=", "=>": ">="}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DOTTED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
_GROUPING = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
# A laboratory's flag for high or low.
_NO_UNIT = {"", "h", "l"}

# Enough to put ">300" in the category above 300.
_JUST = 1e-6
# Of one patient and feature. To parse a unit is slow, and no patient may make the reading overrun.
MAX_UNLISTED_UNITS = 4

UNREADABLE = "that cannot be read"
UNKNOWN_WORD = "that the catalogue lacks; say what each means under `values`, or with --value"
AMBIGUOUS = "whose comma or point could mark decimals or thousands; set decimal_comma"
UNKNOWN_UNIT = "in a unit that the catalogue lacks, or without one that is needed"
OPEN_ENDED = "given as a limit, such as <80, that leaves it open whether there is disease"
OUT_OF_RANGE = "out of range"


@dataclass(frozen=True)
class Coded:
    """Texts that repeat: each row's place among the distinct ones. Place 0 is the empty text."""

    places: Integers
    texts: Sequence[str]

    def select(self, rows: Mask | Integers) -> "Coded":
        return Coded(self.places[rows], self.texts)

    def otherwise(self, other: "Coded") -> "Coded":
        """The other's text in each row where this one's is empty."""
        moved = np.array([len(self.texts) + place if text else 0 for place, text in enumerate(other.texts)])
        return Coded(np.where(self.places > 0, self.places, moved[other.places]), [*self.texts, *other.texts])

    def compact(self) -> "Coded":
        """Without the texts that no row has."""
        is_used = np.bincount(self.places, minlength=1) > 0
        is_used[0] = True
        return Coded(
            (np.cumsum(is_used) - 1)[self.places], [self.texts[place] for place in np.flatnonzero(is_used).tolist()]
        )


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
    levels, answers = list(enumerate(feature.levels.items())), standard_test(feature).answers
    standard = {choice_key(code): n for n, (level, _) in levels for code in answers.get(level, ())}
    own = {choice_key(word): n for n, (level, words) in levels for word in (level, *words)}
    return standard | own or dict(FLAG_WORDS)


def choice_key(word: str) -> str:
    """Marks make no difference, except those that grade or limit: "+", "1+" and "<1" are not "" and "1"."""
    try:
        return f"{float(word):.15g}"
    except ValueError:
        return "-" if word.strip() == "-" else simplify(word) + "".join(re.findall("[+<>]", word[:100]))


class Quantities:
    """Reads the cells of one number."""

    def __init__(self, feature: Feature, units: Units, decimal_comma: bool | None, staged_as: str | None) -> None:
        """`staged_as` is the feature's name if KDIGO's categories follow from it."""
        self._feature, self._units, self._decimal_comma, self._staged_as = feature, units, decimal_comma, staged_as

    def read(self, cells: Cells, stated: Coded, patients: Integers) -> Values:
        """A unit in a cell goes before the one that is `stated`, and an empty unit is the catalogue's own."""
        words = cells.words.compact()
        parts = [_split(text) for text in words.texts]
        in_cells = {"": 0}
        places = np.array([in_cells.setdefault(each[2] if each else "", len(in_cells)) for each in parts])
        units, unit_places = self._convert(Coded(places[words.places], list(in_cells)).otherwise(stated), patients)
        factors = np.array([each.factor if each else np.nan for each in units])[unit_places]
        offsets = np.array([each.offset if each else np.nan for each in units])[unit_places]
        with np.errstate(over="ignore"):
            values = cells.numbers * factors + offsets
        problems = {what: np.zeros(len(values), bool) for what in (UNREADABLE, AMBIGUOUS, OPEN_ENDED)}
        problems[UNKNOWN_UNIT] = np.isnan(factors) & ~np.isnan(cells.numbers)

        rows = np.flatnonzero(words.places)
        pairs, places = np.unique(words.places[rows] * len(units) + unit_places[rows], return_inverse=True)
        parsed, reasons = np.full(len(pairs), np.nan), np.full(len(pairs), "", object)
        for number, pair in enumerate(pairs.tolist()):
            word, unit = divmod(pair, len(units))
            try:
                if choice_key(words.texts[word]) not in _MISSING:
                    parsed[number] = self._read_one(parts[word], units[unit])
            except _Refused as refusal:
                reasons[number] = str(refusal)
        values[rows] = parsed[places]
        for what, mask in problems.items():
            mask[rows] = (reasons == what)[places]

        if self._staged_as == "uacr" and (is_molar := np.array([bool(u and u.is_molar) for u in units])).any():
            rows = np.flatnonzero(is_molar[unit_places])
            values[rows] = kidney.keep_category(values[rows], self._per_mg_mmol())
        low, high = self._feature.range
        problems[OUT_OF_RANGE] = (values < low) | (values > high)
        unconverted = cells.numbers[(factors == 1) & np.isfinite(cells.numbers)]
        return Values(np.where(problems[OUT_OF_RANGE], np.nan, values), problems, unconverted)

    def _convert(self, stated: Coded, patients: Integers) -> tuple[list[Unit | None], Integers]:
        """The distinct units, and each row's place among them. The last one is unknown."""
        stated = stated.compact()
        # In the order of their spelling, which is the same whatever other patients have.
        texts, order = np.unique(np.array(stated.texts, object), return_inverse=True)
        places = order[stated.places]
        units = [self._units.listed(text) if text else self._units.own for text in texts]
        rows = np.flatnonzero(np.array([each is None for each in units])[places])
        pairs, pair_of_row = np.unique(patients[rows] * len(texts) + places[rows], return_inverse=True)
        is_within = ranks_of(pairs // len(texts)) < MAX_UNLISTED_UNITS
        for place in np.unique(pairs[is_within] % len(texts)):
            units[place] = self._units.parsed(texts[place])
        places[rows[~is_within[pair_of_row]]] = len(units)
        return [*units, None], places

    def _read_one(self, parts: tuple[str, str, str] | None, unit: Unit | None) -> float:
        """`>5` is just over 5, and `<5` just under, or half of 5 on a log scale. Each is moved into the range."""
        if parts is None or (unit is None and parts[2]):
            raise _Refused(UNREADABLE)
        if unit is None:
            raise _Refused(UNKNOWN_UNIT)
        (comparator, digits, _), (low, high) = parts, self._feature.range
        readings = [number * unit.factor + unit.offset for number in _readings(digits, self._decimal_comma)]
        plausible = [reading for reading in readings if low <= reading <= high] or readings[:1]
        if len(plausible) != 1:
            raise _Refused(AMBIGUOUS if plausible else UNREADABLE)
        value = plausible[0]
        if comparator and self._staged_as:
            # Laboratories report whole numbers, and many write ">59" for 60 or more.
            if (self._staged_as, comparator, value) == ("egfr", ">", 59):
                value = 60
            per_mg_mmol = self._per_mg_mmol() if self._staged_as == "uacr" and unit.is_molar else None
            if not kidney.is_decisive(self._staged_as, comparator, value, per_mg_mmol):
                raise _Refused(OPEN_ENDED)
        if comparator.startswith("<") and value <= high:
            return max(value / 2 if self._feature.log else value - _JUST * (comparator == "<"), low)
        return min(value + _JUST * (comparator == ">"), high) if comparator.startswith(">") else value

    def _per_mg_mmol(self) -> float:
        unit = self._units.find("mg/mmol")
        assert unit
        return unit.factor


def _split(text: str) -> tuple[str, str, str] | None:
    """A cell's comparator, digits and unit."""
    if not (match := _QUANTITY.fullmatch(_GROUPING.sub("", " ".join(text.replace("\u2212", "-").split())))):
        return None
    comparator, digits, unit = match.groups("")
    # "2+" is a dipstick's grade, and "7.5/L" has a unit.
    is_flag = unit_key(unit) in _NO_UNIT and not {"+", "/"} & set(unit)
    return _COMPARATORS.get(comparator, comparator), digits, "" if is_flag else unit.strip()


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


def other_meaning(feature: Feature, cells: Cells, read: Values) -> str | None:
    """What a whole column looks like, if not like this feature. It is only ever advice."""
    numbers = cells.numbers[~np.isnan(cells.numbers)]
    if feature.kind == "flag":
        levels = np.unique(cells.numbers[read.problems[UNKNOWN_WORD] & ~np.isnan(cells.numbers)])
        if len(levels) > 2 or (levels != levels.round()).any():
            return "a measured level or a dose, and not yes or no"
    elif feature.unit and feature.range[0] > 0 and len(numbers) > 2 and np.isin(numbers, range(6)).all():
        return "the grades of a urine dipstick, since it has only whole numbers from 0 to 5"
    return None
