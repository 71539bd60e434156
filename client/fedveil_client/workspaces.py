"""Gives each data set a folder of its own in the site's state, for what its task stores.

A task's first data set has the folder that bears the task's name. A file in that folder names it, so a register
cannot pass to another data set when the settings are reordered or the ledger is lost.
"""

import hashlib
import re
from collections.abc import Collection
from pathlib import Path

from fedveil.errors import FedveilError
from fedveil.storage import write_atomically

OWNER_FILE = "dataset.txt"


def folder_of(state: Path, task: str, dataset: str, *, is_alone: bool) -> Path:
    """`is_alone` says that the site has no other data set of the task. It counts until a daemon has run `assign`."""
    own, owner = _own_folder(state, task, dataset), _owner(state / task)
    return state / task if owner == dataset or (owner is None and is_alone and not own.exists()) else own


def assign(state: Path, task: str, datasets: Collection[str], charged: Collection[str]) -> None:
    """Settles which of the task's data sets has the task's folder. One that has been charged keeps it for good."""
    folder = state / task
    if (owner := _owner(folder)) is not None and (owner in datasets or owner in charged):
        return
    if not (candidates := [name for name in datasets if not _own_folder(state, task, name).exists()]):
        return
    earlier = [name for name in candidates if name in charged]
    if len(earlier) > 1 and any(folder.glob("*")):
        raise FedveilError(
            f"{folder} may belong to {earlier[0]} or to {earlier[1]}. Write the right name in {folder / OWNER_FILE}."
        )
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        write_atomically(folder / OWNER_FILE, f"{(earlier or candidates)[0]}\n".encode())
    except OSError as error:
        raise FedveilError(f"Cannot write in {folder}: {error.strerror}.") from None


def _own_folder(state: Path, task: str, dataset: str) -> Path:
    # A name may hold any printable character. The digest keeps apart the names that look alike without those.
    legible = re.sub(r"[^A-Za-z0-9]+", "-", dataset)[:40]
    return state / f"{task}-{legible}-{hashlib.sha256(dataset.encode()).hexdigest()[:8]}"


def _owner(folder: Path) -> str | None:
    try:
        return (folder / OWNER_FILE).read_text("utf-8", "replace").rstrip("\n")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise FedveilError(f"Cannot read {folder / OWNER_FILE}: {error.strerror}.") from None
