"""Times a step of DP-SGD beside Opacus's fastest mode, and beside PyTorch without privacy. All data is random.

Ours is a site's whole round, divided by its steps: sampling, gathering, clipping, secure noise and Adam. The peers are
handed batches that are already on the device, and Opacus draws its noise from PyTorch's ordinary generator.
"""

import argparse
import copy
import gc
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from opacus import PrivacyEngine
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fedveil import config
from fedveil.learning.local import LocalTrainer
from fedveil.learning.networks import tanh_network
from fedveil.learning.weights import get_weights
from fedveil.privacy.accounting import TrainingRound
from fedveil.privacy.dpsgd.arithmetic import private_arithmetic
from fedveil.privacy.dpsgd.per_example import Loss
from fedveil.privacy.dpsgd.table import Table, take
from fedveil.privacy.randomness import Randomness
from fedveil_tasks.nephropathy import model as nephropathy
from fedveil_tasks.nephropathy.encoders import ImageCnn
from fedveil_tasks.nephropathy.spec import NephropathySpec
from fedveil_tasks.taxi import model as taxi

_OPACUS_MODES = ("hooks", "ghost", "ew", "functorch")
_CLIP, _NOISE_MULTIPLIER, _LEARNING_RATE = 1.0, 1.0, 0.001
_TURNS = 11
_TOKENS, _WIDTH, _LENGTH = 500, 64, 32
# A mode of Opacus whose best step takes this many times as long as another's is not timed further.
_HOPELESS = 1.5

Round = Callable[[], object]
"""Takes a case's number of steps."""


@dataclass(frozen=True)
class Case:
    name: str
    model: nn.Module
    losses: Loss
    table: Table
    batch: int
    steps: int
    rows_changed: int | None = None

    def batches(self) -> list[tuple[Tensor, Tensor]]:
        rows, device = len(self.table.labels), self.table.labels.device
        chosen = [torch.randperm(rows, device=device)[: self.batch] for _ in range(self.steps)]
        return [(self.table.features[numbers], self.table.labels[numbers]) for numbers in chosen]


@dataclass(frozen=True)
class Fetched:
    """Rows that are fetched in parts, as a hospital's images are. Here they are on the device, as the peers' are."""

    rows: Tensor

    def __getitem__(self, numbers: Tensor) -> Tensor:
        return take(self.rows, numbers)


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.path = nn.Sequential(normed(before, after, 3, stride), nn.ReLU(), normed(after, after, 3, 1))
        self.shortcut = nn.Identity() if stride == 1 else normed(before, after, 1, stride)

    def forward(self, maps: Tensor) -> Tensor:
        return torch.relu(self.path(maps) + self.shortcut(maps))


class ResNet18(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        blocks = [Block(*pair) for pair in pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512))]
        self.stages = nn.Sequential(normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *blocks)
        self.out = nn.Linear(512, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.out(self.stages(images).mean((2, 3)))
        return logits


class SequenceModel(nn.Module):
    """Embeds tokens, encodes them, and classifies the mean of the steps."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.embed, self.encoder, self.out = nn.Embedding(_TOKENS, _WIDTH), encoder, nn.Linear(_WIDTH, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        steps = self.encoder(self.embed(tokens))
        logits: Tensor = self.out((steps[0] if isinstance(steps, tuple) else steps).mean(1))
        return logits


def normed(before: int, after: int, kernel: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.GroupNorm(32, after))


def taxi_case(batch: int, steps: int, device: torch.device) -> Case:
    # The sampling rate of examples/chicago.toml.
    rows = round(batch / 0.03)
    labels = torch.cat([torch.randint(4, (rows, 1)), torch.randn(rows, 4)], 1)
    table = Table(torch.randn(rows, 32, device=device), labels.to(device), rows)
    model = tanh_network((32, 128, 128, 4)).to(device)
    return Case(f"taxi MLP, batch {batch}", model, taxi.losses, table, batch, steps, rows_changed=1)


def fused_case(name: str, images: dict[str, Any], batch: int, steps: int, device: torch.device) -> Case:
    """The catalogue's records, text, and both kinds of image, for patients with two visits each."""
    task = {"kind": "nephropathy", "cohorts": ["2020"], "outputs": ["detection", "progression"], "text": {}}
    task = NephropathySpec.with_files(task | {"fundus": images, "histology": images}, Path())
    model = nephropathy.FusedNetwork(config.check(NephropathySpec, task, "The benchmark")).to(device)
    # The sampling rate of the demo's job.
    patients, layout = round(batch / 0.15), model.layout
    rows = torch.randn(2 * patients, layout.width, device=device)
    rows[:, : layout.held_width] *= 0.25
    for block in layout.blocks.values():
        rows[:, block.start] = 1
    for modality, encoder in model.encoders.items():
        if isinstance(encoder, ImageCnn):
            first, end = layout.blocks[modality].start + 1, layout.blocks[modality].stop
            rows[:, first : end : 1 + 3 * images["size"] ** 2] = 1
    outcomes = torch.cat([torch.randint(2, (len(rows), 2)), 6 * torch.rand(len(rows), 1)], 1).to(device)
    features = rows if layout.width == layout.held_width else Fetched(rows)
    table = Table(features, outcomes, patients, np.full(patients, 2))
    return Case(f"{name}, batch {batch}", model, nephropathy.losses, table, batch, steps)


def resnet_case(size: int, batch: int, device: torch.device) -> Case:
    rows = 8 * batch
    images, labels = torch.randn(rows, 3, size, size, device=device), torch.randint(2, (rows,), device=device)
    losses = partial(nn.functional.cross_entropy, reduction="none")
    table = Table(Fetched(images), labels, rows)
    return Case(f"GroupNorm ResNet-18, {size} px, batch {batch}", ResNet18(2).to(device), losses, table, batch, 4)


def sequence_case(name: str, encoder: nn.Module, batch: int, device: torch.device) -> Case:
    rows = 16 * batch
    tokens, labels = torch.randint(_TOKENS, (rows, _LENGTH), device=device), torch.randint(2, (rows,), device=device)
    model, losses = SequenceModel(encoder).to(device), partial(nn.functional.cross_entropy, reduction="none")
    return Case(f"{name}, {_LENGTH} tokens, batch {batch}", model, losses, Table(tokens, labels, rows), batch, 2)


def cases_on(device: torch.device) -> Iterator[Case]:
    yield taxi_case(256, 20, device)
    yield taxi_case(4096, 20 if device.type == "cuda" else 10, device)
    yield fused_case("fused model on cached features", {"encoder": "resnet-18"}, 256, 10, device)
    yield fused_case("fused model with GroupNorm CNNs, 32 px", {"encoder": "cnn", "size": 32}, 128, 2, device)
    yield sequence_case("LSTM", nn.LSTM(_WIDTH, _WIDTH, batch_first=True), 128, device)
    layer = nn.TransformerEncoderLayer(_WIDTH, 4, 2 * _WIDTH, dropout=0, batch_first=True)
    yield sequence_case("transformer encoder", nn.TransformerEncoder(layer, 2), 128, device)
    if device.type == "cuda":
        yield resnet_case(224, 256, device)


def ours(case: Case) -> Round:
    model, rate = copy.deepcopy(case.model), case.batch / case.table.released_size
    plan = TrainingRound(case.steps, rate, _CLIP, _NOISE_MULTIPLIER, case.rows_changed)
    trainer = LocalTrainer(model, case.losses, case.table, plan, _LEARNING_RATE, Randomness.secure())
    return partial(trainer.update, get_weights(model))


class Criterion:
    """A task's losses, in the form that Opacus's ghost mode needs."""

    def __init__(self, losses: Loss) -> None:
        self._losses = losses
        self.reduction = "mean"

    def __call__(self, outputs: Tensor, labels: Tensor) -> Tensor:
        losses = self._losses(outputs, labels)
        return losses if self.reduction == "none" else losses.mean()


def peer(case: Case, batches: list[tuple[Tensor, Tensor]], opacus_mode: str | None) -> Round:
    # Opacus needs its own copies of recurrent and attention layers.
    model: Any = ModuleValidator.fix(case.model) if opacus_mode else copy.deepcopy(case.model)
    model.to(case.table.labels.device)
    optimiser, criterion = torch.optim.Adam(model.parameters(), _LEARNING_RATE), Criterion(case.losses)
    if opacus_mode:
        model, optimiser, *wrapped, _ = PrivacyEngine().make_private(
            module=model,
            optimizer=optimiser,
            criterion=criterion,
            # Only its sizes are used.
            data_loader=DataLoader(TensorDataset(case.table.labels), case.batch),
            noise_multiplier=_NOISE_MULTIPLIER,
            max_grad_norm=_CLIP,
            poisson_sampling=False,
            grad_sample_mode=opacus_mode,
        )
        criterion = wrapped[0] if wrapped else criterion

    def run() -> None:
        for features, labels in batches:
            optimiser.zero_grad()
            criterion(model(features), labels).backward()
            optimiser.step()

    return run


def milliseconds(run: Round, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    run()
    synchronize()
    return 1000 * (time.perf_counter() - started)


def promising_modes(case: Case, batches: list[tuple[Tensor, Tensor]], device: torch.device) -> list[str]:
    best = {}
    for mode in _OPACUS_MODES:
        try:
            step = peer(case, batches[:1], mode)
            best[mode] = min(milliseconds(step, device) for _ in range(3))
        except Exception as error:
            print(f"{case.name}: Opacus's {mode} mode fails: {error!r:.150}", file=sys.stderr)
    return [mode for mode in best if best[mode] < _HOPELESS * min(best.values())]


def peak_gib(build: Callable[[], Round]) -> float:
    """Of a GPU's memory, beyond the data."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    build()()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def measure(case: Case, device: torch.device) -> dict[str, Any]:
    batches = case.batches()
    modes = promising_modes(case, batches, device)
    builders = {"ours": partial(ours, case), "plain": partial(peer, case, batches, None)}
    builders |= {mode: partial(peer, case, batches, mode) for mode in modes}
    peaks = {name: peak_gib(build) for name, build in builders.items() if device.type == "cuda"}
    rounds = {name: build() for name, build in builders.items()}
    # By turns, so that a busy machine slows all alike. The first turn warms up.
    turns = [{name: milliseconds(run, device) for name, run in rounds.items()} for _ in range(1 + _TURNS)][1:]
    steps = {name: statistics.median(turn[name] for turn in turns) / case.steps for name in rounds}
    fastest = min(modes, key=steps.__getitem__)
    names = {"ours": "ours", "opacus": fastest, "plain": "plain"}
    return (
        {"case": case.name, "device": device.type}
        | {f"{key}_ms": round(steps[name], 3) for key, name in names.items()}
        | {"opacus_mode": fastest}
        | {f"{key}_peak_gib": round(peaks[name], 3) for key, name in names.items() if peaks}
    )


def print_table(results: list[dict[str, Any]]) -> None:
    print("| Case | Device | Ours, ms | Opacus, ms | Plain, ms | Opacus / ours | Ours / plain |")
    print("|---|---|---|---|---|---|---|")
    for result in results:
        cells = [
            f"{result[f'{key}_ms']:.2f}"
            + (f", {result['opacus_mode']}" if key == "opacus" else "")
            + (f" ({result[f'{key}_peak_gib']:.2f} GiB)" if f"{key}_peak_gib" in result else "")
            for key in ("ours", "opacus", "plain")
        ]
        ratios = [f"{result['opacus_ms'] / result['ours_ms']:.2f}", f"{result['ours_ms'] / result['plain_ms']:.2f}"]
        print("|", " | ".join([result["case"], result["device"], *cells, *ratios]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print a list of results, and nothing else")
    parser.add_argument("--threads", type=int, default=1, help="for every contender; a site's default is 1")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    # Our trainer would switch TF32 off in any case. This does so before the first peer runs.
    with private_arithmetic():
        pass
    warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook")
    devices = [torch.device(name) for name in ["cuda"] * torch.cuda.is_available() + ["cpu"]]
    results = [measure(case, device) for device in devices for case in cases_on(device)]
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        print_table(results)


if __name__ == "__main__":
    main()
