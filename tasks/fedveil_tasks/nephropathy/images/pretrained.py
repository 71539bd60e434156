"""A frozen encoder, from weights that have the job's hash."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load
from torch import nn

from fedveil.errors import FedveilError
from fedveil_tasks.nephropathy.backbones import PRETRAINED
from fedveil_tasks.nephropathy.images.pictures import Pixels
from fedveil_tasks.nephropathy.spec import Images

_WEIGHTS = "model.safetensors"
_IMAGENET_MEAN, _IMAGENET_SPREAD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class FrozenEncoder:
    def __init__(self, settings: Images, folder: Path | None, device: torch.device) -> None:
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        try:
            self._network = _build(settings, _read_weights(settings, folder)).to(device).eval()
        except ImportError:
            raise FedveilError(f"The encoder {settings.encoder} needs the extra: pip install '.[imaging]'") from None
        self._device = device

    @torch.no_grad()
    def encode(self, images: Sequence[Pixels]) -> list[NDArray[np.float32]]:
        mean, spread = (
            torch.tensor(each, device=self._device)[:, None, None] for each in (_IMAGENET_MEAN, _IMAGENET_SPREAD)
        )
        found = []
        # One at a time: rounding varies with a batch's size and order, and no patient may change another's features.
        for pixels in images:
            batch = torch.from_numpy(np.stack([pixels])).to(self._device)
            features = self._network((batch / 255 - mean) / spread).pooler_output.flatten()
            found.append(features.nan_to_num(0, 0, 0).cpu().numpy())
        return found


def _read_weights(settings: Images, folder: Path | None) -> bytes:
    path = folder / settings.encoder / _WEIGHTS if folder else _download(settings.encoder)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise FedveilError(f"encoders: cannot read {path}: {error.strerror}.") from None
    if (found := hashlib.sha256(content).hexdigest()) != settings.sha256:
        raise FedveilError(f"{path} has the hash {found}, but the job pins {settings.sha256}.")
    return content


def _download(encoder: str) -> Path:
    from huggingface_hub import hf_hub_download

    repository = PRETRAINED[encoder].repository
    try:
        return Path(hf_hub_download(repository, _WEIGHTS))
    except Exception as error:
        raise FedveilError(
            f"Cannot download {repository} ({type(error).__name__}). Put its {_WEIGHTS} in FOLDER/{encoder}/, and "
            "set `encoders` in the site's settings, or pass --encoders FOLDER."
        ) from None


def _build(settings: Images, weights: bytes) -> nn.Module:
    import transformers

    known = PRETRAINED[settings.encoder]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(known.family, **known.shape)
    kind: Any = transformers.MODEL_MAPPING[type(config)]
    try:
        network, report = kind.from_pretrained(None, config=config, state_dict=load(weights), output_loading_info=True)
        if report["missing_keys"]:
            raise RuntimeError
    except (SafetensorError, RuntimeError):
        raise FedveilError(f"The pinned weights are not those of a {settings.encoder}.") from None
    return cast(nn.Module, network)
