"""Options that several of Fedveil's own commands share. Those that tasks use too are in `fedveil.commands`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Argument, Option

from fedveil.commands.service import LogFormat

if TYPE_CHECKING:
    from fedveil.config import Section
    from fedveil_client.settings import SiteSettings

SettingsT = TypeVar("SettingsT", bound="Section")


Logs = Annotated[LogFormat, Option("--log-format", help="How to write the log.", envvar="FEDVEIL_LOG_FORMAT")]
Metrics = Annotated[
    str | None, Option(help="In place of `metrics` in the settings.", envvar="FEDVEIL_METRICS", metavar="HOST:PORT")
]
JobFile = Annotated[Path, Argument(help="The job, as TOML.", metavar="JOB.toml")]
ServerConfig = Annotated[Path, Option("--config", help="The server's settings.", envvar="FEDVEIL_SERVER_CONFIG")]
Rounds = Annotated[int | None, Option(help="Override the rounds. Epsilon stays; the noise follows.", metavar="N")]


def site_settings(config: Path) -> "SiteSettings":
    from fedveil.config import load
    from fedveil_client.settings import SiteSettings

    return load(SiteSettings, config)


def with_metrics(settings: SettingsT, address: str | None) -> SettingsT:
    from fedveil.config import check_address

    return settings.model_copy(update={"metrics": check_address(address, "--metrics")}) if address else settings
