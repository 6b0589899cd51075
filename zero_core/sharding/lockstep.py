"""Stage 3's collectives, each preceded by a check that all ranks are at the same one.

Stock FSDP2 would gather halves of two different blocks of equal size into one, and train on.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zero_core import collectives
from zero_core.errors import ZeroError
from zero_core.topology import Topology

_labels: weakref.WeakKeyDictionary[Topology, list[str]] = weakref.WeakKeyDictionary()


class Lockstep:
    """A point that all data ranks must reach together. All ranks make these in the same order."""

    def __init__(self, topology: Topology, label: str) -> None:
        self._topology = topology
        self._labels = _labels.setdefault(topology, [])
        self._code = len(self._labels)
        self._labels.append(label)

    def check(self) -> None:
        highest, lowest = self._topology.highest([self._code, -self._code], torch.int64)
        if highest != -lowest:
            here, there = (
                self._labels[self._code],
                self._labels[highest if highest != self._code else -lowest],
            )
            raise ZeroError(
                "at stage 3 all ranks must run the same blocks in the same order, but rank "
                f"{dist.get_rank()} is at {here} while another is at {there}. Set zero.wrap so that the "
                "choice falls inside one block, or use stage 2, where ranks may take any path."
            )


class _Buffers:
    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(tuple(size), dtype=dtype, device=device)


class Gather(_Buffers):
    def __init__(self, topology: Topology, block: str) -> None:
        self._lockstep = Lockstep(topology, f"the weights of {block}")

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> None:
        self._lockstep.check()
        # FSDP2 has already put the input in its place in the output.
        bounds = collectives.even_bounds(output_tensor.numel(), group.size())
        collectives.start_gather(output_tensor, bounds, group)()


class Average(_Buffers):
    """Averages over all data ranks, replicas included. FSDP2 is told not to divide."""

    def __init__(
        self, topology: Topology, block: str, wire: collectives.Wire, announce: Callable[[], None]
    ) -> None:
        self._lockstep = Lockstep(topology, f"the gradients of {block}")
        self._topology, self._wire = topology, wire
        self._announce = weakref.WeakMethod(announce)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        if announce := self._announce():
            announce()
        self._lockstep.check()
        ranks = self._topology.data_size
        flat = input_tensor.to(self._wire.carrier(input_tensor.dtype))
        # Dividing afterwards touches less memory, but a sum in fp16 could overflow.
        early = torch.float16 in (flat.dtype, output_tensor.dtype)
        if early:
            flat.div_(ranks)
        bounds = collectives.even_bounds(flat.numel(), group.size())
        out = output_tensor if flat.dtype == output_tensor.dtype else None
        total = collectives.start_sum(flat, bounds, self._topology, self._wire, out)()
        torch.div(total, 1 if early else ranks, out=output_tensor)
