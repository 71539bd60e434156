"""CUDA graphs, which start all the kernels of a step with one call."""

import warnings
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

Work = Callable[[], None]

_WARM_UP_RUNS = 3
# Nothing else keeps the CPU from running ahead of the GPU until its page-locked memory is spent.
_MOST_BYTES_WAITING = 2**27


class Recorder(Protocol):
    def record(self, work: Work) -> Work:
        """Runs the work a few times, and returns what repeats its kernels on the same memory, without its Python.

        So the work may not read a value on the CPU, and the caller must keep alive every tensor that it uses.
        """

    def upload(self, source: Tensor, target: Tensor) -> None:
        """From the CPU: after the work that was started before, and before any that is started later."""


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bytes_waiting = 0

    def record(self, work: Work) -> Work:
        with torch.cuda.device(self._device):
            graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side), warnings.catch_warnings():
                # The optimiser cannot know that it is about to be recorded.
                warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
                for _ in range(_WARM_UP_RUNS):
                    work()
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph, stream=side):
                work()
        return graph.replay

    def upload(self, source: Tensor, target: Tensor) -> None:
        if self._bytes_waiting > _MOST_BYTES_WAITING:
            torch.cuda.synchronize(self._device)
            self._bytes_waiting = 0
        self._bytes_waiting += source.nbytes
        # PyTorch does not use a page-locked block again before the copy from it has ended.
        target.copy_(source.pin_memory(), non_blocking=True)


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None
