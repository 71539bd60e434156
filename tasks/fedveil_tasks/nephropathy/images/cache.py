"""What was computed from each image, so that it is computed once. It is private, and safe to delete."""

import sqlite3
import threading
from collections.abc import Container, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from fedveil.errors import FedveilError
from fedveil.storage import create_database, open_database

FORMAT_VERSION = 1
FILE = "images.sqlite"
NOBODY = ""
ID_SEPARATOR = "\x1f"
"""Joins the ids of a merged patient, whose images an opt-out under any of them removes."""
# Two modalities, for a job and for the model that serves. A series of jobs must not fill the disk.
MOST_RECIPES = 4

# With AUTOINCREMENT, a number that a running job holds never comes to mean another patient's image.
_SCHEMA = """
CREATE TABLE images (
    number INTEGER PRIMARY KEY AUTOINCREMENT, patient TEXT NOT NULL, recipe TEXT NOT NULL, digest BLOB NOT NULL,
    content BLOB NOT NULL, UNIQUE (patient, recipe, digest)
);
CREATE TABLE recipes (last_use INTEGER PRIMARY KEY AUTOINCREMENT, recipe TEXT NOT NULL UNIQUE);
"""

Key = tuple[str, str, bytes]
"""The patient, how the content was made, and the digest of the file."""


class Cache:
    def __init__(self, folder: Path | None) -> None:
        """Without a folder it has no name on disk, and ends with the process."""
        self._lock, self._name = threading.Lock(), folder / FILE if folder else "a temporary file"
        if folder is None:
            self._database = sqlite3.connect("", check_same_thread=False)
            self._database.executescript(_SCHEMA)
            return
        folder.mkdir(mode=0o700, exist_ok=True)
        if not (folder / FILE).exists():
            create_database(folder / FILE, _SCHEMA, FORMAT_VERSION)
        try:
            self._database = open_database(folder / FILE, FORMAT_VERSION)
        except FedveilError as error:
            raise FedveilError(f"{error} It is only a cache, so it can be deleted.") from None
        self._database.executescript("PRAGMA secure_delete = ON; PRAGMA busy_timeout = 60000;")

    def begin(self, recipe: str) -> None:
        """Makes room for it, by forgetting the one that has been unused for longest."""
        self._run("INSERT OR REPLACE INTO recipes VALUES (NULL, ?)", [(recipe,)])
        surplus = "SELECT recipe FROM recipes ORDER BY last_use DESC LIMIT -1 OFFSET ?"
        old = [(each,) for (each,) in self._run(surplus, [(MOST_RECIPES,)])]
        for table in ("images", "recipes"):
            self._run(f"DELETE FROM {table} WHERE recipe = ?", old)

    def find(self, key: Key) -> int:
        """Zero if it is not there."""
        rows = self._run("SELECT number FROM images WHERE (patient, recipe, digest) = (?, ?, ?)", [key])
        return int(rows[0][0]) if rows else 0

    def add(self, entries: Sequence[tuple[Key, bytes]]) -> None:
        self._run("INSERT OR IGNORE INTO images VALUES (NULL, ?, ?, ?, ?)", [(*key, each) for key, each in entries])

    def read(self, number: int) -> bytes | None:
        rows = self._run("SELECT content FROM images WHERE number = ?", [(number,)])
        return bytes(rows[0][0]) if rows else None

    def patients(self) -> list[str]:
        return [
            patient for (patient,) in self._run("SELECT DISTINCT patient FROM images WHERE patient != ?", [(NOBODY,)])
        ]

    def merge(self, groups: Iterable[Sequence[str]]) -> None:
        """Files what was stored under any id of a merged patient under all of them."""
        group_of = {each: group for group in groups for each in group}
        renamed = []
        for stored in self.patients():
            own = stored.split(ID_SEPARATOR)
            if group := next(filter(None, map(group_of.get, own)), None):
                renamed.append((ID_SEPARATOR.join(dict.fromkeys([*group, *own])), stored))
        changed = [(new, old) for new, old in renamed if new != old]
        self._run("UPDATE OR REPLACE images SET patient = ? WHERE patient = ?", changed)

    def forget(self, patients: Container[str]) -> None:
        leaving = [each for each in self.patients() if any(own in patients for own in each.split(ID_SEPARATOR))]
        self._run("DELETE FROM images WHERE patient = ?", [(each,) for each in leaving])

    def close(self) -> None:
        self._database.close()

    def _run(self, sql: str, each_of: Sequence[tuple[Any, ...]]) -> list[Any]:
        try:
            with self._lock, self._database:
                return [row for values in each_of for row in self._database.execute(sql, values)]
        except sqlite3.Error as error:
            raise FedveilError(f"Cannot use the image cache in {self._name}: {error}.") from None


def merge_patients(folder: Path, groups: Sequence[Sequence[str]]) -> None:
    if (folder / FILE).exists():
        with closing(Cache(folder)) as cache:
            cache.merge(groups)


def forget_patients(folder: Path, patients: Container[str]) -> None:
    if (folder / FILE).exists():
        with closing(Cache(folder)) as cache:
            cache.forget(patients)
