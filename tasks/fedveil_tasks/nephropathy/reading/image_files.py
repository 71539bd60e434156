"""Finds image files."""

import os
from pathlib import Path

import numpy as np

from fedveil_tasks.nephropathy.images.decoding import has_dicom_mark
from fedveil_tasks.nephropathy.reading.charts import Texts

_SUFFIXES = (".jpg", ".jpeg", ".png", ".dcm", ".dicom")


def within(folder: Path, names: Texts) -> Texts:
    """Each name as a whole path, or empty if it would lead out of the folder."""
    root = Path(os.path.normpath(folder.absolute()))

    def resolve(name: str) -> str:
        path = Path(os.path.normpath(root / name.replace("\\", "/")))
        return str(path) if name and "\0" not in name and path.is_relative_to(root) else ""

    return np.array([resolve(name) for name in names], object)


def files_by_patient(folder: Path) -> list[tuple[str, str]]:
    """Each file's patient and path, in the order of the names. The path is empty for a file that is no image.

    A patient's id is the name of the subfolder, or else the file's own.
    """
    found = []
    for file in sorted(folder.rglob("*")):
        parts = file.relative_to(folder).parts
        # DICOMDIR is the index of a disc.
        if file.name.upper() == "DICOMDIR" or any(part.startswith((".", "__")) for part in parts):
            continue
        has_ending = file.suffix.lower() in _SUFFIXES
        if has_ending or not file.is_dir():
            patient = parts[0] if len(parts) > 1 else file.stem
            found.append((patient, str(file.absolute()) if has_ending or has_dicom_mark(file) else ""))
    return found
