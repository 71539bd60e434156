"""What the codes of tests and diagnoses mean for a catalogue: its own, a site's, and their standard equivalents."""

import re
import tomllib
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from fedveil.tables.headers import simplify
from fedveil_tasks.nephropathy.catalogue import Catalogue, Feature

_LOINC = re.compile(r"\d{1,7}-\d")
# Without a system, only a code with its point is plainly ICD and no code of the site's own.
_DOTTED_ICD_10 = re.compile(r"[A-Z]\d[\dA-Z]\.[\dA-Z]{1,4}")
_DOTTED_ICD_9 = re.compile(r"(\d{3}|V\d\d)\.\d\d?")
_ICD_10 = re.compile(r"[A-Z]\d[\dA-Z]{1,5}")
_ICD_9 = re.compile(r"[\dVE]\d{2,4}")
_MAX_NAME_CHARACTERS = 500


class System(Enum):
    LOINC = auto()
    SNOMED = auto()
    ICD_10 = auto()
    ICD_9 = auto()
    UNSTATED = auto()
    OTHER = auto()


Coding = tuple[System, str]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Test(_Entry):
    loinc: list[str] = []
    implied: dict[str, list[str]] = Field(default={}, alias="in")
    unitless: list[str] = []
    lesser: list[list[str]] = []
    by_race: list[str] = []
    units: dict[str, tuple[float, str]] = {}
    answers: dict[str, list[str]] = {}

    @property
    def codes(self) -> set[str]:
        return set(self.loinc).union(*self.implied.values(), self.unitless, *self.lesser, self.by_race)


class _Diagnosis(_Entry):
    icd10: re.Pattern[str]
    icd10_vague: re.Pattern[str] | None = None
    icd9: re.Pattern[str]
    icd9_vague: re.Pattern[str] | None = None
    snomed: set[str]
    includes: str | None = None
    words: re.Pattern[str]
    but: re.Pattern[str] | None = None


class _Standards(_Entry):
    tests: dict[str, _Test]
    diagnoses: dict[str, _Diagnosis]
    omop: dict[str, dict[str, str]]


@cache
def standards() -> _Standards:
    return _Standards.model_validate(tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")))


def standard_test(feature: Feature) -> _Test:
    """The entry that shares a code with the feature, or else an empty one."""
    return next((test for test in standards().tests.values() if test.codes & set(feature.loinc)), _Test())


@dataclass(frozen=True)
class Test:
    """What one code measures."""

    feature: str
    unit: str = ""
    """Of values that state none."""
    needs_unit: bool = False
    tier: int = 0
    """Of one day's values, those of the lowest tier count."""
    is_by_race: bool = False


@dataclass(frozen=True)
class Diagnosed:
    """What one diagnosis says of the catalogue's flags."""

    present: frozenset[str] = frozenset()
    unknown: frozenset[str] = frozenset()
    """The flags that it may or may not set, and which therefore cannot be "no"."""
    is_understood: bool = True


class Vocabulary:
    def __init__(self, catalogue: Catalogue, own_codes: Mapping[str, str], *, all_diagnoses_mapped: bool) -> None:
        features = catalogue.features
        self.flags = [name for name, feature in features.items() if feature.snomed]
        """Those that are "no" without a diagnosis."""
        self._features, self._all_diagnoses_mapped = features, all_diagnoses_mapped
        self._own = {_own_key(code): name for code, name in own_codes.items()}
        self._tests: dict[str, Test] = {}
        self._names: dict[str, Test] = {}
        for name, feature in features.items():
            self._tests = _tests_of(name, standard_test(feature)) | self._tests
            self._names |= {header: Test(name, unit or "") for header, unit in feature.headers(name).items()}
        for name, feature in features.items():
            for code in (*feature.loinc, *feature.snomed):
                if code not in self._tests or self._tests[code].feature != name:
                    self._tests[code] = Test(name, feature.headers(name).get(simplify(code)) or "")

        self._diagnoses: dict[str, _Diagnosis] = {}
        self._snomed: dict[str, set[str]] = {}
        for name in self.flags:
            own = set(features[name].snomed)
            if entry := next((each for each in standards().diagnoses.values() if each.snomed & own), None):
                self._diagnoses[name] = entry
                own |= entry.snomed | (standards().diagnoses[entry.includes].snomed if entry.includes else set())
            for code in own:
                self._snomed.setdefault(code, set()).add(name)

    @property
    def diagnosis_codes(self) -> list[str]:
        """The concepts of SNOMED CT that set a flag."""
        return sorted(self._snomed)

    def test(self, code: str, system: System = System.UNSTATED) -> Test | None:
        """A standard code counts only in its own system. One of the site's counts in any."""
        standard = self._tests.get(code) if system in (System.LOINC, System.SNOMED, System.UNSTATED) else None
        if self._own and (name := self._own.get(_own_key(code))):
            return Test(name, standard.unit if standard and standard.feature == name else "")
        return standard

    def test_named(self, text: str, ignored: Container[str]) -> Test | None:
        """For a table of labs, which may also name a test by its usual header, unless its feature is `ignored`."""
        # Without its hyphen, a LOINC code could be any number of the site's own.
        named = None if text.isdigit() else self._names.get(simplify(text))
        return self.test(text) or (named if named and named.feature not in ignored else None)

    def diagnose(self, codings: Iterable[Coding], name: str) -> Diagnosed:
        """The codings are those of one diagnosis, which is understood if any of them is."""
        present: set[str] = set()
        vague: set[str] = set()
        understood: set[System] = set()
        for stated, code in codings:
            if (own := self._own.get(_own_key(code))) and self._features[own].kind == "flag":
                present.add(own)
                understood.add(System.OTHER)
            elif system := self._system_of(stated, code.upper()):
                understood.add(system)
                present |= self._flags_of(system, code)
                vague |= self._doubted_by(system, code)
        if not (understood or self._all_diagnoses_mapped):
            return Diagnosed(unknown=frozenset(self.flags), is_understood=False)
        if understood == {System.SNOMED} and not present:
            name = name[:_MAX_NAME_CHARACTERS].lower()
            entries = self._diagnoses.items()
            vague = {flag for flag, each in entries if each.words.search(name) and not _finds(each.but, name)}
        return Diagnosed(frozenset(present), frozenset(vague - present))

    def _system_of(self, stated: System, code: str) -> System | None:
        """It is None for a code that does not have the form of a system that is known here."""
        if stated is System.UNSTATED:
            if code in self._snomed:
                return System.SNOMED
            if _DOTTED_ICD_9.fullmatch(code):
                return System.ICD_9
            is_listed = _ICD_10.fullmatch(code) and self._flags_of(System.ICD_10, code)
            return System.ICD_10 if is_listed or _DOTTED_ICD_10.fullmatch(code) else None
        if stated in (System.ICD_10, System.ICD_9):
            return stated if (_ICD_10 if stated is System.ICD_10 else _ICD_9).match(_bare(code)) else None
        return stated if stated is System.SNOMED and code.isdigit() else None

    def _flags_of(self, system: System, code: str) -> set[str]:
        if system is System.SNOMED:
            return self._snomed.get(code, set())
        entries, bare = self._diagnoses.items(), _bare(code)
        return {flag for flag, each in entries if (each.icd10 if system is System.ICD_10 else each.icd9).match(bare)}

    def _doubted_by(self, system: System, code: str) -> set[str]:
        if system is System.SNOMED:
            return set()
        entries, bare = self._diagnoses.items(), _bare(code)
        patterns = ((flag, each.icd10_vague if system is System.ICD_10 else each.icd9_vague) for flag, each in entries)
        return {flag for flag, pattern in patterns if pattern and pattern.match(bare)}


def is_loinc(system: System, code: str) -> bool:
    return system in (System.LOINC, System.UNSTATED) and bool(_LOINC.fullmatch(code))


def _tests_of(name: str, entry: _Test) -> dict[str, Test]:
    tests = dict.fromkeys(entry.loinc, Test(name))
    tests |= {code: Test(name, unit) for unit, codes in entry.implied.items() for code in codes}
    tests |= {code: Test(name, tier=tier) for tier, codes in enumerate(entry.lesser, start=1) for code in codes}
    tests |= dict.fromkeys(entry.unitless, Test(name, needs_unit=True))
    return tests | dict.fromkeys(entry.by_race, Test(name, is_by_race=True))


def _own_key(code: str) -> str:
    """A spreadsheet turns the code 050912 into 50912 or 50912.0. A LOINC code keeps its hyphen."""
    if number := re.fullmatch(r"(\d+)(?:\.0+)?", code):
        return number[1].lstrip("0")
    return code if _LOINC.fullmatch(code) else simplify(code)


def _bare(code: str) -> str:
    """An ICD code without its point, or a mark such as the dagger."""
    return re.sub(r"[^\dA-Z]", "", code.upper())


def _finds(pattern: re.Pattern[str] | None, text: str) -> bool:
    return bool(pattern and pattern.search(text))
