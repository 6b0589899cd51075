"""Sums and gathers of flat tensors.

*Bounds* cut a flat tensor into one part for each rank of a group: rank r has `bounds[r]:bounds[r + 1]`.
Each `start_` function returns a function that waits for the result, to be called exactly once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.distributed as dist

from zero_core import torch_private
from zero_core.topology import Topology

Bounds = Sequence[int]

# Keeps our messages apart from a user's, or a pipeline's, between the same two ranks.
_TAG = 0x2E80
_FP8_BLOCK = 128
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_BROADCAST_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Wire:
    """How gradients travel."""

    dtype: torch.dtype | None = None
    fp8: bool = False

    def carrier(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of the tensor to hand to `start_sum`, for gradients of `dtype`."""
        return dtype if self.dtype is None or dtype.is_complex else self.dtype


def even_bounds(size: int, ranks: int) -> tuple[int, ...]:
    """The cuts that `torch.chunk` makes."""
    part = -(-size // ranks)
    return tuple(min(rank * part, size) for rank in range(ranks + 1))


def start_sum(
    flat: torch.Tensor, bounds: Bounds | None, topology: Topology, wire: Wire, out: torch.Tensor | None = None
) -> Callable[[], torch.Tensor]:
    """Sum `flat`, which is used up, over the data ranks. Gives this rank's part, or without bounds all."""
    fp8 = wire.fp8 and not flat.is_complex()
    if bounds is None:
        return _start_all_reduce(flat, topology.data_group, fp8)
    wait = _start_reduce_scatter(flat, bounds, topology.shard_group, fp8, out)
    if topology.replica_size == 1:
        return wait
    return lambda: _start_all_reduce(wait(), topology.replica_group, fp8)()


def start_gather(flat: torch.Tensor, bounds: Bounds, group: dist.ProcessGroup) -> Callable[[], None]:
    """Fill the other ranks' parts of `flat`, in place."""
    parts = _parts(flat, bounds)
    own = parts[group.rank()]
    if _is_native(flat, bounds):
        return _waiter([torch_private.start_all_gather(flat, own, group)])
    return _start_exchange([own] * len(parts), parts, group)


@torch.no_grad()
def broadcast(tensors: Iterable[torch.Tensor], topology: Topology) -> None:
    """Give every data rank the first one's values, in place. Small tensors travel together."""
    if topology.data_size == 1:
        return
    batches: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    sizes: dict[tuple[torch.device, torch.dtype], int] = {}
    for tensor in tensors:
        if tensor.is_meta or tensor.layout != torch.strided or not tensor.numel():
            continue
        key = tensor.device, tensor.dtype
        if key in batches and sizes[key] + tensor.nbytes > _BROADCAST_BYTES:
            _broadcast(batches.pop(key), topology)
        sizes[key] = (sizes[key] if key in batches else 0) + tensor.nbytes
        batches.setdefault(key, []).append(tensor.data)
    for batch in batches.values():
        _broadcast(batch, topology)


def _broadcast(batch: list[torch.Tensor], topology: Topology) -> None:
    flat = torch.cat([tensor.reshape(-1) for tensor in batch])
    dist.broadcast(flat.view(torch.uint8), group=topology.group_for(flat), group_src=0)
    if topology.data_rank:
        for tensor, part in zip(batch, flat.split([tensor.numel() for tensor in batch]), strict=True):
            target, source = tensor, part.view(tensor.shape)
            for dim in range(tensor.ndim):
                # An expanded buffer cannot be written whole.
                if tensor.stride(dim) == 0:
                    target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
            target.copy_(source)


def _parts(flat: torch.Tensor, bounds: Bounds) -> list[torch.Tensor]:
    return [flat[start:stop] for start, stop in pairwise(bounds)]


def _is_native(flat: torch.Tensor, bounds: Bounds) -> bool:
    # gloo emulates reduce-scatter with all-reduce, which doubles the traffic, and gathers through a copy.
    even = len({stop - start for start, stop in pairwise(bounds)}) == 1
    return even and flat.device.type != "cpu" and not flat.is_complex()


def _waiter(works: list[dist.Work | None]) -> Callable[[], None]:
    def wait() -> None:
        while works:
            if work := works.pop(0):
                work.wait()

    return wait


def _start_exchange(
    sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], group: dist.ProcessGroup
) -> Callable[[], None]:
    """Trade one tensor with each other rank. The entries at this rank's own place are not touched."""
    rank, size = group.rank(), group.size()
    if sends[rank].device.type != "cpu":
        nothing = sends[rank].new_empty(0, dtype=torch.uint8)
        incoming, outgoing = (
            [nothing if peer == rank or not t.numel() else t.view(torch.uint8) for peer, t in enumerate(side)]
            for side in (receives, sends)
        )
        return _waiter([dist.all_to_all(incoming, outgoing, group, async_op=True)])
    works: list[dist.Work | None] = []
    for shift in range(1, size):
        source, target = (rank - shift) % size, (rank + shift) % size
        if receives[source].numel():
            works.append(group.recv([receives[source].view(torch.uint8)], source, _TAG))
        if sends[target].numel():
            works.append(group.send([sends[target].view(torch.uint8)], target, _TAG))
    return _waiter(works)


def _start_reduce_scatter(
    flat: torch.Tensor, bounds: Bounds, group: dist.ProcessGroup, fp8: bool, out: torch.Tensor | None = None
) -> Callable[[], torch.Tensor]:
    parts, rank = _parts(flat, bounds), group.rank()
    own = parts[rank]
    if len(parts) == 1:
        return lambda: own if out is None else out.copy_(own)
    result = torch.empty_like(own) if out is None else out
    if not fp8 and _is_native(flat, bounds):
        wait_native = _waiter([torch_private.start_reduce_scatter(result, flat, group)])

        def finish_native() -> torch.Tensor:
            wait_native()
            return result

        return finish_native
    peers = [peer for peer in range(len(parts)) if peer != rank]
    sends, receives = list(parts), list(parts)
    for peer in peers:
        if fp8:
            sends[peer], receives[peer] = _encode(parts[peer]), _encoded_like(own)
        else:
            receives[peer] = result if peer == peers[0] else torch.empty_like(own)
    wait = _start_exchange(sends, receives, group)

    def finish() -> torch.Tensor:
        wait()
        if not fp8 and len(peers) == 1:
            return result.add_(own)
        total = own.to(torch.promote_types(own.dtype, torch.float32))
        for peer in peers:
            total.add_(_decode(receives[peer], own.numel()) if fp8 else receives[peer])
        return result.copy_(total)

    return finish


def _start_all_reduce(flat: torch.Tensor, group: dist.ProcessGroup, fp8: bool) -> Callable[[], torch.Tensor]:
    if group.size() == 1 or not flat.numel():
        return lambda: flat
    if not fp8:
        wait = _waiter([dist.all_reduce(flat, group=group, async_op=True)])

        def finish() -> torch.Tensor:
            wait()
            return flat

        return finish
    bounds = even_bounds(flat.numel(), group.size())
    own_sum = _start_reduce_scatter(flat, bounds, group, fp8)

    def finish_fp8() -> torch.Tensor:
        parts = _parts(flat, bounds)
        encoded = [_encoded_like(part) for part in parts]
        # This rank decodes its own part too, so that all ranks end with the same bits.
        own = encoded[group.rank()] = _encode(own_sum())
        _start_exchange([own] * len(parts), encoded, group)()
        for part, data in zip(parts, encoded, strict=True):
            part.copy_(_decode(data, part.numel()))
        return flat

    return finish_fp8


def _encode(values: torch.Tensor) -> torch.Tensor:
    """Bytes: an fp32 scale for each block, then the blocks in float8. An infinity comes back as NaN."""
    if not values.numel():
        return _encoded_like(values)
    blocks = torch.nn.functional.pad(values.float(), (0, -values.numel() % _FP8_BLOCK)).view(-1, _FP8_BLOCK)
    scales = (blocks.abs().amax(1, keepdim=True) / _FP8_MAX).clamp_(min=torch.finfo(torch.float32).tiny)
    quantized = (blocks / scales).to(torch.float8_e4m3fn)
    return torch.cat([scales.view(-1).view(torch.uint8), quantized.view(-1).view(torch.uint8)])


def _encoded_like(values: torch.Tensor) -> torch.Tensor:
    return values.new_empty(-(-values.numel() // _FP8_BLOCK) * (4 + _FP8_BLOCK), dtype=torch.uint8)


def _decode(data: torch.Tensor, count: int) -> torch.Tensor:
    if not count:
        return data.float()
    blocks = -(-count // _FP8_BLOCK)
    scales, quantized = data[: 4 * blocks].view(torch.float32), data[4 * blocks :].view(torch.float8_e4m3fn)
    return quantized.float().view(blocks, _FP8_BLOCK).mul_(scales[:, None]).view(-1)[:count]
