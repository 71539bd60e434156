"""FHIR R4: bundles and NDJSON, gzipped or not."""

import base64
import gzip
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from fedveil.errors import FedveilError
from fedveil.tables.loading import Loaded
from fedveil.tables.text import read_line
from fedveil_tasks.nephropathy.reading.attachments import stage
from fedveil_tasks.nephropathy.reading.reader import Reader

WHERE = "FHIR resources"
MAX_BUNDLE_CHARACTERS = 2**27
_SUFFIXES = (".json", ".ndjson", ".jsonl")
_VOID = {"entered-in-error", "cancelled", "refuted", "unconfirmed", "provisional", "differential"}
_DAMAGED = "that are damaged, are no resource or bundle, or are past the limit of 128 MiB"
_COLUMNS = ("position", "kind", "id", "date", "result_date", "code", "value", "unit")
_FAULTS = (TypeError, AttributeError, LookupError, ValueError, RecursionError)

Resource = Mapping[str, Any]
Fact = tuple[str, str, str, str]
"""Its kind, code, value and unit."""


def fhir_files(path: Path) -> list[Path]:
    def is_fhir(file: Path) -> bool:
        return file.name.lower().removesuffix(".gz").endswith(_SUFFIXES) and not file.name.startswith((".", "_"))

    return sorted(filter(is_fhir, path.rglob("*") if path.is_dir() else [path]))


def load_fhir(reader: Reader, path: Path) -> Loaded:
    features = reader.catalogue.features.values()
    codes = {code for each in features for code in (*each.loinc, *each.snomed)} | reader.layout.codes.keys()

    def rows() -> Iterator[tuple[str, ...]]:
        for position, (resource, ids) in enumerate(_resources(reader, path), start=1):
            try:
                facts = list(_facts(resource, codes))
                when = [_patient_of(resource, ids), *_dates_of(resource)] if facts else []
            except _FAULTS:
                reader.findings.count(WHERE, "that cannot be read", [position])
            else:
                yield from ((str(position), kind, *when, *rest) for kind, *rest in facts)

    return stage(reader, "facts", _COLUMNS, rows())


def _resources(reader: Reader, path: Path) -> Iterator[tuple[Any, Mapping[str, str]]]:
    """Each with the ids that its bundle's full URLs stand for. A line that cannot be read gives None.

    In a folder a JSON file is usually one patient's, so a damaged one is counted. A file of lines that breaks off
    is an error, because it holds many patients.
    """
    files, damaged = fhir_files(path), []
    for number, file in enumerate(files, start=1):
        opener = gzip.open if file.suffix.lower() == ".gz" else open
        is_one_document = file.name.lower().removesuffix(".gz").endswith(".json")
        try:
            with opener(file, "rt", encoding="utf-8-sig", errors="replace", newline="\n") as text:
                yield from _unbundle(text.read(MAX_BUNDLE_CHARACTERS + 1)) if is_one_document else _lines(text)
        except (OSError, EOFError, zlib.error, *_FAULTS):
            if not (is_one_document and path.is_dir()):
                raise _damage(path, number) from None
            damaged.append(number)
    if reader.scrutiny.refuses(len(damaged), len(files)):
        raise _damage(path, damaged[0])
    reader.findings.count("FHIR files, in the order of their names", _DAMAGED, damaged)


def _lines(text: IO[str]) -> Iterator[tuple[Any, Mapping[str, str]]]:
    while line := read_line(text, MAX_BUNDLE_CHARACTERS):
        try:
            yield from _unbundle(line)
        except _FAULTS:
            yield None, {}


def _damage(path: Path, number: int) -> FedveilError:
    # Not by name, since files are often named after the patient.
    return FedveilError(
        f"In {path}, FHIR file number {number:,} in the order of their names is damaged, is no UTF-8 resource or "
        "bundle, or is past the limit of 128 MiB. Mend it, or take it out."
    )


def _unbundle(text: str) -> list[tuple[Any, Mapping[str, str]]]:
    if len(text) > MAX_BUNDLE_CHARACTERS:
        raise ValueError
    if not text.strip():
        return []
    if (document := json.loads(text))["resourceType"] != "Bundle":
        return [(document, {})]
    entries = [entry if isinstance(entry, dict) else {} for entry in document.get("entry", [])]
    ids = {}
    for resource, url in ((entry.get("resource"), entry.get("fullUrl")) for entry in entries):
        if isinstance(resource, dict) and isinstance(url, str) and resource.get("resourceType") == "Patient":
            ids[url] = resource.setdefault("id", url.rpartition(":")[2])
    return [(entry.get("resource"), ids) for entry in entries]


def _patient_of(resource: Resource, ids: Mapping[str, str]) -> str:
    if resource["resourceType"] == "Patient":
        return str(resource["id"])
    reference = resource["subject"]["reference"]
    return str(ids.get(reference) or reference.split("/_history")[0].replace("urn:uuid:", "").rpartition("Patient/")[2])


def _dates_of(resource: Resource) -> tuple[str, str]:
    """When it happened, and when it was recorded."""
    period = resource.get("effectivePeriod") or resource.get("period") or {}
    keys = ("birthDate", "effectiveDateTime", "effectiveInstant", "onsetDateTime", "authoredOn", "date")
    happened = next(filter(None, [*map(resource.get, keys), period.get("end"), period.get("start")]), "")
    recorded = resource.get("issued") or resource.get("recordedDate") or ""
    # A month or a year alone is taken to be late, so that nothing counts as known too early.
    late = {4: "-12-31", 7: "-28"} if resource["resourceType"] != "Patient" else {7: "-15"}
    return happened + late.get(len(happened), ""), recorded + late.get(len(recorded), "")


def _facts(resource: Resource, codes: set[str]) -> Iterator[Fact]:
    kind = resource["resourceType"]
    if resource.get("status") in _VOID or _VOID & set(_codes(resource.get("verificationStatus", {}))):
        return
    if kind == "Patient":
        yield "person", "", str(resource.get("gender", "")), ""
    elif kind == "Encounter":
        yield "seen", "", "", ""
    elif kind == "Observation":
        for part in (resource, *resource.get("component", [])):
            if code := next(filter(codes.__contains__, _codes(part["code"])), None):
                yield "value", code, *_value_of(part)
    elif kind == "Condition":
        code = next(filter(codes.__contains__, _codes(resource["code"])), None)
        yield ("value", code, "1", "") if code else ("seen", "", "", "")
    elif kind in ("MedicationRequest", "MedicationStatement"):
        name = _wording(resource.get("medicationCodeableConcept") or resource["medicationReference"])
        yield "text", "", name, ""
    elif kind == "DocumentReference":
        for attachment in (content["attachment"] for content in resource["content"]):
            if attachment.get("contentType", "").startswith("text/") and "data" in attachment:
                yield "text", "", base64.b64decode(attachment["data"]).decode(), ""


def _value_of(part: Resource) -> tuple[str, str]:
    if quantity := part.get("valueQuantity"):
        unit = quantity.get("code") or quantity.get("unit") or ""
        return f"{quantity.get('comparator', '')}{quantity.get('value', '')}", str(unit)
    if concept := part.get("valueCodeableConcept"):
        return next(iter(_codes(concept)), None) or _wording(concept), ""
    return str(next((part[key] for key in ("valueString", "valueInteger", "valueBoolean") if key in part), "")), ""


def _codes(concept: Resource) -> list[str]:
    return [str(coding["code"]) for coding in concept.get("coding", []) if "code" in coding]


def _wording(concept: Resource) -> str:
    shown = [concept.get("text"), *(each.get("display") for each in (concept, *concept.get("coding", [])))]
    return str(next(filter(None, shown), ""))
