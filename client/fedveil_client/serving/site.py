"""The site and the data set that a task's command works on."""

from pathlib import Path
from typing import TypeVar

from fedveil.config import load
from fedveil.errors import FedveilError
from fedveil_client.settings import SiteSettings

SourceT = TypeVar("SourceT")


def site_source(config: Path, task: str, kind: type[SourceT], otherwise: str = "") -> tuple[SiteSettings, SourceT]:
    """A site's data set for one task. `otherwise` says what the command can take in place of a site."""
    if otherwise and not config.exists():
        raise FedveilError(f"There is no settings file {config}. Name a site's with --config, or {otherwise}.")
    settings = load(SiteSettings, config)
    for source in settings.datasets.values():
        if isinstance(source, kind):
            return settings, source
    raise FedveilError(f"{config} has no data set for the task {task}.")
