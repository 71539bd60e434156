"""The catalogue: what every hospital calls each input, in what unit, and how it is scaled. All of it is public."""

import hashlib
import re
import tomllib
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fedveil import config
from fedveil.config import Label, Section
from fedveil.errors import FedveilError
from fedveil.tables.headers import simplify

DEFAULT_CATALOGUE = "dkd-1"
MAX_CATALOGUE_CHARACTERS = 48 * 1024
_SHIPPED = Path(__file__).with_name("catalogues")


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name):
        raise ValueError("a name is up to 40 small letters, digits and _, and starts with a letter")
    return name


Name = Annotated[str, AfterValidator(_check_name)]
Modality = Literal["fundus", "histology"]
MODALITIES: tuple[Modality, ...] = ("fundus", "histology")

LABEL, EVENT, FOLLOW_UP = "label", "event", "follow_up"
KDIGO_UNITS = {"creatinine": "mg/dL", "egfr": "mL/min/1.73m2", "uacr": "mg/g"}
ID_HEADERS = ("patient_id", "person_id", "subject_id", "patient", "mrn", "id")
# The columns of a patient table that are no feature, with their usual headers.
_OTHER_HEADERS = {
    "id": ID_HEADERS,
    "index_date": ("index_date", "visit_date", "baseline_date", "exam_date", "date"),
    "first_seen": ("first_seen", "first_seen_date", "first_visit", "registered"),
    "birth_date": ("birth_date", "date_of_birth", "dob", "year_of_birth", "birth_year"),
    "text": ("text", "note", "notes", "note_text"),
    "fundus": ("fundus", "fundus_file"),
    "histology": ("histology", "histology_file"),
}


def unit_key(unit: str) -> str:
    """`µmol/L`, `umol/l` and `UMOL_L` are one unit."""
    return simplify(unit.replace("%", "pct")).replace("μ", "u")


class Conversion(Section):
    """The catalogue's value is factor * theirs + offset."""

    factor: float = Field(default=1.0, gt=0)
    offset: float = 0.0
    aliases: tuple[Label, ...] = ()
    """Headers and codes that mean this unit without naming it."""


class Feature(Section):
    title: Label
    kind: Literal["number", "flag", "category"] = "number"
    aliases: tuple[Label, ...] = ()
    loinc: tuple[Label, ...] = ()
    snomed: tuple[Label, ...] = ()
    """Diagnoses that set a flag."""
    unit: str = Field(default="", max_length=40)
    units: dict[Label, Conversion] = Field(default_factory=dict)
    range: tuple[float, float] = (0, 1)
    centre: float = 0.0
    """The typical value, which also stands in for a missing one."""
    scale: float = Field(default=1.0, gt=0)
    log: bool = False
    """Whether the input is log(value / centre) / scale, and not (value - centre) / scale."""
    levels: dict[Name, tuple[Label, ...]] = Field(default_factory=dict, max_length=50)

    @model_validator(mode="after")
    def _check(self) -> Self:
        low, high = self.range
        if self.kind == "number" and not {"range", "centre", "scale"} <= self.model_fields_set:
            raise ValueError("a number needs range, centre and scale")
        if self.kind != "number" and (self.units or self.log or "range" in self.model_fields_set):
            raise ValueError("only a number has units, a range or log")
        if low >= high:
            raise ValueError("write range as [least, most]")
        if not low <= self.centre <= high:
            raise ValueError("centre must lie within range")
        if self.log and (low < 0 or self.centre <= 0):
            raise ValueError("with log, centre is above 0, and range does not start below 0")
        if (self.kind == "category") != (len(self.levels) > 1) or (self.snomed and self.kind != "flag"):
            raise ValueError("a category, and nothing else, has two or more levels; only a flag has snomed codes")
        return self

    def headers(self, name: str) -> dict[str, str | None]:
        """Its usual headers, best first, each with the unit that it states."""
        units = [self.unit, *self.units]
        found: dict[str, str | None] = {}
        for stem in (name, *self.aliases, self.title):
            found.setdefault(simplify(stem), None)
            for unit in filter(None, units):
                # The one spelling that `simplify` keeps apart is the micro sign.
                for ending in (unit_key(unit), re.sub("u(?=mol|l$|g)", "μ", unit_key(unit))):
                    found.setdefault(simplify(stem) + ending, unit)
        return found | {simplify(alias): unit for unit, each in self.units.items() for alias in each.aliases}


class Detection(Section):
    title: Label
    aliases: tuple[Label, ...] = ()
    at_least: float | None = None
    """For a label that is a grade: the least that counts as present."""
    rule: Literal["kdigo"] | None = None
    """Gives the label where the table does not."""
    defined_by: tuple[Name, ...] = ()
    """Features that are read, and are never inputs."""


class Progression(Section):
    title: Label
    event: tuple[Label, ...] = ()
    years: tuple[Label, ...] = ()
    """Headers of the time from the index date to the event, or else to the end of follow-up."""
    months: tuple[Label, ...] = ()
    days: tuple[Label, ...] = ()


class Leaks(Section):
    columns: tuple[Label, ...] = ()
    """Headers that give the outcome away. No site can map one to an input."""
    words: tuple[Label, ...] = ()
    """Text that does. A word that starts with one of these is dropped."""


class Catalogue(Section):
    version: Literal[1]
    name: Label
    headers: dict[
        Literal["id", "index_date", "first_seen", "birth_date", "text", "fundus", "histology"], tuple[Label, ...]
    ] = Field(default_factory=dict)
    """More headers for these columns. They go before the usual ones."""
    folders: dict[Modality, Name] = Field(default_factory=dict)
    """Beside the table, where the images that it names usually lie."""
    detection: Detection | None = None
    progression: Progression | None = None
    leaks: Leaks = Leaks()
    features: dict[Name, Feature] = Field(default_factory=dict, max_length=500)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.detection or self.progression):
            raise ValueError("give [detection], [progression] or both")
        if taken := self.features.keys() & {*_OTHER_HEADERS, LABEL, EVENT, FOLLOW_UP, "site"}:
            raise ValueError(f"no feature may be named {min(taken)}")
        if unknown := set(self.defining) - self.features.keys():
            raise ValueError(f"detection.defined_by names {min(unknown)}, which is no feature")
        if self.detection and self.detection.rule:
            self._check_kdigo()
        owners: dict[str, str] = {}
        for key, owner in self._claims():
            if owners.setdefault(key, owner) != owner:
                raise ValueError(f"{owners[key]} and {owner} both go by {key!r}")
        return self

    def _check_kdigo(self) -> None:
        sex = self.features.get("sex")
        has_units = all(name in self.defining and self.features[name].unit == u for name, u in KDIGO_UNITS.items())
        if not (has_units and "age" in self.features and sex and {"female", "male"} <= sex.levels.keys()):
            needed = ", ".join(f"{name} in {unit}" for name, unit in KDIGO_UNITS.items())
            raise ValueError(f"the rule kdigo needs age, sex with the levels female and male, and defined_by {needed}")

    def _claims(self) -> Iterator[tuple[str, str]]:
        yield from ((simplify(header), role) for role, headers in self.usual_headers.items() for header in headers)
        yield from ((simplify(header), "leaks.columns") for header in self.leaks.columns)
        for name, feature in self.features.items():
            yield from ((f"code {code}", name) for code in (*feature.loinc, *feature.snomed))

    @property
    def defining(self) -> tuple[str, ...]:
        return self.detection.defined_by if self.detection else ()

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.features if name not in self.defining]

    @cached_property
    def columns(self) -> dict[str, Feature]:
        """The features, and then the outcomes, which are read in the same way."""
        columns = dict(self.features)
        if found := self.detection:
            grade = {} if found.at_least is None else {"kind": "number", "range": (-1e6, 1e6)}
            columns[LABEL] = Feature(title=found.title, kind="flag", aliases=found.aliases).model_copy(update=grade)
        if course := self.progression:
            columns[EVENT] = Feature(title=course.title, kind="flag", aliases=course.event)
            units = {
                "months": Conversion(factor=1 / 12, aliases=course.months),
                "days": Conversion(factor=1 / 365.25, aliases=course.days),
            }
            columns[FOLLOW_UP] = Feature(
                title="Follow-up", aliases=course.years, unit="years", units=units, range=(0, 100), centre=3, scale=3
            )
        return columns

    @cached_property
    def usual_headers(self) -> dict[str, tuple[str, ...]]:
        own: dict[str, tuple[str, ...]] = {role: headers for role, headers in self.headers.items()}  # noqa: C416
        others = {role: (*own.get(role, ()), *usual) for role, usual in _OTHER_HEADERS.items()}
        return others | {name: tuple(feature.headers(name)) for name, feature in self.columns.items()}

    @cached_property
    def unit_headers(self) -> dict[str, tuple[str, ...]]:
        """Of the column that gives each row's unit of a number, under the role unit_of_NAME."""
        return {
            f"unit_of_{name}": tuple(
                form.format(stem)
                for form in ("{} unit", "{} units", "{} uom", "unit {}", "units {}", "unit of {}")
                for stem in (name, *each.aliases, each.title)
            )
            for name, each in self.features.items()
            if each.unit
        }

    def gives_outcome_away(self, header: str) -> bool:
        """Of a header or a code."""
        return simplify(header) in self._leaks

    @cached_property
    def _leaks(self) -> set[str]:
        leaks = list(self.leaks.columns)
        for name in self.columns.keys() - self.inputs:
            leaks += [*self.usual_headers[name], *self.columns[name].loinc, *self.columns[name].snomed]
        return set(map(simplify, leaks))


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def read_catalogue(name: str, folder: Path = Path()) -> str:
    """The text of one that ships with Fedveil, or of a file. Line ends do not change it."""
    path = _SHIPPED / f"{name}.toml" if name in shipped_names() else folder / name
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CATALOGUE_CHARACTERS + 1)
    except (OSError, ValueError):
        raise FedveilError(
            f"catalogue: {str(path)!r} is no UTF-8 file that can be read, and none of: {', '.join(shipped_names())}."
        ) from None
    if len(text) > MAX_CATALOGUE_CHARACTERS:
        raise FedveilError(f"{path} is larger than the limit of {MAX_CATALOGUE_CHARACTERS // 1024} KiB.")
    return text


def hash_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@lru_cache(maxsize=8)
def parse_catalogue(text: str) -> Catalogue:
    try:
        return config.check(Catalogue, tomllib.loads(text), "The catalogue")
    except (ValueError, RecursionError) as error:
        raise FedveilError(f"The catalogue is not valid TOML: {error}.") from None
