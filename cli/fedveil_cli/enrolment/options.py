"""The options that the enrolment commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

DEFAULT_AUTHORITY = Path("authority")
Authority = Annotated[Path, Option(help="The authority's folder.", envvar="FEDVEIL_AUTHORITY", metavar="FOLDER")]
Fingerprint = Annotated[
    str | None, Option(help="As the other side told it to you. Nothing happens unless it matches.", metavar="DIGITS")
]


@dataclass(frozen=True)
class Change:
    authority: Authority = DEFAULT_AUTHORITY
    days: Annotated[
        int | None, Option(min=1, max=3650, help="How long what is signed now lasts: 365 by default.", metavar="N")
    ] = None
    via: Annotated[str | None, Option(help="Reach the server here, not as sites do.", metavar="HOST:PORT")] = None
    offline: Annotated[bool, Option("--offline", help="Do not call the server. You carry two files to it.")] = False
