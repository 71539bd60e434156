"""What the decoders of every format share."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

Pixels = NDArray[np.uint8]


class Flaw(IntEnum):
    """Why a file gives no picture."""

    DAMAGED = 1
    TOO_LARGE = 2
    NO_DECODER = 3
    BREAKS_DECODER = 4

    @property
    def cause(self) -> str:
        """Words that can follow "images"."""
        return _CAUSES[self]


_CAUSES = {
    Flaw.DAMAGED: "that cannot be read",
    Flaw.TOO_LARGE: "that cannot be read, since they have more than 50 million pixels",
    Flaw.NO_DECODER: "that cannot be read, since no decoder is installed for their DICOM transfer syntax",
    Flaw.BREAKS_DECODER: "that cannot be read, since one of the patient's files ended the DICOM decoder",
}


class Unreadable(Exception):
    def __init__(self, flaw: Flaw) -> None:
        self.flaw = flaw


def check_size(pixels: int, most_pixels: int) -> None:
    if pixels > most_pixels:
        raise Unreadable(Flaw.TOO_LARGE)


def square(image: Image.Image, size: int) -> Pixels:
    """Channels first. A picture that is not square gets black margins, so that none of it is cut off."""
    padded = ImageOps.pad(image.convert("RGB"), (size, size), Image.Resampling.BICUBIC)
    return np.ascontiguousarray(np.asarray(padded).transpose(2, 0, 1))
