"""Decodes DICOM files. It runs as a process of its own, which `dicom_process` starts and talks to."""

import io
import resource
import signal
import struct
import sys
from contextlib import suppress
from typing import IO

import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut, apply_voi_lut
from pydicom.pixels.utils import pixel_array
from pydicom.uid import DeflatedExplicitVRLittleEndian

from fedveil_tasks.nephropathy.images.dicom_process import REQUEST
from fedveil_tasks.nephropathy.images.pictures import Flaw, Unreadable, check_size, square

MAX_CPU_SECONDS = 10
MAX_MEMORY_BYTES = 2**32
_BEYOND_ANY_WINDOW = np.array([-1e12, 1e12])


def picture_in(content: bytes, most_pixels: int) -> Image.Image:
    """The first frame, as a viewer shows it."""
    if DeflatedExplicitVRLittleEndian.encode() in content:
        # It would be unpacked whole before its size is known.
        raise Unreadable(Flaw.NO_DECODER)
    header = pydicom.dcmread(io.BytesIO(content), stop_before_pixels=True)
    check_size(header.Columns * header.Rows, most_pixels)
    try:
        is_available = get_decoder(header.file_meta.TransferSyntaxUID).is_available
    except NotImplementedError:
        is_available = False
    if not is_available:
        raise Unreadable(Flaw.NO_DECODER)
    pixels, kind = pixel_array(io.BytesIO(content), index=0), header.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = apply_color_lut(pixels, header)
        return Image.fromarray(_highest_bits(colours, 8 * colours.itemsize))
    if not kind.startswith("MONOCHROME"):
        return Image.fromarray(_highest_bits(pixels, header.BitsStored))
    image = Image.fromarray(_greys(pixels, header))
    return ImageOps.invert(image) if kind == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE" else image


def _greys(pixels: NDArray[np.integer], header: pydicom.Dataset) -> NDArray[np.uint8]:
    """Applies the modality and VOI transforms (PS3.3 C.11), and spreads their whole output range over eight bits."""
    if header.get("VOILUTSequence"):
        # A table is indexed by whole numbers.
        shown = apply_voi_lut(np.rint(apply_modality_lut(pixels, header)).astype(np.int64), header)
        return _highest_bits(shown, header.VOILUTSequence[0].LUTDescriptor[2])
    if header.get("WindowCenter") is not None and header.get("WindowWidth"):
        low, high = apply_voi_lut(_BEYOND_ANY_WINDOW, header)
        shown = apply_voi_lut(apply_modality_lut(pixels, header), header)
        greys: NDArray[np.uint8] = np.rint((shown - low) * (255 / (high - low))).astype(np.uint8)
        return greys
    if header.get("ModalityLUTSequence"):
        return _highest_bits(apply_modality_lut(pixels, header), header.ModalityLUTSequence[0].LUTDescriptor[2])
    # Without a window, a slope and an intercept move the range along with the values.
    least = -(2 ** (header.BitsStored - 1)) if header.PixelRepresentation else 0
    return _highest_bits(pixels.astype(np.int64) - least, header.BitsStored)


def _highest_bits(pixels: NDArray[np.integer], bits: int) -> NDArray[np.uint8]:
    return (pixels >> max(bits - 8, 0)).clip(0, 255).astype(np.uint8)


def serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    """Answers each file with one byte: a flaw's number, or a zero that the pixels follow."""
    while len(heading := requests.read(struct.calcsize(REQUEST))) == struct.calcsize(REQUEST):
        length, size, most_pixels = struct.unpack(REQUEST, heading)
        content = requests.read(length)
        # The signal ends the process, also within a library's endless loop.
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        try:
            answer = b"\0" + square(picture_in(content, most_pixels), size).tobytes()
        except Unreadable as error:
            answer = bytes([error.flaw])
        except Exception:
            # The libraries have no one error for a damaged file.
            answer = bytes([Flaw.DAMAGED])
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    # A core dump would leave a patient's file on the disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Compressed pixels may claim a larger size than the header does. Not every system takes this limit.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    # Not the standard output, to which a decoder may print.
    with open(int(sys.argv[1]), "wb") as pipe:  # noqa: PTH123 (it is a descriptor)
        serve(sys.stdin.buffer, pipe)
