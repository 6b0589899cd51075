"""Host memory that is kept from one use to the next, for copies that the host need not wait for."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import torch

from engines.sharding_api import HostBuffer

# In bytes. Vectorised and fused kernels want aligned addresses.
_ALIGNMENT = 64


class Vector(NamedTuple):
    size: int
    dtype: torch.dtype

    @classmethod
    def like(cls, tensor: torch.Tensor) -> Vector:
        return cls(tensor.numel(), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class HostTensors:
    """Vectors by name, each with a storage of its own. They are pinned if `device` is a GPU.

    Whoever queues copies to or from them then calls `mark`, and the host touches them only after `wait`.
    """

    def __init__(self, device: torch.device) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._device = device
        self._buffers: list[HostBuffer] = []
        self._copied: torch.cuda.Event | None = None

    # A save may come from inside an evaluation, and the next use from outside.
    @torch.inference_mode(False)
    def reserve(self, wanted: Mapping[str, Vector]) -> None:
        """Make those that do not exist yet. Pinning is slow, so they share one buffer."""
        new = {name: vector for name, vector in wanted.items() if name not in self.tensors}
        pinned = {name: vector for name, vector in new.items() if vector.size and self._device.type != "cpu"}
        for name in new.keys() - pinned.keys():
            self.tensors[name] = torch.empty(new[name].size, dtype=new[name].dtype, device="cpu")
        if not pinned:
            return
        sizes = (vector.nbytes + -vector.nbytes % _ALIGNMENT for vector in pinned.values())
        *starts, total = accumulate(sizes, initial=0)
        self._buffers.append(buffer := HostBuffer(total))
        buffer.pin(self._device)
        for (name, vector), start in zip(pinned.items(), starts, strict=True):
            self.tensors[name] = torch.frombuffer(buffer.view[start:][: vector.nbytes], dtype=vector.dtype)

    def mark(self) -> None:
        """Have `wait` cover all that the current stream has been given."""
        if self._device.type != "cpu":
            self._copied = record_event(self._device)

    def wait(self) -> None:
        if (copied := self._copied) is not None:
            # A save's thread starts on device 0, and would open a context on another rank's GPU.
            with torch.cuda.device(self._device):
                copied.synchronize()

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # The buffers must outlive the copies. At the exit this module's names may be gone already.
        if not exiting():
            with suppress(Exception):
                self.wait()


def record_event(device: torch.device) -> torch.cuda.Event:
    # A blocking event sleeps, where the default would spin on a core that the optimizer needs.
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event
