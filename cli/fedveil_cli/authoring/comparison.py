"""Compares readings of one site with what its task declares. Each function yields the faults that it finds."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from fedveil.privacy.sensitivity import Sensitivities
from fedveil_cli.authoring.reading import Reading

# For the rounding of a norm. The sums themselves are exact.
_SLACK = 1 + 1e-9


def compare_repeat(first: Reading, second: Reading) -> Iterator[str]:
    """The same records were read twice."""
    differing = [name for name, value in first.exact.items() if not np.array_equal(value, second.exact.get(name, ()))]
    differing += [f"the {part} table" for part, table in first.tables.items() if table != second.tables[part]]
    if differing:
        yield (
            f"Reading the same records twice changed {', '.join(differing)}. The task keeps state from one unit or "
            "reading to the next, or draws random numbers. Each unit's values must follow from its own rows alone."
        )


def compare_shapes(whole: Reading, part: Reading) -> Iterator[str]:
    """`part` lacks some of the units."""
    if list(whole.exact) != list(part.exact):
        yield "Which statistics are released depends on the records."
    for name in whole.exact.keys() & part.exact.keys():
        if whole.exact[name].shape != part.exact[name].shape:
            yield f"The shape of the statistic {name} depends on the records."
        if not np.array_equal(whole.noised[name], part.noised[name]):
            yield f"What the task keeps as the statistic {name} depends on the records, and not only on its release."
    for name, table in whole.tables.items():
        for what, value in table.public.items():
            if value != part.tables[name].public[what]:
                yield f"The {name} table's {what} depends on the records. Take it from a noised count."


def compare_neighbour(declared: Sensitivities, whole: Reading, less: Reading) -> Iterator[str]:
    """`less` lacks one unit, and has the same shapes."""
    for name, value in whole.exact.items():
        moved, allowed = np.linalg.norm(value - less.exact[name]), declared.by_name[name].sensitivity
        if moved > allowed * _SLACK:
            yield f"Removing one {declared.unit} moved the statistic {name} by more than its sensitivity, {allowed:g}."
    for part, table in whole.tables.items():
        before, after = table.units, less.tables[part].units
        if declared.rows_changed is None:
            if Counter(after) - Counter(before) or len(before) - len(after) > 1:
                yield f"Removing one {declared.unit} changed the rows of another in the {part} table."
            continue
        scored = {"validation": declared.validation, "evaluation": declared.evaluation}.get(part)
        most = scored.rows if scored else declared.rows_changed
        if len(before) != len(after) or sum(old != new for old, new in zip(before, after, strict=True)) > most:
            yield f"Removing one {declared.unit} changed more than the {most} row(s) declared for the {part} table."


def compare_halves(declared: Sensitivities, whole: Reading, first: Reading, second: Reading) -> Iterator[str]:
    """Each unit is in one half, and the shapes agree. It finds what only a rare unit, such as the oldest, moves."""
    for name, value in whole.exact.items():
        if not declared.by_name[name].changes_rows and not np.array_equal(
            value, first.exact[name] + second.exact[name]
        ):
            yield f"What one {declared.unit} adds to the statistic {name} depends on the others."
    for part, table in whole.tables.items() if declared.rows_changed is None else ():
        if Counter(table.units) != Counter(first.tables[part].units + second.tables[part].units):
            yield f"One {declared.unit}'s rows in the {part} table, or its being there, depend on the others."
