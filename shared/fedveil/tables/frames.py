"""Hands a pandas DataFrame to the readers of files, so that one set of rules reads both. Quick to import."""

import errno
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from fedveil.errors import FedveilError
from fedveil.tables.scratch import folder_is_full, scratch_file

if TYPE_CHECKING:
    import pandas as pd

# Above this, a float no longer holds every whole number.
_LARGEST_WHOLE = 2**53


def is_frame(data: object) -> TypeGuard["pd.DataFrame"]:
    """Whether this is a DataFrame. It does not import pandas, since whoever has a DataFrame has done that."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame)


@contextmanager
def frame_as_file(frame: "pd.DataFrame") -> Iterator[Path]:
    """Yields the path of a Parquet file that holds the frame, with one row for each of its rows.

    Numbers stay numbers, missing values become empty cells, and all else is spelt as `to_csv` would spell it. A named
    index counts as columns. A FedveilError that names the path is made to name the DataFrame instead.
    """
    # The rows have no name on disk, so that not even a killed kernel leaves them behind. The link gives the suffix.
    with scratch_file() as file, tempfile.TemporaryDirectory(prefix="fedveil-") as folder:
        path = Path(folder) / "DataFrame.parquet"
        path.symlink_to(f"/dev/fd/{file.fileno()}")
        _write_parquet(_columns_of(frame), path.readlink())
        try:
            yield path
        except FedveilError as error:
            if str(path) not in (message := str(error)):
                raise
            name = "The DataFrame" if message.startswith(str(path)) else "the DataFrame"
            raise FedveilError(message.replace(str(path), name)) from None


def write_parquet(frame: "pd.DataFrame", path: Path) -> None:
    """Writes the frame as `frame_as_file` does. It may have no rows."""
    _write_parquet({str(name): _plain(cells) for name, cells in frame.items()}, path.absolute())


def _columns_of(frame: "pd.DataFrame") -> dict[str, "pd.Series"]:
    columns = [(_header_of(label), cells) for label, cells in frame.items()]
    taken = {header.lower() for header, _ in columns}
    levels = [
        (header, frame.index.get_level_values(number).to_series())
        for number, name in enumerate(frame.index.names)
        if name is not None and (header := _header_of(name)).lower() not in taken
    ]
    named = [(header or f"column {number}", cells) for number, (header, cells) in enumerate(levels + columns, start=1)]
    if not (named and len(frame.index)):
        raise FedveilError(f"The DataFrame has no {'rows' if named else 'columns'}.")
    # DuckDB would rename the second, and so hide from the reader that it has a choice to make.
    header, count = Counter(header.lower() for header, _ in named).most_common(1)[0]
    if count > 1:
        raise FedveilError(f"The DataFrame has more than one column named {header!r}. Rename all but one.")
    return {header: _plain(cells.reset_index(drop=True)) for header, cells in named}


def _header_of(label: object) -> str:
    return " ".join(map(_text_of, label if isinstance(label, tuple) else [label])).strip()


def _plain(cells: "pd.Series") -> "pd.Series":
    """The column as whole numbers, floats or text."""
    import pandas as pd

    if isinstance(cells.dtype, pd.CategoricalDtype | pd.SparseDtype):
        cells = cells.astype(object)
    cells = cells.infer_objects()
    if cells.dtype.kind in "iu":
        return cells.astype("Int64" if cells.dtype.kind == "i" else "UInt64")
    if cells.dtype.kind == "f":
        known = cells.dropna().astype("float64")
        # One missing value makes pandas turn whole numbers into floats, and an id or a code 7 into 7.0.
        if ((known.abs() < _LARGEST_WHOLE) & (known == known.round())).all():
            return cells.astype("Int64")
        return cells.astype("float32" if cells.dtype.itemsize <= 4 else "float64")
    texts = cells.astype(str) if cells.dtype.kind in "Mm" else cells.astype(object).map(_text_of)
    return texts.astype(object).where(cells.notna(), None)


def _text_of(cell: object) -> str:
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell).encode(errors="replace").decode()
    return text.replace("\0", " ")


def _write_parquet(columns: dict[str, "pd.Series"], path: Path) -> None:
    import duckdb
    import pandas as pd

    from fedveil.tables.loading import connect

    # DuckDB would guess the type of a text column from a sample of it.
    casts = (f"#{n}{'::VARCHAR' if cells.dtype == object else ''}" for n, cells in enumerate(columns.values(), start=1))
    names = (header.replace('"', '""') for header in columns)
    selected = ", ".join(f'{cast} AS "{name}"' for cast, name in zip(casts, names, strict=True))
    try:
        with connect() as database:
            rows = database.from_df(pd.DataFrame(columns, copy=False)).project(selected)
            rows.write_parquet(str(path), use_tmp_file=False)
    except duckdb.Error as error:
        if os.strerror(errno.ENOSPC) in str(error):
            raise folder_is_full() from None
        raise FedveilError(f"Cannot read the DataFrame: {str(error).splitlines()[0]}") from None
