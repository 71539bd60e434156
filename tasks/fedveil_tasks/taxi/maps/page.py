"""The page, with its data inside or fetched from the site's own service."""

import base64
import hashlib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined


def render_map(data: Mapping[str, Any] | None) -> str:
    template, script, style = (
        files(__package__).joinpath(f"map.{kind}").read_text("utf-8") for kind in ("html", "js", "css")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = Environment(autoescape=True, undefined=StrictUndefined).from_string(template)
    return page.render(data=data, script=script, script_digest=digest, style=style)
