"""One bucket of gradients on its way from local to reduced."""

from __future__ import annotations

from collections.abc import Collection

import torch

from zero_core import collectives
from zero_core.sharding.base import Sharding
from zero_core.sharding.buckets import Bucket
from zero_core.sharding.slot import Slot


class BucketTransfer:
    """Averages the local gradients of the `wanted` slots, with zeros for those that this rank lacks.

    A transfer reuses the memory of the last one in its `lane`.
    """

    @torch.no_grad()
    def __init__(
        self, sharding: Sharding, bucket: Bucket, wanted: Collection[Slot], lane: int | None = None
    ) -> None:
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
        flat, own = self._buffers(lane)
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
        self._wait = collectives.start_sum(flat, bucket.bounds, topology, sharding.wire, own)

    def _buffers(self, lane: int | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Room for the whole bucket, and for this rank's part of the sum if that is less."""
        sharding, bucket = self._sharding, self._bucket
        dtype, empty = sharding.wire.carrier(bucket.dtype), sharding.recycler.empty
        # The sum stays, as the gradients, unless unscaling makes a copy.
        lasting = bucket if lane is not None and sharding.loss_scale is None else None
        if bucket.bounds is None:
            return empty(lasting, bucket.size, dtype), None
        start, stop = bucket.bounds[sharding.topology.shard_rank :][:2]
        oversize = bucket.size * bucket.dtype.itemsize > 2 * sharding.config.reduce_bucket_size
        return empty(None if oversize else lane, bucket.size, dtype), empty(lasting, stop - start, dtype)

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
