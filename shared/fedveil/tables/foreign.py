"""Says what a file that could not be read really is, by its first bytes."""

import gzip
import re
import zipfile
import zlib
from pathlib import Path

from fedveil.tables.files import PARQUET, STATISTICAL, WORKBOOK

_SAVE = "Save it as CSV."
_UNPACK = "Unpack it."
_TEXT = "plain text"
# A pattern for the first bytes, what that makes the file, and either the endings under which it is read or advice.
_SIGNATURES: tuple[tuple[bytes, str, tuple[str, ...] | str], ...] = (
    (rb"PAR1\x15", "a Parquet file", PARQUET),
    (rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01\0", "a Stata file", (".dta",)),
    (rb"\$FL[23]", "an SPSS file", (".sav", ".zsav")),
    (rb"\0{12}\xc2\xea\x81\x60", "a SAS file", (".sas7bdat",)),
    (rb"HEADER RECORD\*{7}LIB", "a SAS transport file", (".xpt",)),
    (rb"\0{12}\xc2\xea\x81\x63", "a SAS catalogue of formats", "Give the data set."),
    (rb"\*\*COMPRESSED\*\*", "a SAS CPORT file", _SAVE),
    (rb".{0,200}SPSS PORT FILE", "an SPSS portable file", "Save it as CSV or as .sav."),
    (rb"\xd0\xcf\x11\xe0", "an xls workbook, or an Office file with a password", "Save it as CSV or as plain xlsx."),
    (rb"(?i:(\s*%[^\n]*\n)*\s*@relation\s)", "an ARFF file", _SAVE),
    (rb"RD[ABX][23]\n|[ABX]\n\0\0\0[\x02\x03]", "an R data file", _SAVE),
    (rb"ARROW1|FEA1\0", "an Arrow or Feather file", "Save it as CSV or Parquet."),
    (rb"ORC[\0-\x08\x0a-\x1f]|Obj\x01", "an ORC or Avro file", "Save it as CSV or Parquet."),
    (rb"MATLAB \d", "a MATLAB file", _SAVE),
    (rb"\x89HDF", "an HDF5 file", _SAVE),
    (rb"\x93NUMPY", "a NumPy file", _SAVE),
    (rb"\x80[\x02-\x05]", "a Python pickle", _SAVE),
    (rb"SQLite format 3", "an SQLite database", _SAVE),
    (rb".{8}DUCK.\0\0", "a DuckDB database", _SAVE),
    (rb".{4}Standard (Jet|ACE) DB", "an Access database", _SAVE),
    (rb"[\x03\x30\x83\x8b].[\x01-\x0c][\x01-\x1f].{8}\0\0", "a dBase file", _SAVE),
    (rb"\0\0\x27\x0a", "a shapefile", "Save it as CSV, or zones as GeoJSON."),
    (rb"%PDF-", "a PDF document", "Export the table as CSV."),
    (rb"\{\\rtf", "an RTF document", "Save it as plain text."),
    (rb"\x89PNG|\xff\xd8\xff|.{128}DICM", "an image", "Give a table."),
    (rb"MSH\|\^", "an HL7 version 2 message", "Export a table as CSV."),
    (rb"BZh\d1AY", "packed with bzip2", _UNPACK),
    (rb"\xfd7zXZ", "packed with xz", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "packed with Zstandard", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a", "a 7-Zip or RAR archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the file with `git lfs pull`."),
    (rb"(?i:\s*<(!doctype html|html|table|meta))", "an HTML page", _SAVE),
    (rb"\s*<(\?xml|\w[^<>,;\t|]*>\s*<)", "XML", _SAVE),
    (rb'\s*(\[\s*)?\{\s*"|\s*\[\s*\[', "JSON", _SAVE),
)
_MEMBERS: dict[str, tuple[str, tuple[str, ...] | str]] = {
    "xl/workbook.xml": ("an Excel workbook", WORKBOOK),
    "xl/workbook.bin": ("a binary Excel workbook", "Save it as CSV or xlsx."),
    "content.xml": ("an OpenDocument file", "Save it as CSV or xlsx."),
    "Index/Document.iwa": ("a Numbers file", "Export it as CSV or xlsx."),
    "word/document.xml": ("a Word document", "Export the table as CSV."),
}
_SAMPLE_BYTES = 2**16


def why_foreign(path: Path) -> str | None:
    """A message for a file that is empty, or is not what its name says. It is None for any other.

    Ask only about a file that has been refused already. Where there is no header, the first bytes are a record's.
    """
    try:
        with path.open("rb") as file:
            start = file.read(_SAMPLE_BYTES)
        if is_packed := start.startswith(b"\x1f\x8b"):
            with gzip.open(path) as file:
                start = file.read(_SAMPLE_BYTES)
    except (OSError, EOFError, zlib.error):
        return None
    if len(start) < _SAMPLE_BYTES and not start.lstrip(b"\xef\xbb\xbf\xff\xfe").strip():
        return f"{path} is empty."
    kind, remedy = _kind_of(path, start.removeprefix(b"\xef\xbb\xbf"))
    if is_packed and kind in ("", _TEXT):
        kind, remedy = "a gzip file", (".gz",)
    elif isinstance(remedy, str):
        return f"{path} is {kind}, which cannot be read as a table. {remedy}" if kind else None
    elif is_packed:
        return f"{path} is {kind}, packed with gzip. {_UNPACK}"
    if path.suffix.lower() in remedy:
        return None
    return f"{path} is {kind} with the wrong ending. Rename it to end in {remedy[0]}."


def _kind_of(path: Path, start: bytes) -> tuple[str, tuple[str, ...] | str]:
    if start.startswith(b"PK\x03\x04"):
        try:
            with zipfile.ZipFile(path) as archive:
                names = set(archive.namelist())
        except (zipfile.BadZipFile, ValueError, OSError):
            return ("", "") if path.suffix.lower() in WORKBOOK else ("a zip file", _UNPACK)
        return next((kind for name, kind in _MEMBERS.items() if name in names), ("a zip file", _UNPACK))
    for pattern, kind, remedy in _SIGNATURES:
        if re.match(pattern, start, re.DOTALL):
            return kind, remedy
    is_table_of_text = b"\0" not in start and re.match(rb"[^\n]*[,;\t|][^\n]*\n", start)
    if is_table_of_text and path.suffix.lower() in (*PARQUET, *WORKBOOK, *STATISTICAL, ".gz"):
        return _TEXT, (".csv",)
    return "", ""
