"""Fills the templates in this folder."""

from typing import Any

from fedveil.pages import templates_of
from fedveil_tasks.nephropathy.spec import NOTICE


def _percent(chance: float) -> str:
    """No model is sure enough for 0% or 100%."""
    return "under 1%" if chance < 0.01 else "over 99%" if chance > 0.99 else f"{chance:.0%}"


_TEMPLATES = templates_of(__package__, percent=_percent)


def fill(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(notice=NOTICE, **values)
