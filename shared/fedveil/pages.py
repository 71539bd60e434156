"""The one set-up of Jinja, for every page of Fedveil and of its tasks."""

import math
from collections.abc import Callable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedveil.privacy.display import show_guarantee, show_left, show_spent


def templates_of(package: str, **filters: Callable[..., Any]) -> Environment:
    """The templates in a package's folder, or beside a module.

    Every value is escaped, whatever the template's suffix, and an undefined name is an error. Besides `filters`, they
    have the filters `spent` and `left` for an epsilon, the test `infinite`, and `guarantee(epsilon, delta, unit)`.
    """
    templates = Environment(
        loader=PackageLoader(package, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"spent": show_spent, "left": show_left, **filters}
    templates.tests["infinite"] = math.isinf
    templates.globals["guarantee"] = show_guarantee
    return templates
