"""How a result shows itself in a notebook and at Python's prompt. Quick to import: pandas comes on first use."""

import html
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_MAX_ROWS = 20
_MAX_COLUMNS = 20
_MAX_CELL_CHARACTERS = 80
_TEXT_WIDTH = 100
# Without these classes, a notebook would typeset whatever a user's text has between two dollar signs.
_NO_FORMULAS = "tex2jax_ignore mathjax_ignore"


class Displayed:
    """A result that shows as a title, paragraphs and tables. A dataclass needs `repr=False` to inherit that."""

    def to_pandas(self) -> "pd.DataFrame":
        """The whole of the result's main table, with its values unrounded."""
        raise NotImplementedError

    def _title(self) -> str:
        raise NotImplementedError

    def _blocks(self) -> Sequence["str | pd.DataFrame"]:
        """The paragraphs and tables that follow the title. An empty one is left out."""
        return [self.to_pandas()]

    def __repr__(self) -> str:
        blocks = [
            textwrap.fill(_printable(block), _TEXT_WIDTH, break_long_words=False, break_on_hyphens=False)
            if isinstance(block, str)
            else _shown(block).to_string(index=False, max_cols=_MAX_COLUMNS)
            for block in (self._title(), *self._blocks())
            if len(block)
        ]
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        blocks = [
            f"<p>{html.escape(_printable(block))}</p>"
            if isinstance(block, str)
            else _shown(block).to_html(border=0, escape=True, index=False, max_cols=_MAX_COLUMNS)
            for block in self._blocks()
            if len(block)
        ]
        title = f"<p><strong>{html.escape(_printable(self._title()))}</strong></p>"
        return "\n".join([f'<div class="{_NO_FORMULAS}">', title, *blocks, "</div>"])


def frame_of(rows: Iterable[Mapping[str, object]], columns: Sequence[str] | None = None) -> "pd.DataFrame":
    """A DataFrame of these rows. Give `columns` if there may be no row."""
    import pandas as pd

    return pd.DataFrame(list(rows), columns=columns)


def _shown(table: "pd.DataFrame") -> "pd.DataFrame":
    """The table as text, with a long one cut to its first rows and a last one that says how many more there are."""
    top = table.head(_MAX_ROWS).astype(object)
    top = top.where(top.notna(), None)
    rows = [[_cell(value) for value in row] for row in top.itertuples(index=False)]
    if (more := len(table) - len(top)) > 0:
        rows.append([f"and {more:,} more", *["..."] * (len(table.columns) - 1)])
    return type(table)(rows, columns=[_cell(name) for name in table.columns])


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if 0 < abs(value) < 1e-3 or abs(value) >= 1e15 else f"{value:,.4f}"
    text = "-" if value is None else _printable(str(value))
    return text if len(text) <= _MAX_CELL_CHARACTERS else text[: _MAX_CELL_CHARACTERS - 3] + "..."


def _printable(text: str) -> str:
    """A user's text must not send control codes to a terminal, or reverse the text around it."""
    return "".join(each if each.isprintable() else " " for each in text)
