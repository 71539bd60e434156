"""Finds FHIR resources in bundles and NDJSON, gzipped or not."""

import gzip
import json
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from fedveil.errors import FedveilError
from fedveil.tables.text import read_line
from fedveil_tasks.nephropathy.reading.reader import Reader

WHERE = "FHIR resources"
MAX_BUNDLE_CHARACTERS = 2**27
# In memory a value takes up to a hundred bytes, however few characters it has.
MAX_BUNDLE_VALUES = 2**23
FAULTS = (TypeError, AttributeError, LookupError, ValueError, OverflowError, RecursionError)
"""What a resource of another shape than the specification's makes its reader raise."""

DELETION = "DELETE"
"""The type of what stands for an entry that deletes a resource. Its `url` names that one."""

_SUFFIXES = (".json", ".ndjson", ".jsonl")
_FILES = "FHIR files, in the order of their names"
_LIMITS = "the limit of 128 MiB or 8 million JSON values"

Resource = Mapping[str, Any]
Bundled = Mapping[str, Resource]
"""A bundle's patients and medicines, by the references that can stand for them."""


class _Manifest(Exception):
    pass


def fhir_files(path: Path) -> list[Path]:
    return [file for file in _files_in(path) if _is_json(file)]


def resources_in(reader: Reader, path: Path) -> Iterator[tuple[int, Any, Bundled]]:
    """Each with its position and what its bundle holds. A line or an entry that cannot be read gives None.

    In a folder a JSON file is usually one patient's, so a damaged one is counted. A file of lines that breaks off
    is an error, because it holds many patients.
    """
    findings, files, damaged, position = reader.findings, fhir_files(path), [], 0
    starts: list[int] = []

    def locate(place: int) -> str:
        number = bisect_right(starts, place)
        return f"resource {place - starts[number - 1] + 1:,} of file {number:,} in the order of the names"

    if len(files) > 1:
        findings.locators[WHERE] = locate
    for number, file in enumerate(files, start=1):
        opener = gzip.open if file.suffix.lower() == ".gz" else open
        is_one_document = file.name.lower().removesuffix(".gz").endswith(".json")
        starts.append(position + 1)
        try:
            with opener(file, "rt", encoding="utf-8-sig", errors="replace", newline="\n") as text:
                for found in _unbundle(text.read(MAX_BUNDLE_CHARACTERS + 1)) if is_one_document else _lines(text):
                    position += 1
                    yield position, *found
        except _Manifest:
            findings.pass_over(_FILES, "manifest(s) of a bulk export", [number])
        except (OSError, EOFError, zlib.error, *FAULTS):
            if not (is_one_document and path.is_dir()):
                raise _damage(path, number) from None
            damaged.append(number)
    if reader.scrutiny.refuses(len(damaged), len(files)):
        raise _damage(path, damaged[0])
    findings.count(_FILES, f"that are damaged, are no resource or bundle, or are past {_LIMITS}", damaged)
    others = [number for number, file in enumerate(_files_in(path), start=1) if not _is_json(file)]
    findings.count("All files of the FHIR folder, in the order of their names", "that are not JSON or NDJSON", others)


def _files_in(path: Path) -> list[Path]:
    found = path.rglob("*") if path.is_dir() else [path]
    return sorted(file for file in found if not (file.name.startswith((".", "_")) or file.is_dir()))


def _is_json(file: Path) -> bool:
    return file.name.lower().removesuffix(".gz").endswith(_SUFFIXES)


def _lines(text: IO[str]) -> Iterator[tuple[Any, Bundled]]:
    while line := read_line(text, MAX_BUNDLE_CHARACTERS):
        try:
            yield from _unbundle(line)
        except (_Manifest, *FAULTS):
            yield None, {}


def _damage(path: Path, number: int) -> FedveilError:
    # Not by name, since files are often named after the patient.
    return FedveilError(
        f"In {path}, FHIR file number {number:,} in the order of their names is damaged, is no UTF-8 resource or "
        f"bundle, or is past {_LIMITS}. Mend it, or take it out."
    )


def _unbundle(text: str) -> Iterator[tuple[Any, Bundled]]:
    if len(text) > MAX_BUNDLE_CHARACTERS:
        raise ValueError
    if len(text) > MAX_BUNDLE_VALUES and sum(map(text.count, ",[{")) > MAX_BUNDLE_VALUES:
        raise ValueError
    if text.isspace() or not text:
        return
    document = json.loads(text)
    if "resourceType" not in document and {"transactionTime", "output"} <= document.keys():
        raise _Manifest
    if document["resourceType"] != "Bundle":
        yield document, {}
        return
    entries, bundled = _entries_of(document), {}
    for entry in entries:
        resource, url = entry.get("resource"), entry.get("fullUrl")
        if isinstance(resource, dict) and resource.get("resourceType") in ("Patient", "Medication"):
            if isinstance(url, str):
                resource.setdefault("id", url.rpartition(":")[2])
                bundled[url] = resource
            bundled[f"{resource['resourceType']}/{resource.get('id')}"] = resource
    for entry in entries:
        yield _deletion_in(entry) or entry.get("resource"), bundled


def _deletion_in(entry: Resource) -> Resource | None:
    request, response = entry.get("request"), entry.get("response")
    if not (isinstance(request, dict) and request.get("method") == "DELETE"):
        return None
    said = response if isinstance(response, dict) else {}
    meta = {"versionId": str(said.get("etag", "")).strip('W/"'), "lastUpdated": said.get("lastModified")}
    return {"resourceType": DELETION, "url": request.get("url"), "meta": meta}


def _entries_of(bundle: Resource) -> list[Resource]:
    """Also those of the bundles within it, as the answer to a batch of searches has."""
    entries: list[Resource] = []
    nothing: Resource = {}
    for entry in bundle.get("entry", []):
        entry = entry if isinstance(entry, dict) else nothing
        is_bundle = isinstance(inner := entry.get("resource"), dict) and inner.get("resourceType") == "Bundle"
        entries += _entries_of(entry["resource"]) if is_bundle else [entry]
    return entries
