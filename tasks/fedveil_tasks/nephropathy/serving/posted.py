"""Patients that arrive in a request, read by the same rules as the hospital's own table."""

from pydantic import TypeAdapter, ValidationError

from fedveil.errors import FedveilError
from fedveil.tables.headers import simplify
from fedveil_tasks.nephropathy.catalogue import Catalogue
from fedveil_tasks.nephropathy.reading.charts import Charts
from fedveil_tasks.nephropathy.reading.format import ClinicalFormat
from fedveil_tasks.nephropathy.reading.rows import read_from_memory, rows_as_csv

MAX_BODY_BYTES = 2**22
MAX_ROWS = 10_000
_MAX_COLUMNS = 1_000

_Row = dict[str, bool | int | float | str | None]
_ROWS: TypeAdapter[list[_Row] | _Row] = TypeAdapter(list[_Row] | _Row)


def read_posted(body: bytes, is_json: bool, site: ClinicalFormat, catalogue: Catalogue) -> Charts:
    """The site's own headers, units and words apply. Its files do not, so a request can name none of them."""
    table = _as_csv(body) if is_json else body
    # Unlike the site's table, a request need not have every column that the settings name.
    top = simplify(table.partition(b"\n")[0].decode(errors="replace"))
    columns = {role: header for role, header in site.columns.items() if simplify(header) in top}
    shared = ("units", "values", "ignored", "date_order", "decimal_comma")
    layout = ClinicalFormat().model_copy(update={"columns": columns, **{key: getattr(site, key) for key in shared}})
    return read_from_memory(table, layout, catalogue, "The request", MAX_ROWS)


def _as_csv(body: bytes) -> bytes:
    try:
        found = _ROWS.validate_json(body)
    except ValidationError:
        raise FedveilError('Send an object such as {"age": 63, "hba1c": 8.1}, or a list of such objects.') from None
    rows = found if isinstance(found, list) else [found]
    if len(rows) > MAX_ROWS or len({key for row in rows for key in row}) > _MAX_COLUMNS:
        raise FedveilError(f"A request takes at most {MAX_ROWS:,} patients and {_MAX_COLUMNS:,} different keys.")
    return rows_as_csv(rows)
