"""The network that a job starts with: a seeded one, an earlier job's, or a user's own from a plain safetensors file."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from fedveil.errors import FedveilError
from fedveil.job import Job
from fedveil.learning.rounds import first_model
from fedveil.models.file import has_usable_values, parse_shared_model, parse_tensors

_MOST_NAMES_SHOWN, _LONGEST_NAME = 3, 80
_REMEDY = "Load the weights into the task's model, and save that with safetensors.torch.save_model."


def first_network(job: Job, content: bytes) -> nn.Module:
    """`content` is the file that the job starts from, if it has one."""
    if job.started_from:
        return parse_shared_model(content, "to start from").network()
    if job.starting_weights:
        return network_with(job, parse_tensors(content, "to start from")[1])
    return first_model(job.task.build().model, job.training.seed)


def network_with(job: Job, tensors: Mapping[str, Tensor]) -> nn.Module:
    """The job's network with these values, named as in its `state_dict`. Floats of any width are converted."""
    network = job.task.build().model()
    own = network.state_dict(keep_vars=True)
    # A file has a shared tensor under only one of its names. Older files lack BatchNorm's count, which nothing reads.
    given = {id(own[name]) for name in tensors if name in own}
    missing = [name for name in own if id(own[name]) not in given and not name.endswith("num_batches_tracked")]
    misfits = [
        f"`{name}` is {_form(tensors[name])} in the file and {_form(each)} in the model"
        for name, each in own.items()
        if name in tensors and not _fits(tensors[name], each)
    ]
    faults = {
        "It lacks": list(map(_quoted, missing)),
        "The model has no": [_quoted(name) for name in sorted(tensors) if name not in own],
        "The tensor": misfits,
    }
    if said := [f"{start} {_some(items)}." for start, items in faults.items() if items]:
        raise FedveilError(" ".join(["The file of weights does not fit the job's model.", *said, _REMEDY]))
    network.load_state_dict(tensors, strict=False)
    if not has_usable_values(network):
        raise FedveilError("The file of weights has values that are not finite.")
    return network


def _fits(given: Tensor, own: Tensor) -> bool:
    is_convertible = given.dtype == own.dtype or (given.is_floating_point() and own.is_floating_point())
    return is_convertible and given.shape == own.shape


def _form(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _quoted(name: str) -> str:
    return f"`{name[:_LONGEST_NAME]}`"


def _some(items: Sequence[str]) -> str:
    more = len(items) - _MOST_NAMES_SHOWN
    return ", ".join(items[:_MOST_NAMES_SHOWN]) + (f", and {more:,} more" if more > 0 else "")
