"""Attacks on what a server sees beside the noised values: their low bits, their rounding, and when they arrive.

Each is played twice against the daemon's own handler: as it is, and with the fault that it guards against put back.
A coin decides whether a generated patient is in the export, and too many right guesses refute the claim.
"""

import itertools
import math
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedveil.secagg.limits import FRACTION_BITS
from fedveil_cli.audit import planted, target
from fedveil_cli.audit.canaries import lower_bound
from fedveil_cli.audit.dishonest_server import DELTA, EPSILON, DishonestServer, one_round, zeroed_network
from fedveil_tasks.nephropathy.commands.canary_patients import training_ids, words_for_buckets

Coins = NDArray[np.bool_]
Attack = Callable[[DishonestServer, np.random.Generator], tuple[Coins, NDArray[np.float64]]]
"""Gives the coins, and a guess for each: above zero for present, below for absent, and zero for none."""

_TRIALS = 32
_ADAM_EPSILON = 1e-8


@dataclass(frozen=True)
class SideChannel:
    """The claimed epsilon, and lower bounds on the true one."""

    claim: float
    protected: float
    planted: float


def audit_side_channel(name: str, seed: int) -> SideChannel:
    attack, fault = ATTACKS[name]
    return SideChannel(EPSILON, *(_bound(attack, code, seed) for code in (nullcontext(), fault())))


def _bound(attack: Attack, code: AbstractContextManager[object], seed: int) -> float:
    with tempfile.TemporaryDirectory(prefix="fedveil-") as folder, code:
        present, guesses = attack(DishonestServer(Path(folder)), np.random.default_rng(seed))
    made, right = np.count_nonzero(guesses), np.count_nonzero(np.where(present, guesses > 0, guesses < 0))
    return lower_bound(len(present), int(made), int(right), DELTA, target.SIGNIFICANCE)


def _low_bits(server: DishonestServer, random: np.random.Generator) -> tuple[Coins, NDArray[np.float64]]:
    """Each patient's note has a word of its own, and so gives a known gradient to weights that nobody else moves.

    A float32 sum of that gradient and noise is a multiple of the gradient's last place, and noise alone is not. Adam's
    first step magnifies the sums that land near zero, until the fixed-point rounding no longer hides the difference.
    """
    canaries, width, runs = 4096, 128, 4
    # The gradient of each such weight is just above a power of two, where its last place is largest.
    gradient, last_place = 1.02 * 2.0**-9, 2.0**-32
    # The rest of a patient's gradient is that of the same layer's bias, which is a third as large.
    clip = gradient * math.sqrt(width * (1 + 1 / 9))
    task = {"features": [], "text": {"buckets": canaries, "width": width}, "fusion": 1}
    job = one_round(task, {"clip": clip, "learning_rate": 1.0})
    network: Any = zeroed_network(job)
    network.fusion.weight += 100
    network.fusion.bias += 1
    network.heads.scores.weight += 1
    lines = np.array(
        [f"{each},0,{word}" for each, word in zip(training_ids(), words_for_buckets(canaries), strict=False)]
    )

    present, guesses = random.random((runs, canaries)) < 0.5, []
    for coins in present:
        with planted.no_waiting():
            seen = server.watch(job, network, ["id,dkd,notes", *lines[coins]])
        steps = np.minimum(np.abs(seen.update[: width * canaries].reshape(width, canaries)), 0.9)
        scale = _ADAM_EPSILON * seen.size / last_place
        sums, doubt = scale * steps / (1 - steps), 1.4 * scale * 2.0 ** -(FRACTION_BITS + 1) / (1 - steps) ** 2
        guesses.append(-1.0 * (np.abs(sums - np.rint(sums)) > doubt).any(0))
    return present.ravel(), np.concatenate(guesses)


def _timing(server: DishonestServer, random: np.random.Generator) -> tuple[Coins, NDArray[np.float64]]:
    """The patient has many visits, and the server guesses that they are there when the answer comes late."""
    job = one_round({"features": ["age"], "width": 256, "fusion": 256, "count_share": 0.3}, {"steps_per_round": 30})
    network, (visitor, *others) = zeroed_network(job), itertools.islice(training_ids(), 6)

    def seconds(is_present: bool) -> float:
        lines = [f"{each},1,50" for each in (*others, *[visitor] * 256 * is_present)]
        return server.watch(job, network, ["id,dkd,age", *lines]).seconds

    return _against_known_cases(seconds, random)


def _placement(server: DishonestServer, random: np.random.Generator) -> tuple[Coins, NDArray[np.float64]]:
    """The weights turn a last bit into the prediction, which is then wrong for each patient who keeps their place.

    If the batch is filled in order, the first patient's absence moves all others up by one, and their gradients vanish.
    """
    job = one_round({"features": ["age"], "width": 1, "fusion": 1}, {"optimiser": "sgd", "clip": 1.0})
    network: Any = zeroed_network(job)
    network.encoders["records"][0].weight += 100
    network.fusion.bias += 1
    network.heads.scores.weight[0, 0] = 2.0**33
    network.heads.scores.bias -= 2.0**33 + 2.0**10
    ids = itertools.islice(training_ids(), 400)
    lines = [f"{each},{1 - place % 2},{(90, 30)[place % 2]}" for place, each in enumerate(ids)]

    def pull(is_present: bool) -> float:
        with planted.no_waiting(), planted.uneven_processor():
            seen = server.watch(job, network, ["id,dkd,age", *lines[not is_present :]])
        return float(np.linalg.norm(seen.update)) * seen.size

    return _against_known_cases(pull, random)


def _against_known_cases(
    measure: Callable[[bool], float], random: np.random.Generator
) -> tuple[Coins, NDArray[np.float64]]:
    """The attacker first tries both cases, and then guesses present for all that lies above the middle of the two."""
    middle = np.median([[measure(is_present) for is_present in (False, True)] for _ in range(3)], 0).mean()
    present = random.random(_TRIALS) < 0.5
    return present, np.array([measure(bool(coin)) - middle for coin in present])


ATTACKS: dict[str, tuple[Attack, Callable[[], AbstractContextManager[object]]]] = {
    "low-bits": (_low_bits, planted.noise_in_float32),
    "timing": (_timing, planted.every_visit_and_no_schedule),
    "placement": (_placement, planted.slots_in_order),
}
