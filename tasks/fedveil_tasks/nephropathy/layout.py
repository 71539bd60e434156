"""Where each input lies in a row of the network's table. It follows from the job alone."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from fedveil_tasks.nephropathy.backbones import PRETRAINED
from fedveil_tasks.nephropathy.spec import Images, NephropathySpec

RECORDS, SERIES, TEXT = "records", "series", "text"


@dataclass(frozen=True)
class Layout:
    """A row of zeros is a typical patient of whom nothing is known."""

    features: dict[str, slice]
    """Within the records, which come first."""
    blocks: dict[str, slice]
    """One for each encoder. All but the records start with a 1 if the visit has any such input."""
    held_width: int
    """How much of a row is kept in memory. The rest is pixels, which are fetched for each batch."""
    width: int

    @staticmethod
    def of(spec: NephropathySpec) -> "Layout":
        features = {name: len(spec.definitions.features[name].levels) or 1 for name in spec.inputs}
        held = {RECORDS: sum(features.values())} if features else {}
        if spec.series:
            held[SERIES] = 1 + spec.series.steps * 2 * len(spec.series.features)
        if spec.text:
            held[TEXT] = 1 + spec.text.buckets
        fetched: dict[str, int] = {}
        for modality, images in spec.images.items():
            if images.is_frozen:
                held[modality] = 1 + PRETRAINED[images.encoder].features
            else:
                fetched[modality] = 1 + images.most * (1 + pixels_of(images))
        blocks = held | fetched
        return Layout(
            _one_after_another(features), _one_after_another(blocks), sum(held.values()), sum(blocks.values())
        )

    def size_of(self, block: str) -> int:
        return self.blocks[block].stop - self.blocks[block].start if block in self.blocks else 0


def pixels_of(images: Images) -> int:
    return 3 * images.size**2


def _one_after_another(sizes: dict[str, int]) -> dict[str, slice]:
    return {
        name: slice(*ends) for name, ends in zip(sizes, pairwise(accumulate(sizes.values(), initial=0)), strict=True)
    }
