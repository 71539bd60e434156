"""Finds the files of each OMOP table, in a folder or a zip file. A table may come in numbered parts."""

import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath

from fedveil.errors import FedveilError
from fedveil.tables.scratch import naming_a_full_folder
from fedveil_tasks.nephropathy.reading.findings import Findings

MAX_UNPACKED_BYTES = 2**32
TABLES = (
    *("person", "concept", "observation_period", "measurement", "observation"),
    *("condition_occurrence", "drug_exposure", "note"),
)
_FILES = "OMOP files, in the order of their names"
_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".parquet", ".pq")
# As in measurement.csv, cdm.MEASUREMENT_000000000001.csv.gz and measurement-part-3-of-8.snappy.parquet.
_NAME = re.compile(
    rf"(?:\w+\.|(?:omop|cdm)[-_])?({'|'.join(TABLES)})([-_. ]*(?:part|shard|chunk)?[-_. ]*\d(?:[-_\d]|of)*)?"
    r"(?:\.(?:csv|tsv|txt|snappy|zstd|gz|parquet|pq))*"
)
# Tables that are not read, and whose names start like that of one that is.
_OTHER_TABLES = ("concept_", "note_nlp")


def is_omop(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() == ".zip"
    names = [match for each in path.iterdir() if (match := _NAME.fullmatch(each.name.lower()))]
    # A folder of patient tables may have files such as person_2019.csv.
    has_others = any(match[1] != "person" for match in names)
    return any(match[1] == "person" and (has_others or not match[2]) for match in names)


@contextmanager
def tables_in(path: Path, findings: Findings) -> Iterator[dict[str, Path]]:
    """For each table, a temporary folder of its files. A FedveilError is made to name `path` in place of that."""
    with naming_a_full_folder(), tempfile.TemporaryDirectory(prefix="fedveil-") as temporary:
        folder = Path(temporary)
        (_link if path.is_dir() else _unpack)(path, folder, findings)
        try:
            yield {each.name: each for each in folder.iterdir()}
        except FedveilError as error:
            message = re.sub(rf"{re.escape(temporary)}/\w+(/\d+)?", lambda _: str(path), str(error))
            raise FedveilError(message) from None


def _link(path: Path, folder: Path, findings: Findings) -> None:
    # Unlike rglob, this also enters a table's folder that is a link.
    found = sorted(file for each in path.iterdir() for file in (each.rglob("*") if each.is_dir() else [each]))
    files = [file for file in found if file.is_file()]
    names, sizes = [file.relative_to(path) for file in files], [file.stat().st_size for file in files]
    for number, target in _targets(names, sizes, folder, findings).items():
        target.symlink_to(files[number].absolute())


def _unpack(path: Path, folder: Path, findings: Findings) -> None:
    try:
        with naming_a_full_folder(), zipfile.ZipFile(path) as archive:
            parts = sorted((part for part in archive.infolist() if not part.is_dir()), key=lambda part: part.filename)
            names, sizes = [PurePath(part.filename) for part in parts], [part.file_size for part in parts]
            targets = _targets(names, sizes, folder, findings)
            if sum(sizes[number] for number in targets) > MAX_UNPACKED_BYTES:
                raise FedveilError(f"{path} unpacks to more than the limit of 4 GiB. Unpack it into a folder.")
            for number, target in targets.items():
                with archive.open(parts[number]) as packed, target.open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise FedveilError(f"{path} is missing, damaged, has a password, or is no zip file.") from None


def _targets(names: Sequence[PurePath], sizes: Sequence[int], folder: Path, findings: Findings) -> dict[int, Path]:
    """Where each file that is read goes, by its place among the names. The others are counted."""
    targets, number = {}, 0
    for place, name in enumerate(names):
        # Hidden files and markers such as _SUCCESS are no data.
        if any(part.startswith((".", "_", "~$")) for part in name.parts):
            continue
        number += 1
        if table := _table_of(name):
            # A warehouse writes an empty file for a part without rows.
            if sizes[place]:
                # BigQuery's parts may have no ending, and are then CSV.
                ending = "" if name.suffix.lower() in _SUFFIXES else ".csv"
                targets[place] = folder / table / f"{place:06}" / f"{name.name}{ending}"
                targets[place].parent.mkdir(parents=True)
        elif _starts_as_one_of(name, TABLES) and not _starts_as_one_of(name, _OTHER_TABLES):
            findings.count(
                _FILES, "that are named like a table that is read, but not as it or a numbered part", [number]
            )
        else:
            findings.pass_over(_FILES, "of tables that are not read", [number])
    return targets


def _table_of(name: PurePath) -> str | None:
    """From the file's own name, or else from that of a folder that it is in, as Spark writes a table."""
    if match := _NAME.fullmatch(name.name.lower()):
        return match[1]
    if name.suffix.lower() in _SUFFIXES or not name.suffix:
        return next((match[1] for each in name.parent.parts[::-1] if (match := _NAME.fullmatch(each.lower()))), None)
    return None


def _starts_as_one_of(name: PurePath, starts: Collection[str]) -> bool:
    return any(part.lower().startswith(tuple(starts)) for part in name.parts)
