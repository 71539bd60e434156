"""Writes the columns that `site check` found into a site's settings."""

import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from fedveil.errors import FedveilError
from fedveil.storage import write_atomically


def confirm_columns(settings: Path, dataset: str, headers: Mapping[str, Sequence[str]]) -> None:
    """Sets `datasets.NAME.confirmed`. The rest of the file stays as it is, with its comments."""
    if not headers:
        raise FedveilError("FHIR and OMOP name their own fields, so there are no columns to confirm.")
    try:
        document: Any = tomlkit.parse(settings.read_bytes().decode("utf-8-sig"))
        document["datasets"][dataset]["confirmed"] = {role: list(own) for role, own in headers.items()}
        mode = stat.S_IMODE(settings.stat().st_mode)
        write_atomically(settings.resolve(), tomlkit.dumps(document).encode(), mode=mode)
    except OSError as error:
        raise FedveilError(f"Cannot write {settings}: {error.strerror}.") from None
