"""Options that Fedveil's own commands share with those of tasks."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

DEFAULT_SITE_CONFIG = Path("site.toml")

SiteConfig = Annotated[Path, Option("--config", help="The site's settings.", envvar="FEDVEIL_SITE_CONFIG")]
Listen = Annotated[str, Option(help="Where to answer.", metavar="HOST:PORT")]
TokenFile = Annotated[
    Path | None, Option(help="Holds the token that callers must send. Needed off loopback.", metavar="FILE")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
StopWithParent = Annotated[bool, Option("--stop-with-parent", hidden=True)]


def command_group(description: str) -> typer.Typer:
    # Typer's own tracebacks print local variables, and those can be keys or private rows.
    return typer.Typer(help=description, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter whose type is a dataclass stands for that class's fields, each of which is an option."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {each.name: each.annotation for each in parameters if is_dataclass(each.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def run(**given: Any) -> None:
        grouped = {name: group(**{field: given.pop(field) for field in fields[name]}) for name, group in groups.items()}
        command(**given, **grouped)

    flat = [field for each in parameters for field in fields.get(each.name, {"": each}).values()]
    run.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run
