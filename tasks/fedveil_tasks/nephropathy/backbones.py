"""The pretrained encoders that a job can name. Their shapes are fixed here, so a job brings no code."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Pretrained:
    repository: str
    sha256: str
    """Of the publisher's model.safetensors."""
    features: int
    family: str
    shape: Mapping[str, Any]


PRETRAINED = {
    "resnet-18": Pretrained(
        "microsoft/resnet-18",
        "1cf00ee468998c23d084361b02cffadabacb5074105564c596b8079f77ecb126",
        512,
        "resnet",
        {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"},
    ),
    "resnet-50": Pretrained(
        "microsoft/resnet-50",
        "9c6061af1f450bb0847e529fd742aa5066017be379c71bbf5546b198e5b13a1e",
        2048,
        "resnet",
        {"depths": [3, 4, 6, 3], "hidden_sizes": [256, 512, 1024, 2048], "layer_type": "bottleneck"},
    ),
    "dinov2-small": Pretrained(
        "facebook/dinov2-small",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        384,
        "dinov2",
        {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14},
    ),
}
