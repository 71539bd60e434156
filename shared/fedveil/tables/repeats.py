"""Finds the rows that two files or sheets of one export share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedveil.errors import FedveilError
from fedveil.tables.dates import define_stamp
from fedveil.tables.format import DateOrder
from fedveil.tables.headers import simplify
from fedveil.tables.loading import Loaded, Part

Mask = NDArray[np.bool_]
Keys = NDArray[np.uint64]

# A value's hash, however it is spelt. Degrees are compared as 32-bit floats, which is how Parquet often holds them.
_MACRO = r"""
CREATE OR REPLACE MACRO sense_of(text) AS CASE
    WHEN text ISNULL OR lower(text) IN ('na', 'n/a', 'nan', 'null', '\n') THEN 0
    WHEN regexp_full_match(text, '-?\d+([.,]0*)?') THEN hash(regexp_replace(text, '^(-?)0*(\d+).*', '\1\2'))
    WHEN regexp_full_match(text, '-?\d{0,3}[.,]\d+') THEN hash(try_cast(replace(text, ',', '.') AS FLOAT))
    WHEN regexp_full_match(text, '-?\d+[.,]\d+') THEN hash(try_cast(replace(text, ',', '.') AS DOUBLE))
    WHEN length(text) < 50 AND regexp_matches(text, '^[\pL\d]+[-/. 年]+[\pL\d]+[-/., 月]+\d')
        THEN hash(coalesce(try(stamp(text))::VARCHAR, lower(text)))
    ELSE hash(lower(text))
END
"""
# What pandas and R call the column that numbers a file's rows.
_ROW_NUMBERS = ("", "unnamed0")


@dataclass(frozen=True)
class _Layout:
    """The columns of one or more tables. A column is known by its role, or else by its header."""

    roles: frozenset[str]
    columns: tuple[str, ...]


def find_repeats(
    loaded: Loaded,
    keys: Keys,
    is_usable: Mask,
    order: DateOrder | None,
    *,
    keyed_roles: Sequence[Sequence[str]],
    keeps_other_roles: bool = False,
) -> Mask:
    """The rows to leave out, so that one which stands m times in one table and n in another counts max(m, n) times.

    Two rows are one if they have the same key, and agree in every column that all the tables have. Were each two
    tables compared by their own columns, one row could stand for several that differ, and so remove them all. The key
    stands in for one column from each group of `keyed_roles`: the first that the table has. Only the tables that share
    a key are read a second time, to compare their columns.

    `keeps_other_roles` is for a key that names the protected unit, whose rows may affect each other. Each two tables
    are then compared by their own columns, and a row is no repeat of one whose table lacks any of its roles.
    """
    is_repeat = np.zeros(len(keys), bool)
    if len(loaded.parts) < 2:
        return is_repeat
    places = loaded.fetch("rowid")
    bounds = np.searchsorted(places, [*(part.first for part in loaded.parts), np.iinfo(np.int64).max])
    spans = [slice(*pair) for pair in zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True)]
    distinct = np.sort(np.concatenate([_distinct(keys[span][is_usable[span]]) for span in spans]))
    shared = _distinct(distinct[1:][distinct[1:] == distinct[:-1]])
    if not len(shared):
        return is_repeat
    is_doubted = is_usable & (shared[np.searchsorted(shared, keys).clip(max=len(shared) - 1)] == keys)

    database = loaded.database
    define_stamp(loaded, order)
    database.execute(_MACRO)
    database.execute(
        "CREATE OR REPLACE TABLE compared (place BIGINT, part INT, layout INT, key UBIGINT, cells UBIGINT[])"
    )
    layouts: dict[_Layout, int] = {}
    common = set.intersection(*(set(_columns_of(part, keyed_roles)) for part in loaded.parts))
    for number, (part, span) in enumerate(zip(loaded.parts, spans, strict=True)):
        if len(rows := np.flatnonzero(is_doubted[span]) + span.start):
            columns = _columns_of(part, keyed_roles)
            columns = columns if keeps_other_roles else {name: columns[name] for name in sorted(common)}
            kind = layouts.setdefault(_Layout(frozenset(part.positions), tuple(columns)), len(layouts))
            database.register("doubted", {"place": rows, "line": part.lines_of(places[rows]), "key": keys[rows]})
            _compare(loaded, part, f"{number}, {kind}", list(columns.values()))
    database.unregister("doubted")

    # The copy that is kept is the one with the most columns that the reader knows.
    ranked = sorted(layouts, key=lambda layout: -len(layout.roles))
    for rank, layout in enumerate(ranked):
        is_repeat[_drop(loaded, _repeats_within(layouts[layout]))] = True
        for other in ranked[:rank]:
            if layout.roles <= other.roles or not keeps_other_roles:
                both = [column for column in layout.columns if column in other.columns]
                own, kept = (_numbered(layouts[each], list(map(each.columns.index, both))) for each in (layout, other))
                query = f"SELECT place FROM ({own}) SEMI JOIN ({kept}) USING (key, sense, copy)"
                is_repeat[_drop(loaded, query)] = True
    database.execute("DROP TABLE compared")
    return is_repeat


def later_copies(keys: Keys, is_usable: Mask) -> Mask:
    """The usable rows whose key an earlier usable row has."""
    is_copy, rising = np.zeros(len(keys), bool), np.sort(keys[is_usable])
    # To sort the keys alone is far quicker than to sort their places, and most tables have no copies.
    if (rising[1:] == rising[:-1]).any():
        rows = np.flatnonzero(is_usable)
        is_copy[rows] = True
        is_copy[rows[np.unique(keys[rows], return_index=True)[1]]] = False
    return is_copy


def _distinct(keys: Keys) -> Keys:
    keys = np.sort(keys)
    return np.append(keys[:1], keys[1:][keys[1:] != keys[:-1]])


def _columns_of(part: Part, keyed_roles: Sequence[Sequence[str]]) -> dict[str, int]:
    """The position of each column to compare, in the order of their names."""
    roles = {positions[0]: role for role, positions in reversed(part.positions.items())}
    keyed = {role for group in keyed_roles for role in [each for each in group if each in part.positions][:1]}
    columns: dict[str, int] = {}
    for position, header in enumerate(part.headers):
        role = roles.get(position)
        if role not in keyed and (role or simplify(header) not in _ROW_NUMBERS):
            name = f"role {role}" if role else simplify(header)
            columns[f"{name} {position}" if name in columns else name] = position
    return dict(sorted(columns.items()))


def _compare(loaded: Loaded, part: Part, origin: str, positions: Sequence[int]) -> None:
    """Add the cells of the table's doubted rows to `compared`."""
    with part.reopen() as table:
        cells, before = ", ".join(f"#{n + 1}" if table.types[n] == "VARCHAR" else _as_text(n) for n in positions), 0
        for batch in table.batches:
            again = f"SELECT {before} + row_number() OVER () AS line, [{cells}]::VARCHAR[] AS cells FROM {batch}"
            loaded.database.execute(
                f"INSERT INTO compared SELECT place, {origin}, key, "
                "list_transform(list_transform(cells, lambda cell: tidy(cell)), lambda cell: sense_of(cell)) "
                f"FROM ({again}) JOIN doubted USING (line)"
            )
            before += loaded.database.execute(f"SELECT count(*) FROM {batch}").fetchall()[0][0]
        if part.has_changed:
            raise FedveilError(f"{part.path} changed while it was being read. Try again.")


def _as_text(position: int) -> str:
    return f"try(#{position + 1}::VARCHAR)"


def _repeats_within(layout: int) -> str:
    numbered = (
        "SELECT place, key, hash(cells) AS sense, row_number() OVER (PARTITION BY part, key, sense ORDER BY place) "
        f"AS copy FROM compared WHERE layout = {layout}"
    )
    return f"SELECT place FROM ({numbered}) QUALIFY place > min(place) OVER (PARTITION BY key, sense, copy)"


def _numbered(layout: int, columns: Sequence[int]) -> str:
    sense = f"hash(list_select(cells, {[column + 1 for column in columns]}::BIGINT[]))"
    return (
        f"SELECT place, key, {sense} AS sense, row_number() OVER (PARTITION BY key, sense ORDER BY place) AS copy "
        f"FROM compared WHERE layout = {layout}"
    )


def _drop(loaded: Loaded, query: str) -> NDArray[np.int64]:
    found = loaded.database.execute(f"DELETE FROM compared WHERE place IN ({query}) RETURNING place")
    return np.asarray(found.fetchnumpy()["place"])
