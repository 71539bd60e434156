"""Checkpoints and finished models: safetensors, with the job in the header."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor, nn

from fedveil.errors import FedveilError
from fedveil.job import Job
from fedveil.learning.networks import widened
from fedveil.plugin.estimate import Estimate as Estimate
from fedveil.storage import LaterFormat, write_atomically

FORMAT_KEY, FORMAT_VERSION = "fedveil_format", "1"
_PERSONALISED = "Fitted to one site's exact records, without noise. It is outside epsilon, and must not leave the site."


Released = Mapping[str, Estimate]
_RELEASED = TypeAdapter(dict[str, Estimate])
_SUMMARY = TypeAdapter(tuple[float, ...])


@dataclass(frozen=True)
class ModelFile:
    job: Job
    is_personalised: bool
    tensors: dict[str, Tensor]
    released: Released
    """The job's evaluation of this model. Empty if the job did not get that far."""
    rounds: int = 0
    """That made these weights. With early stopping, the job ran more."""
    summary: tuple[float, ...] = ()

    def network(self) -> nn.Module:
        network = self.job.task.build().model()
        try:
            if self.is_personalised:
                network = widened(network, self.tensors["0.weight"].shape[1])
            network.load_state_dict(self.tensors)
        except (RuntimeError, LookupError):
            raise FedveilError(f"The weights of the model {self.job.name!r} do not fit its job.") from None
        return network

    def check_weights(self) -> None:
        if not has_usable_values(self.network()):
            raise FedveilError(f"The model {self.job.name!r} has weights that are not finite. Its training diverged.")


def has_usable_values(network: nn.Module) -> bool:
    """A buffer may be infinite, as a mask of attention is."""
    is_finite = all(each.isfinite().all() for each in network.parameters())
    return is_finite and not any(each.isnan().any() for each in network.buffers())


def save_model(
    path: Path, model: nn.Module, job: Job, rounds: int, summary: list[float], released: Released | None = None
) -> None:
    write_atomically(path, serialise_model(model, job, rounds, summary, released or {}))


def serialise_model(model: nn.Module, job: Job, rounds: int, summary: list[float], released: Released) -> bytes:
    evaluation = _RELEASED.dump_json(dict(released)).decode()
    facts = {"rounds": str(rounds), "summary": json.dumps(summary), "released": evaluation}
    return _serialise(model, job, facts)


def save_personalised(path: Path, model: nn.Module, job: Job) -> None:
    write_atomically(path, _serialise(model, job, {"personalised": _PERSONALISED}), mode=0o600)


def read_model(path: Path) -> ModelFile:
    try:
        with safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, SafetensorError) as error:
        raise FedveilError(f"Cannot read the model {path}: {error}") from None
    return _model_of(header, tensors, str(path))


def read_shared_model(path: Path) -> ModelFile:
    return _only_shared(read_model(path), str(path))


def parse_shared_model(content: bytes, origin: str) -> ModelFile:
    """For bytes that are also hashed or sent on, and so must be the very ones that were checked."""
    return _only_shared(_model_of(*parse_tensors(content, origin), origin), origin)


def parse_tensors(content: bytes, origin: str) -> tuple[Mapping[str, str], dict[str, Tensor]]:
    """The header and the tensors of any safetensors file."""
    try:
        tensors = load(content)
        # safetensors gives the header of a file only. It is JSON, after its length in 8 bytes.
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
    except (SafetensorError, ValueError, KeyError) as error:
        raise FedveilError(
            f"Cannot read the model {origin}: it is damaged, or is no safetensors file ({error}). Save weights "
            "with safetensors.torch.save_model, and not with torch.save."
        ) from None
    return header, tensors


def load_model(path: Path) -> nn.Module:
    return read_shared_model(path).network()


def _model_of(header: Mapping[str, str], tensors: dict[str, Tensor], origin: str) -> ModelFile:
    found = header.get(FORMAT_KEY, "")
    if re.fullmatch("[0-9]{1,9}", found) and int(found) > int(FORMAT_VERSION):
        raise LaterFormat(f"{origin} has format {found}, but this Fedveil reads format {FORMAT_VERSION}. Upgrade it.")
    if found != FORMAT_VERSION or "job" not in header:
        raise FedveilError(f"{origin} is not a Fedveil model of format {FORMAT_VERSION}.")
    try:
        released, rounds = _RELEASED.validate_json(header.get("released", "{}")), int(header.get("rounds", "0"))
        summary = _SUMMARY.validate_json(header.get("summary", "[]"))
    except ValueError:
        raise FedveilError(f"Cannot read the model {origin}: its header is damaged.") from None
    return ModelFile(Job.from_json(header["job"]), "personalised" in header, tensors, released, rounds, summary)


def _only_shared(file: ModelFile, origin: str) -> ModelFile:
    if file.is_personalised:
        raise FedveilError(f"{origin} is one site's personalised model. Give the shared model that it was made from.")
    return file


def _serialise(model: nn.Module, job: Job, facts: Mapping[str, str]) -> bytes:
    header = {FORMAT_KEY: FORMAT_VERSION, "job": job.to_json(), **facts}
    # Copies, because parameters may be views of one flat tensor, which safetensors refuses.
    return save({name: value.contiguous().clone() for name, value in model.state_dict().items()}, header)
