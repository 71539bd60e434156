"""Finds image files."""

import os
from pathlib import Path

import numpy as np

from fedveil_tasks.nephropathy.reading.charts import Texts

_SUFFIXES = (".jpg", ".jpeg", ".png", ".dcm", ".dicom")


def within(folder: Path, names: Texts) -> Texts:
    """Each name as a whole path, or empty if it would lead out of the folder."""
    root = Path(os.path.normpath(folder.absolute()))

    def resolve(name: str) -> str:
        path = Path(os.path.normpath(root / name.replace("\\", "/")))
        return str(path) if name and "\0" not in name and path.is_relative_to(root) else ""

    return np.array([resolve(name) for name in names], object)


def images_by_patient(folder: Path) -> list[tuple[str, str]]:
    """Each file with its patient's id: the name of its subfolder, or else its own."""
    found = []
    for file in sorted(folder.rglob("*")):
        parts = file.relative_to(folder).parts
        if file.suffix.lower() in _SUFFIXES and not any(part.startswith((".", "__")) for part in parts):
            found.append((parts[0] if len(parts) > 1 else file.stem, str(file.absolute())))
    return found
