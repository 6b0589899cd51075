"""One bucket of gradients on its way from local to reduced."""

from __future__ import annotations

from collections.abc import Collection

import torch

from zero_core import collectives
from zero_core.sharding.base import Sharding
from zero_core.sharding.buckets import Bucket
from zero_core.sharding.slot import Slot


class Transfer:
    """Averages the local gradients of the `wanted` slots, with zeros for those that this rank lacks."""

    @torch.no_grad()
    def __init__(self, sharding: Sharding, bucket: Bucket, wanted: Collection[Slot]) -> None:
        self._sharding, self._bucket = sharding, bucket
        members = [(sharding.slots[index], offset) for index, offset in bucket.offsets.items()]
        self._members = [(slot, offset) for slot, offset in members if slot in wanted]
        self.sent = [slot for slot, _ in self._members if slot.local is not None]
        self._wait = None
        topology = sharding.topology
        if topology.data_size == 1:
            for slot in self.sent:
                if (local := slot.take_local(sharding.scale)) is not None:
                    slot.add_reduced(sharding.deliver(local.reshape(-1)))
            return
        flat = torch.empty(bucket.size, dtype=sharding.wire.carrier(bucket.dtype), device=topology.device)
        filled = 0
        for slot, offset in self._members:
            if (local := slot.take_local(sharding.scale)) is None:
                continue
            if filled < offset:
                flat[filled:offset].zero_()
            filled = offset + local.numel()
            target = flat[offset:filled].view(slot.shape)
            # Dividing before the sum keeps fp16 from overflowing, and costs nothing beside the copy.
            if target.element_size() > local.element_size():
                target.copy_(local).div_(topology.data_size)
            else:
                torch.div(local, topology.data_size, out=target)
        flat[filled:].zero_()
        self._wait = collectives.start_sum(flat, bucket.bounds, topology, sharding.wire)

    @torch.no_grad()
    def finish(self) -> None:
        if self._wait is None:
            return
        wait, self._wait = self._wait, None
        total, bounds = self._sharding.deliver(wait()), self._bucket.bounds
        origin = 0 if bounds is None else bounds[self._sharding.topology.shard_rank]
        for slot, offset in self._members:
            start = offset + slot.span.start - origin if slot.span else 0
            slot.add_reduced(total[start : start + len(slot.span)])
