"""What one FHIR R4 resource says of its patient."""

import base64
import calendar
import html
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from fedveil_tasks.nephropathy.reading.facts import NOT_UNDERSTOOD, OTHER_DIAGNOSIS, OTHER_TEST, UNKNOWN_TEST, VAGUE
from fedveil_tasks.nephropathy.reading.fhir_files import DELETION, FAULTS, WHERE, Bundled, Resource
from fedveil_tasks.nephropathy.reading.reader import Reader
from fedveil_tasks.nephropathy.reading.values import choice_key, choices_of
from fedveil_tasks.nephropathy.reading.vocabulary import Coding, System, Test, is_loinc

# A later status of the same result goes before an earlier one. `final`, and any that is not listed, is 2.
_STANDING = {"registered": 0, "preliminary": 1, "amended": 3, "corrected": 3}
CORRECTED = 3
_VOID_STANDING = 4
_VOID = {
    *("entered-in-error", "cancelled", "superseded", "not-taken", "intended", "draft", "planned"),
    *("refuted", "unconfirmed", "provisional", "differential"),
}
_SYSTEMS = [
    (re.compile(pattern, re.IGNORECASE), system)
    for pattern, system in (
        (r"loinc\.org|113883\.6\.1$", System.LOINC),
        (r"snomed\.info|113883\.6\.96$", System.SNOMED),
        (r"icd-?10|113883\.6\.(3|90)$", System.ICD_10),
        (r"icd-?9|113883\.6\.(2|42|103)$", System.ICD_9),
    )
]
_CHARSET = re.compile(r"charset=\"?(utf-?(?:8|16(?:le|be)?)|iso-8859-\d\d?|windows-125\d|shift_jis|euc-jp)\b")
# Some laboratories give both of their eGFRs one code, and tell them apart by name alone.
_BY_RACE = re.compile(r"(?i)^(?!.*\b(non|not|without|no)\b|.*non-?(afr|black)).*(afr[a-z]*\W*am|black)")
_EGFR_BY_RACE = "48643-1"
_TAG = re.compile(r"<[^<>]*>")
_DELETED = re.compile(r"(?:[^?]*/)?([A-Z][A-Za-z]+/[^/?]+)(?:/_history/([^/?]+))?")
_UCUM = "http://unitsofmeasure.org"
# Ids, times and medicines' names recur in many facts. Without limits, a small resource could fill the disk.
_MAX_CHARACTERS, _MAX_CODINGS = 500, 100


class Fact(NamedTuple):
    kind: str
    date: str = ""
    """When it happened."""
    result_date: str = ""
    """When it was recorded."""
    code: str = ""
    value: str = ""
    unit: str = ""


class Interpreter:
    """Gives the facts of each resource, and counts whatever gives none."""

    def __init__(self, reader: Reader) -> None:
        self._findings, self._vocabulary = reader.findings, reader.vocabulary
        self._choices = {name: choices_of(each) for name, each in reader.catalogue.features.items()}
        self._by_type: dict[str, Callable[[Resource], Iterator[Fact]]] = {
            "Patient": self._patient,
            "Encounter": self._encounter,
            "Observation": self._observation,
            "Condition": self._condition,
            "MedicationRequest": self._medicine_taken,
            "MedicationStatement": self._medicine_taken,
            "DocumentReference": self._document,
        }
        self._by_race = (self._vocabulary.test(_EGFR_BY_RACE) or Test("")).feature
        """The feature, if any, whose values may have a factor for race."""
        self._position = 0
        self._bundled: Bundled = {}

    def rows_of(self, position: int, resource: Resource, bundled: Bundled) -> list[tuple[str, ...]]:
        """For each fact: its patient, the resource's name, version and standing, and then the fact's own fields."""
        self._position, self._bundled, kind = position, bundled, resource["resourceType"]
        if kind == DELETION:
            return self._deletion(resource)
        name = f"{kind}/{resource['id']}"[:_MAX_CHARACTERS] if "id" in resource else ""
        # A report may hold its results within itself. Their ids mean something only there.
        inner = [each for each in resource.get("contained", ()) if each.get("resourceType") == "Observation"]
        parts: list[tuple[Resource, str]] = [
            ({"subject": resource.get("subject"), **each}, name and f"{name}#{each.get('id')}"[: 2 * _MAX_CHARACTERS])
            for each in inner
        ]
        if kind in self._by_type:
            parts.append((resource, name))
        elif kind == "Medication":
            return [] if bundled else [("", name, "", "", *Fact("medicine", value=_wording(resource["code"])))]
        elif not parts:
            self._findings.pass_over(WHERE, "of a type that is not read, such as Procedure or Claim", [position])
        rows: list[tuple[str, ...]] = []
        is_all_void, version = (_is_void(resource), _version_of(resource)) if parts else (False, "")
        for part, part_name in parts:
            is_void = is_all_void or (part is not resource and _is_void(part))
            if facts := self._facts_of(part, is_void=is_void):
                standing = _VOID_STANDING if is_void else _STANDING.get(part.get("status", ""), 2)
                about = self._patient_of(part), part_name, f"{version}{standing}", str(standing)
                rows += [(*about, *fact) for fact in facts]
        return rows

    def rows_of_unreadable(self, resource: Resource, bundled: Bundled) -> list[tuple[str, ...]]:
        """A Condition that cannot be read could be any diagnosis, so it leaves its patient's flags unknown."""
        self._bundled = bundled
        with suppress(*FAULTS):
            if resource["resourceType"] == "Condition":
                return [(self._patient_of(resource), "", "", "", *Fact("diagnosis", value="*"))]
        return []

    def _deletion(self, entry: Resource) -> list[tuple[str, ...]]:
        if not (named := _DELETED.fullmatch(entry["url"][:_MAX_CHARACTERS])):
            self._count("DELETE(s) by a search, which are not applied")
            return []
        self._pass_over("DELETE(s), which are applied")
        meta = entry["meta"] | ({"versionId": named[2]} if named[2] else {})
        return [("", named[1], _version_of({"meta": meta}), "", *Fact("deletion"))]

    def _facts_of(self, resource: Resource, *, is_void: bool) -> list[Fact]:
        kind = resource["resourceType"]
        if is_void:
            self._pass_over("whose status says that they are in error, replaced, not confirmed or not carried out")
            # It still takes the place of its earlier versions.
            return [Fact("void")] if resource.get("subject") else []
        if kind != "Patient" and any("modifierExtension" in each for each in _with_components(resource)):
            self._count("with a modifier extension, which may reverse their meaning")
            return [Fact("diagnosis", *_dates_of_condition(resource), value="*")] if kind == "Condition" else []
        return list(self._by_type[kind](resource))

    def _patient_of(self, resource: Resource) -> str:
        """It is empty for a subject that is a group, say, or is given by a search or an identifier."""
        if resource["resourceType"] == "Patient":
            return _id_of(resource)
        return self._id_in((resource.get("subject") or {}).get("reference", ""))

    def _id_in(self, reference: str) -> str:
        if (found := self._bundled.get(reference)) and found["resourceType"] == "Patient":
            return _id_of(found)
        if len(reference) > _MAX_CHARACTERS:
            return ""
        folder, _, name = reference.split("/_history")[0].removeprefix("urn:uuid:").rpartition("/")
        return name if folder.rpartition("/")[2] in ("", "Patient") and "?" not in reference else ""

    def _patient(self, resource: Resource) -> Iterator[Fact]:
        birth = resource.get("birthDate") or ""
        state = "inactive" if resource.get("active") is False else ""
        yield Fact("person", f"{birth}-15" if len(birth) == 7 else birth, "", state, str(resource.get("gender") or ""))
        for link in resource.get("link") or ():
            kind, reference = link.get("type"), (link.get("other") or {}).get("reference", "")
            # A merge is within one server. On another, the same id is somebody else's.
            is_here = kind in ("replaced-by", "replaces") or "://" not in reference or reference in self._bundled
            if is_here and (other := self._id_in(reference)):
                yield Fact("link", code=str(kind), value=other)
            else:
                self._pass_over("link(s) of a Patient to something that is no Patient of this server")

    def _encounter(self, resource: Resource) -> Iterator[Fact]:
        yield Fact("seen", _late(_start_of(resource.get("period"))))

    def _observation(self, resource: Resource) -> Iterator[Fact]:
        if resource.get("focus"):
            self._pass_over("Observation(s) about someone or something other than the patient")
            return
        parts = [(part, known) for part in _with_components(resource) if (known := self._tests_in(part))]
        if not parts:
            if any(is_loinc(*coding) for coding in _codings(resource["code"])):
                self._pass_over(f"Observation(s) {OTHER_TEST}")
            else:
                self._count(f"Observation(s) {UNKNOWN_TEST}")
            return
        events = (resource.get("effectiveTiming") or {}).get("event") or [""]
        when = resource.get("effectiveDateTime") or resource.get("effectiveInstant")
        dates = _late(when or _end_of(resource.get("effectivePeriod")) or max(events)), _late(resource.get("issued"))
        for part, known in parts:
            # Of a part's codings, the first that is known counts, unless another shows a factor for race.
            code, test = max(known, key=lambda each: each[1].is_by_race)
            if test.feature == self._by_race and _BY_RACE.search(_wording(part["code"])):
                code = _EGFR_BY_RACE
            yield Fact("value", *dates, code, *self._value_of(part, test.feature))

    def _tests_in(self, part: Resource) -> list[tuple[str, Test]]:
        codings = _codings(part["code"])
        return [(code, test) for system, code in codings if (test := self._vocabulary.test(code, system))]

    def _value_of(self, part: Resource, name: str) -> tuple[str, str]:
        if quantity := part.get("valueQuantity"):
            return _number_of(quantity, _off_scale(part)), _unit_of(quantity)
        if concept := part.get("valueCodeableConcept"):
            answers = [*(code for _, code in _codings(concept)), *_wordings(concept)]
            known = (each for each in answers if choice_key(each) in self._choices[name])
            # A code that is not known must not be read as a number.
            return next(known, _wording(concept) or "another code"), ""
        if ratio := part.get("valueRatio"):
            above, below = ratio["numerator"], ratio["denominator"]
            if below["value"] == 1:
                return _number_of(above), f"{_unit_of(above)}/{_unit_of(below)}"
        if span := part.get("valueRange"):
            ends = [(sign, span[end]) for sign, end in ((">=", "low"), ("<=", "high")) if end in span]
            if len(ends) == 1:
                return f"{ends[0][0]}{ends[0][1]['value']}", _unit_of(ends[0][1])
        plain = (str(part[key]) for key in ("valueString", "valueInteger", "valueBoolean") if key in part)
        return next(plain, "another type" if any(key.startswith("value") for key in part) else ""), ""

    def _condition(self, resource: Resource) -> Iterator[Fact]:
        concept, dates = resource.get("code") or {}, _dates_of_condition(resource)
        found = self._vocabulary.diagnose(_codings(concept), " ".join(_wordings(concept)))
        self._findings.tally("diagnoses", lost=not found.is_understood, among=1)
        if not found.is_understood:
            self._count(NOT_UNDERSTOOD)
        elif found.unknown:
            self._count(VAGUE)
        elif not found.present:
            self._pass_over(OTHER_DIAGNOSIS)
            yield Fact("seen", *dates)
            return
        onset = resource.get("onsetAge") or (resource.get("onsetRange") or {}).get("high") or {}
        age = str(onset.get("value", "")) if _unit_of(onset) in ("a", "yr", "years") else ""
        yield Fact("diagnosis", *dates, " ".join(found.present), " ".join(found.unknown), age)

    def _medicine_taken(self, resource: Resource) -> Iterator[Fact]:
        if resource.get("doNotPerform") or resource.get("intent") in ("proposal", "option"):
            self._pass_over("MedicationRequest(s) that forbid or only propose a medicine")
            yield Fact("void")
            return
        when = resource.get("effectiveDateTime") or _start_of(resource.get("effectivePeriod"))
        dates = _late(when or resource.get("authoredOn")), _late(resource.get("dateAsserted"))
        if concept := resource.get("medicationCodeableConcept"):
            yield Fact("text", *dates, value=_wording(concept))
            return
        link = resource["medicationReference"]
        reference, inner = (
            link.get("reference", ""),
            {f"#{each.get('id')}": each for each in resource.get("contained", ())},
        )
        medicine = inner.get(reference) or self._bundled.get(reference) or {}
        elsewhere = "/".join(reference.split("/_history")[0].split("/")[-2:])
        yield Fact("text", *dates, elsewhere, _wording(link) or _wording(medicine.get("code") or {}))

    def _document(self, resource: Resource) -> Iterator[Fact]:
        written, care = resource.get("date"), _end_of((resource.get("context") or {}).get("period"))
        for attachment in (content["attachment"] for content in resource["content"]):
            form = attachment.get("contentType", "").lower()
            if not (form.startswith(("text/", "application/xhtml")) and "rtf" not in form and "data" in attachment):
                self._count("attachment(s) that are not plain text or HTML within the resource, such as a PDF or a URL")
                continue
            charset = _CHARSET.search(form)
            text = base64.b64decode(attachment["data"]).decode(charset[1] if charset else "utf-8-sig")
            recorded = _late(written or attachment.get("creation"))
            text = html.unescape(_TAG.sub(" ", text)) if "ml" in form.partition(";")[0] else text
            yield Fact("text", _late(care) or recorded, recorded, value=text)

    def _count(self, what: str) -> None:
        self._findings.count(WHERE, what, [self._position])

    def _pass_over(self, what: str) -> None:
        self._findings.pass_over(WHERE, what, [self._position])


def _id_of(patient: Resource) -> str:
    """FHIR allows 64 characters. To cut a longer one could make it another patient's."""
    own = patient["id"]
    return str(own) if isinstance(own, int) or (isinstance(own, str) and len(own) <= _MAX_CHARACTERS) else ""


def _with_components(resource: Resource) -> tuple[Resource, ...]:
    return resource, *resource.get("component", ())


def _off_scale(part: Resource) -> str:
    """HL7's interpretations < and > say that the value is the limit of what the instrument measures."""
    concepts = part.get("interpretation") or ()
    concepts = [concepts] if isinstance(concepts, dict) else concepts
    return next((code for each in concepts for _, code in _codings(each) if code in ("<", ">")), "")


def _is_void(resource: Resource) -> bool:
    if resource.get("status") in _VOID or resource.get("docStatus") in _VOID:
        return True
    verification = resource.get("verificationStatus") or {}
    return any(code in _VOID for _, code in _codings(verification))


def _version_of(resource: Resource) -> str:
    """A text that sorts later for a later version. The time goes first, since a version's id need not rise."""
    meta = resource.get("meta") or {}
    number, seconds = str(meta.get("versionId", ""))[:20], 0.0
    if "lastUpdated" in meta:
        try:
            moment = datetime.fromisoformat(meta["lastUpdated"])
            seconds = max((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp(), 0)
        except (TypeError, ValueError):
            pass
    return f"{seconds:016.3f} {number if number.isdigit() else '':0>20} "


def _dates_of_condition(resource: Resource) -> tuple[str, str]:
    written = re.match(r"\d{4}(-\d\d){0,2}$", str(resource.get("onsetString", "")))
    onset = resource.get("onsetDateTime") or _end_of(resource.get("onsetPeriod")) or (written and written[0])
    # What has ended had begun by then.
    ended = resource.get("abatementDateTime") or _end_of(resource.get("abatementPeriod"))
    recorded = resource.get("recordedDate")
    return _late(onset or recorded or ended), _late(recorded)


def _start_of(period: Resource | None) -> str:
    return str(period.get("start") or period.get("end") or "") if period else ""


def _end_of(period: Resource | None) -> str:
    return str(period.get("end") or period.get("start") or "") if period else ""


def _late(moment: Any) -> str:
    """A year or a month alone stands for its last day, so that nothing counts as known too early."""
    text = str(moment or "")[:_MAX_CHARACTERS]
    if len(text) == 7 and (month := re.fullmatch(r"(\d{4})-(0[1-9]|1[0-2])", text)):
        return f"{text}-{calendar.monthrange(int(month[1]), int(month[2]))[1]}"
    return f"{text}-12-31" if len(text) == 4 else text


def _number_of(quantity: Resource, otherwise: str = "") -> str:
    """With its comparator, or else with the one that is given."""
    value = quantity.get("value")
    if value is None:
        return ""
    # With three decimals it could be taken for a number with a point between its thousands, which JSON never has.
    padding = "0" if isinstance(value, float) and repr(value)[-4:-3] == "." else ""
    return f"{quantity.get('comparator') or otherwise}{value}{padding}"


def _unit_of(quantity: Resource) -> str:
    """Its code, unless that is of another system than UCUM or says nothing."""
    code, shown = quantity.get("code"), quantity.get("unit")
    is_telling = code and quantity.get("system", _UCUM) == _UCUM and not re.fullmatch(r"1|\{[^{}]*\}", str(code))
    return str((code if is_telling else shown or code) or "")


def _codings(concept: Resource) -> list[Coding]:
    return [
        (_system_of(coding.get("system")), str(coding["code"]).strip())
        for coding in concept.get("coding") or ()
        if "code" in coding
    ]


@lru_cache(maxsize=256)
def _system_of(uri: str | None) -> System:
    return next((each for pattern, each in _SYSTEMS if pattern.search(uri)), System.OTHER) if uri else System.UNSTATED


def _wordings(concept: Resource) -> list[str]:
    shown = [
        concept.get("text"),
        *(each.get("display") for each in (concept, *(concept.get("coding") or ())[:_MAX_CODINGS])),
    ]
    return [each[:_MAX_CHARACTERS] for each in shown if each and isinstance(each, str)]


def _wording(concept: Resource) -> str:
    return next(iter(_wordings(concept)), "")
