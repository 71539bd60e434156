"""JPEG, PNG and DICOM files as square RGB pictures."""

import io
import logging
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedveil_tasks.nephropathy.images.dicom_process import decode_dicom
from fedveil_tasks.nephropathy.images.pictures import Flaw, Pixels, Unreadable, check_size, square

MAX_FILE_BYTES = 2**27
MAX_PIXELS = 50_000_000

# It quotes the values of a file's fields, and those name the patient.
logging.getLogger("pydicom").disabled = True


def read_file(path: str) -> bytes | None:
    try:
        # Not a pipe or a device, which could keep the job waiting for ever.
        return Path(path).read_bytes() if Path(path).is_file() and Path(path).stat().st_size <= MAX_FILE_BYTES else None
    except OSError:
        return None


def effort_of(path: str, size: int) -> int:
    """A measure of the time that a file takes to decode, from its header: the larger of its pixels and bytes."""
    length = pixels = 0
    # A file that is refused or damaged costs only its reading.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if Path(path).is_file() and Path(path).stat().st_size <= MAX_FILE_BYTES:
            length = Path(path).stat().st_size
            if has_dicom_mark(Path(path)):
                pixels = _pixels_of_dicom(path)
            else:
                with Image.open(path, formats=("JPEG", "PNG")) as image:
                    image.draft("RGB", (2 * size, 2 * size))
                    pixels = image.width * image.height
    return max(length, pixels * (pixels <= MAX_PIXELS))


def is_dicom(content: bytes) -> bool:
    return content[128:132] == b"DICM"


def has_dicom_mark(path: Path) -> bool:
    """Files on DICOM media have no ending, and are known by this mark alone (PS3.10)."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                return is_dicom(file.read(132))
    except OSError:
        pass
    return False


def decode(content: bytes, size: int) -> Pixels | Flaw:
    """The picture with its channels first, or why there is none."""
    if is_dicom(content):
        return decode_dicom(content, size, MAX_PIXELS)
    try:
        with warnings.catch_warnings(action="ignore"):
            return square(_from_picture(content, size), size)
    except Unreadable as error:
        return error.flaw
    except Exception:
        # Pillow has no one error for a damaged file, and no file may stop a job.
        return Flaw.DAMAGED


def _from_picture(content: bytes, size: int) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=("JPEG", "PNG"))
    check_size(image.width * image.height, MAX_PIXELS)
    image.draft("RGB", (2 * size, 2 * size))
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I"):
        return Image.fromarray((np.asarray(upright) >> 8).clip(0, 255).astype(np.uint8))
    return upright


def _pixels_of_dicom(path: str) -> int:
    # Imported here, because it is slow to load and most sites have no DICOM.
    from pydicom.filereader import dcmread, read_file_meta_info
    from pydicom.uid import DeflatedExplicitVRLittleEndian

    if read_file_meta_info(path).TransferSyntaxUID == DeflatedExplicitVRLittleEndian:
        return 0
    header = dcmread(path, stop_before_pixels=True, specific_tags=["Rows", "Columns"])
    return int(header.Columns * header.Rows)
