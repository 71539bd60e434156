"""Which files a path stands for."""

from datetime import UTC, datetime
from pathlib import Path

from fedveil.errors import FedveilError

PARQUET = (".parquet", ".pq")
WORKBOOK = (".xlsx", ".xlsm")
STATISTICAL = (".dta", ".sav", ".zsav", ".sas7bdat", ".xpt")
_TEXT = (".csv", ".tsv", ".txt", ".gz")
_UNSUPPORTED = (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".bz2", ".xz", ".7z", ".zst")
_FORMATS = "CSV, gzipped CSV, Parquet, xlsx, Stata, SPSS or SAS"
MAX_FILES = 20_000


def files_in(path: Path) -> tuple[list[Path], list[Path]]:
    """The tables, in order of their names, and the folder's other files."""
    tables: list[Path] = []
    others: list[Path] = []
    if path.is_file():
        tables.append(path)
    elif path.is_dir():
        for file in path.rglob("*"):
            # Hidden files, an open workbook's lock and markers such as _SUCCESS are no data.
            if file.is_file() and not any(part.startswith((".", "~$", "_")) for part in file.relative_to(path).parts):
                is_table = file.suffix.lower() in (*_TEXT, *PARQUET, *WORKBOOK, *STATISTICAL, *_UNSUPPORTED)
                (tables if is_table else others).append(file)
                if len(tables) + len(others) > MAX_FILES:
                    raise FedveilError(f"The folder {path} holds more than the limit of {MAX_FILES:,} files.")
        if not tables:
            endings = ", ".join(sorted({file.suffix.lower()[:10] or "no ending" for file in others})[:5])
            found = f" It has only files with {endings}." if others else ""
            raise FedveilError(f"The folder {path} holds no {_FORMATS} file.{found}")
    else:
        raise FedveilError(f"There is no file or folder {path}.")
    for file in tables:
        if file.suffix.lower() in _UNSUPPORTED:
            raise FedveilError(f"{file} is not {_FORMATS}. Unpack it, or save it as one of those.")
    return sorted(tables), sorted(others)


def signature(path: Path) -> list[tuple[Path, int, float]]:
    """Each table's name, size and time of change."""
    return [(file, (status := file.stat()).st_size, status.st_mtime) for file in files_in(path)[0]]


def last_changed(path: Path) -> datetime:
    return datetime.fromtimestamp(max(changed for _, _, changed in signature(path)), UTC)
