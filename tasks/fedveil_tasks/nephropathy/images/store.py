"""Takes image files in, a few at a time, and hands out their pixels or features by number."""

import hashlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedveil.privacy.timing import seconds_of_work
from fedveil_tasks.nephropathy.images.cache import NOBODY, Cache, Key
from fedveil_tasks.nephropathy.images.decoding import decode, is_dicom, read_file
from fedveil_tasks.nephropathy.images.pictures import Flaw, Pixels
from fedveil_tasks.nephropathy.images.pretrained import FrozenEncoder
from fedveil_tasks.nephropathy.spec import Images

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 64
_PROGRESS_SECONDS = 10


class ImageStore:
    def __init__(self, cache_folder: Path | None, encoders: Path | None, device: torch.device) -> None:
        self._cache_folder, self._encoders_folder, self._device = cache_folder, encoders, device
        self._opened: Cache | None = None
        self._encoders: dict[tuple[str, str | None], FrozenEncoder] = {}

    def enter(self, settings: Images, files: Sequence[tuple[str, str]]) -> list[int]:
        """Takes each patient's id with a path. Gives a positive number, or the negative of the file's `Flaw`."""
        # Also for no files, so that whether this fails does not depend on any patient.
        cache, encoder = self._cache(), self._encoder(settings)
        recipe = _recipe(settings)
        cache.begin(recipe)
        numbers: list[int] = []
        shown, harmful = time.monotonic(), set[str]()
        for first in range(0, len(files), _FILES_AT_ONCE):
            keys: list[Key | Flaw] = []
            fresh: dict[Key, Pixels] = {}
            for patient, path in files[first : first + _FILES_AT_ONCE]:
                content = read_file(path) or b""
                keys.append(key := (patient, recipe, _digest(content)))
                # To restart the decoder for each of one patient's files could make the reading overrun.
                if patient in harmful and is_dicom(content):
                    keys[-1] = Flaw.BREAKS_DECODER
                elif not cache.find(key):
                    if isinstance(decoded := decode(content, settings.size), Flaw):
                        keys[-1] = decoded
                        harmful |= {patient} if decoded is Flaw.BREAKS_DECODER else set()
                    else:
                        fresh[key] = decoded
            made: Sequence[NDArray[Any]] = encoder.encode([*fresh.values()]) if encoder else [*fresh.values()]
            cache.add([(key, each.tobytes()) for key, each in zip(fresh, made, strict=True)])
            numbers += [-key if isinstance(key, Flaw) else cache.find(key) for key in keys]
            if time.monotonic() - shown > _PROGRESS_SECONDS:
                shown = time.monotonic()
                log.info("Read %d of %d images", len(numbers), len(files))
        return numbers

    def blank(self, settings: Images) -> int:
        """The number of a black image that is nobody's."""
        key = NOBODY, _recipe(settings), b""
        self._cache().add([(key, _black(settings).tobytes())])
        return self._cache().find(key)

    def seconds_for_one(self, settings: Images) -> float:
        """How long this machine takes to encode an image. It is measured on a black one."""
        encoder = self._encoder(settings)
        return seconds_of_work(lambda: encoder.encode([_black(settings)])) if encoder else 0

    def pixels(self, number: int) -> Pixels | None:
        """None once the patient has opted out."""
        content = self._cache().read(number)
        return np.frombuffer(content, np.uint8) if content else None

    def features(self, number: int) -> NDArray[np.float32] | None:
        content = self._cache().read(number)
        return np.frombuffer(content, np.float32) if content else None

    def _cache(self) -> Cache:
        self._opened = self._opened or Cache(self._cache_folder)
        return self._opened

    def _encoder(self, settings: Images) -> FrozenEncoder | None:
        name = settings.encoder, settings.sha256
        if settings.is_frozen and name not in self._encoders:
            self._encoders[name] = FrozenEncoder(settings, self._encoders_folder, self._device)
        return self._encoders.get(name)


def _recipe(settings: Images) -> str:
    return f"{settings.encoder}/{settings.sha256}/{settings.size}"


def _digest(content: bytes) -> bytes:
    # The mark sets these apart from what a release without DICOM's windows may have left in the cache.
    return hashlib.sha256(content).digest() + (b"VOI" if is_dicom(content) else b"")


def _black(settings: Images) -> Pixels:
    return np.zeros((3, settings.size, settings.size), np.uint8)
