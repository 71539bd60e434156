"""DP-SGD's gradient: a Poisson sample of a private table, clipped and noised."""

from collections.abc import Iterator
from functools import reduce

from torch import Tensor

from fedveil.privacy.accounting import TrainingRound
from fedveil.privacy.dpsgd.arithmetic import ROUNDING_MARGIN, private_arithmetic
from fedveil.privacy.dpsgd.batches import Batches
from fedveil.privacy.dpsgd.clipping import Clipper
from fedveil.privacy.dpsgd.table import Features, Table
from fedveil.privacy.randomness import Randomness

# The grid to which a noised sum is rounded has this many points in one standard deviation of the noise.
GRID_POINTS_PER_SIGMA = 2**12
_NUMBERS_DRAWN_AHEAD = 2**19


def private_gradients(clipper: Clipper, table: Table, plan: TrainingRound, randomness: Randomness) -> Iterator[Tensor]:
    """One for each of the plan's steps, at the weights that the model has when it is asked for.

    It is flat, in the order of the model's trainable parameters. An empty batch still gets noise.
    """
    batches, device = Batches(table, plan.sample_rate, clipper.rows_at_once(*table.no_rows())), table.labels.device
    # Steps are drawn ahead, while the code that draws is in the processor's cache. No draw depends on the weights.
    ahead = max(_NUMBERS_DRAWN_AHEAD // (clipper.weight_count + batches.passes * batches.slots), 1)
    for first in range(0, plan.steps, ahead):
        steps = range(min(ahead, plan.steps - first))
        draws = [(batches.draw(randomness), randomness.normal(clipper.weight_count, device)) for _ in steps]
        for batch, normal in draws:
            with private_arithmetic():
                sums = (clipped_sum(clipper, *each, plan, randomness) for each in batches.filled(batch))
                total = reduce(Tensor.add_, sums)
            yield noised_mean(total, normal, table, plan)


def clipped_sum(
    clipper: Clipper,
    features: Features,
    labels: Tensor,
    is_filled: Tensor,
    plan: TrainingRound,
    randomness: Randomness | None = None,
) -> Tensor:
    """One pass's sum. One unit moves it by at most the plan's clip, rounding errors included."""
    return clipper.sum(features, labels, plan.clip * (1 - ROUNDING_MARGIN), is_filled, randomness)


def noised_mean(total: Tensor, normal: Tensor, table: Table, plan: TrainingRound) -> Tensor:
    """Adds noise to the float64 clipped sum, in place, and divides by the expected batch size. Gives float32.

    The last bits of a noised sum show what the noise was added to. So it is rounded to a public grid, which is far
    coarser than those bits and far finer than the noise, before anything else sees it.
    """
    if spacing := plan.noise_multiplier * plan.clip / GRID_POINTS_PER_SIGMA:
        total.div_(spacing).add_(normal, alpha=GRID_POINTS_PER_SIGMA).round_().mul_(spacing)
    # The divisor is public. The batch's real size is not, as that would undo the sampling's protection.
    return total.div_(plan.sample_rate * table.released_size).float()
