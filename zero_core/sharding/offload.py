"""Under `cpu_offload` on a GPU: reduced gradients on their way to the host, while backward goes on.

A gradient lands in the dtype in which the optimizer takes it, in pinned memory that is reused from step to
step. Widening and accumulating are left to the device, so the host has nothing to do until the step.
"""

from __future__ import annotations

from collections import deque

import torch

from zero_core import torch_private
from zero_core.sharding.host_tensors import HostTensors, Vector, record_event

# In elements. It bounds the device memory that widening and accumulating take.
_BLOCK = 2**22
# A gradient's device memory is free only once it has been copied. So backward may get ahead of the copies
# by no more than this many batches of this many bytes.
_BATCHES, _BATCH_BYTES = 2, 64 * 2**20


class OffloadedGradients:
    def __init__(self, device: torch.device) -> None:
        self.host = HostTensors(device)
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._vectors: dict[str, Vector] = {}
        self._trained: dict[str, Vector] = {}
        self._in_flight: set[str] = set()
        self._batches: deque[torch.cuda.Event] = deque()
        self._batch_bytes = 0

    def expect(self, name: str, vector: Vector, *, trained: bool) -> None:
        """The trained parameters get their memory together, at the first gradient of any."""
        self._vectors[name] = vector
        if trained:
            self._trained[name] = vector

    @torch.no_grad()
    def receive(self, name: str, part: torch.Tensor, *, add: bool) -> torch.Tensor:
        """Start to copy `part` to the host, or to add it to what is there. It is there after `wait`."""
        target = self._target(name, add=add)
        if not part.numel():
            return target
        if add and name in self._in_flight:
            self.wait()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        part.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            for source, block in zip(part.split(_BLOCK), target.split(_BLOCK), strict=True):
                if add:
                    block.copy_(block.to(self._device, non_blocking=True).add_(source), non_blocking=True)
                else:
                    block.copy_(source.to(block.dtype), non_blocking=True)
            self.host.mark()
            self._in_flight.add(name)
            self._limit_backlog(part.nbytes)
        return target

    def wait(self) -> None:
        """Before the host reads or writes any gradient."""
        if self._in_flight:
            self.host.wait()
            self._in_flight.clear()
            self._batches.clear()
            self._batch_bytes = 0

    def _target(self, name: str, *, add: bool) -> torch.Tensor:
        tensors, vector = self.host.tensors, self._vectors[name]
        if name not in tensors:
            self.host.reserve(self._trained | {name: vector})
        elif not add and torch_private.memory_is_shared(tensors[name]):
            # An optimizer has kept the last gradient without copying it, as plain PyTorch allows.
            tensors[name] = torch.empty(vector.size, dtype=vector.dtype, device="cpu", pin_memory=True)
        return tensors[name]

    def _limit_backlog(self, count: int) -> None:
        self._batch_bytes += count
        if self._batch_bytes >= _BATCH_BYTES:
            self._batch_bytes = 0
            self._batches.append(record_event(self._device))
            if len(self._batches) > _BATCHES:
                self._batches.popleft().synchronize()
