"""The gather and the reduction that FSDP2 is given for each block, in the place of its own."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zero_core import collectives
from zero_core.sharding.fsdp.lockstep import Call, Lockstep
from zero_core.topology import Topology
from zero_core.torch_private import FsdpBlock


class _BlockCollective(ABC):
    """`in_pass` tells whether the model's forward or backward is running, which ends in a check."""

    def __init__(self, topology: Topology, label: str, in_pass: Callable[[], bool]) -> None:
        self._topology, self._in_pass = topology, weakref.WeakMethod(in_pass)
        self._lockstep = Lockstep.of(topology)
        self._point = self._lockstep.add_point(label, collective=self)

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(tuple(size), dtype=dtype, device=device)

    @abstractmethod
    def stand_in(self, call: Call) -> None: ...

    def _check(self, whole: torch.Tensor) -> None:
        in_pass = self._in_pass()
        call = Call(self._point, whole.numel(), whole.dtype)
        self._lockstep.before(call, may_go_ahead=in_pass is not None and in_pass())


class Gather(_BlockCollective):
    def __init__(self, topology: Topology, name: str, in_pass: Callable[[], bool], block: FsdpBlock) -> None:
        super().__init__(topology, f"the weights of {name}", in_pass)
        self._block = block

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        # FSDP2 calls this on the stream on which it is about to read the shards.
        self._block.wait_for_writes()
        return super().allocate(size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> None:
        self._check(output_tensor)
        # FSDP2 has already put the input in its place in the output.
        self._fill(output_tensor)

    @torch.no_grad()
    def stand_in(self, call: Call) -> None:
        # True values, since a layer that constrains its weights writes what it makes of them into its shard.
        self._fill(self._block.gather_input().repeat(self._topology.shard_size))

    def _fill(self, whole: torch.Tensor) -> None:
        bounds = collectives.even_bounds(whole.numel(), self._topology.shard_size)
        collectives.start_gather(whole, bounds, self._topology.shard_group)()


class Average(_BlockCollective):
    """Averages over all data ranks, replicas included. FSDP2 is told not to divide."""

    def __init__(
        self,
        topology: Topology,
        name: str,
        in_pass: Callable[[], bool],
        *,
        wire: collectives.Wire,
        announce: Callable[[], None],
    ) -> None:
        super().__init__(topology, f"the gradients of {name}", in_pass)
        self._wire, self._announce = wire, weakref.WeakMethod(announce)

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
        ranks = self._topology.data_size
        flat = input_tensor.to(self._wire.carrier(input_tensor.dtype))
        self._check(flat)
        # Dividing afterwards touches less memory, but a sum in fp16 could overflow.
        early = torch.float16 in (flat.dtype, output_tensor.dtype)
        if early:
            flat.div_(ranks)
        total = self._sum(flat, output_tensor if flat.dtype == output_tensor.dtype else None)
        torch.div(total, 1 if early else ranks, out=output_tensor)

    def stand_in(self, call: Call) -> None:
        self._sum(torch.zeros(call.size, dtype=call.dtype, device=self._topology.device), None)

    def _sum(self, flat: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        bounds = collectives.even_bounds(flat.numel(), self._topology.shard_size)
        return collectives.start_sum(flat, bounds, self._topology, self._wire, out)()
