"""Keeps the columns that `site check` found in a site's settings, and holds later exports to them."""

import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from fedveil.errors import FedveilError
from fedveil.storage import write_atomically
from fedveil.tables.headers import simplify

INVITATION = "If these columns are right, run this again with --confirm. No later export can then change them unseen."


def check_confirmed(found: Mapping[str, Sequence[str]], confirmed: Mapping[str, Sequence[str]], keys: str) -> None:
    """Refuses an export whose columns are not those that the operator saw. `keys` are the settings that choose them."""
    changes = [
        f"{role} would be read from {header!r}"
        for role, headers in found.items()
        for header in headers
        if simplify(header) not in map(simplify, confirmed.get(role, ()))
    ]
    changes += [f"{role} has no column any more" for role in confirmed if role not in found]
    if confirmed and changes:
        raise FedveilError(
            f"The export's columns are not those under `confirmed`: {'; '.join(changes[:10])}. If that is right, run "
            f"`fedveil site check --confirm`. If not, correct the export, or set {keys}."
        )


def confirm_columns(settings: Path, dataset: str, headers: Mapping[str, Sequence[str]]) -> None:
    """Sets `datasets.NAME.confirmed`. The rest of the file stays as it is, with its comments."""
    try:
        document: Any = tomlkit.parse(settings.read_bytes().decode("utf-8-sig"))
        document["datasets"][dataset]["confirmed"] = {role: list(own) for role, own in headers.items()}
        mode = stat.S_IMODE(settings.stat().st_mode)
        write_atomically(settings.resolve(), tomlkit.dumps(document).encode(), mode=mode)
    except OSError as error:
        raise FedveilError(f"Cannot write {settings}: {error.strerror}.") from None
