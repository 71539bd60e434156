"""JPEG, PNG and DICOM files as square RGB pictures."""

import io
import logging
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydicom.filereader import read_file_meta_info
from pydicom.misc import is_dicom
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import pixel_array
from pydicom.uid import DeflatedExplicitVRLittleEndian

MAX_FILE_BYTES = 2**27
MAX_PIXELS = 50_000_000

Pixels = NDArray[np.uint8]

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
            if not is_dicom(path):
                with Image.open(path, formats=("JPEG", "PNG")) as image:
                    image.draft("RGB", (2 * size, 2 * size))
                    pixels = image.width * image.height
            elif read_file_meta_info(path).TransferSyntaxUID != DeflatedExplicitVRLittleEndian:
                header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["Rows", "Columns"])
                pixels = int(header.Columns * header.Rows)
    return max(length, pixels * (pixels <= MAX_PIXELS))


def decode(content: bytes, size: int) -> Pixels | None:
    """Channels first. A picture that is not square gets black margins, so that none of it is cut off."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = _from_dicom(content) if content[128:132] == b"DICM" else _from_picture(content, size)
            square = ImageOps.pad(image.convert("RGB"), (size, size), Image.Resampling.BICUBIC)
    except Exception:
        # Neither library has one error for a damaged file, and no file may stop a job.
        return None
    return np.ascontiguousarray(np.asarray(square).transpose(2, 0, 1))


def _from_picture(content: bytes, size: int) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=("JPEG", "PNG"))
    _check_size(image.width, image.height)
    image.draft("RGB", (2 * size, 2 * size))
    upright = ImageOps.exif_transpose(image)
    return _to_eight_bits(np.asarray(upright), 16) if upright.mode.startswith("I") else upright


def _from_dicom(content: bytes) -> Image.Image:
    if DeflatedExplicitVRLittleEndian.encode() in content:
        raise ValueError("a deflated file would be unpacked whole before its size is known")
    header = pydicom.dcmread(io.BytesIO(content), stop_before_pixels=True)
    _check_size(header.Columns, header.Rows)
    pixels, bits = pixel_array(io.BytesIO(content), index=0), header.BitsStored
    if header.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, header)
        bits = 8 * pixels.itemsize
    image = _to_eight_bits(pixels, bits)
    return ImageOps.invert(image) if header.PhotometricInterpretation == "MONOCHROME1" else image


def _to_eight_bits(pixels: NDArray[np.integer], bits: int) -> Image.Image:
    return Image.fromarray((pixels >> max(bits - 8, 0)).clip(0, 255).astype(np.uint8))


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError("too many pixels")
