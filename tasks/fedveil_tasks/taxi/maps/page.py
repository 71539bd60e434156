"""The page, with its data inside or fetched from the site's own service."""

import base64
import hashlib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from fedveil.pages import templates_of


def render_map(data: Mapping[str, Any] | None) -> str:
    script, style = (files(__package__).joinpath(f"map.{kind}").read_text("utf-8") for kind in ("js", "css"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = templates_of(__package__).get_template("map.html")
    return page.render(data=data, script=script, script_digest=digest, style=style)
