"""How a rank describes its share of a whole tensor."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from engines.errors import StateMismatch
from engines.format.regions import Box, Region, boxes
from engines.state.fence import Fence
from engines.torch_private import is_sharded_tensor, local_tensor, split_factor, storage_identity


class Piece(NamedTuple):
    """`data`, read in row-major order, is the elements of `box` from `start` on. No box: the whole tensor."""

    data: torch.Tensor
    box: Box | None = None
    start: int = 0


def fills_its_box(piece: Piece, shape: tuple[int, ...]) -> bool:
    return piece.data.shape == tuple(shape if piece.box is None else piece.box.sizes)


def box_views(piece: Piece, shape: tuple[int, ...]) -> Iterator[tuple[Box, torch.Tensor]]:
    """The boxes of a tensor of `shape` that the piece holds, each with its view of the piece's data."""
    data, box, start = piece
    if fills_its_box(piece, shape):
        yield box or Box((0,) * len(shape), shape), data
    elif data.numel():
        for part, before in boxes(shape, Region(start, start + data.numel(), box)):
            yield part, data.view(-1)[before : before + math.prod(part.sizes)].view(part.sizes)


@dataclass(slots=True, eq=False)
class Sharded:
    """A whole tensor of which this rank holds `pieces`, which may be none.

    Ranks that hold the very same piece are taken to be replicas, and share the writing of it. Other
    pieces must not overlap. One `Sharded` object under two keys is stored once, as a tie.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: Sequence[Piece]
    fence: Fence | None = None
    """If set, the copy may be made after `save()` returns, and this fence waits for it."""
    watch: torch.Tensor | None = None
    """A deferred save fails if this tensor's version counter moves before the copy is made."""
    frozen: bool = False
    """A weight that has never been trained, which `trainable_only` leaves out."""
    first_holder: bool = False
    """Replicas may differ, as buffers do, with no warning. The lowest rank's value is the checkpoint's."""
    identity: Hashable | None = None
    """Equal for two objects that describe the same memory, and so are a tie."""
    working_copy: torch.Tensor | None = None
    """All of the tensor, which each rank keeps beside its pieces. It is stored only if the ranks' differ."""

    @classmethod
    def of(cls, tensor: torch.Tensor, **options: Any) -> Sharded:
        """Describe a plain tensor, held whole, or this rank's share of a DTensor or a ShardedTensor."""
        shape, dtype = tuple(tensor.shape), tensor.dtype
        if type(tensor) is not torch.Tensor and is_dtensor(tensor):
            local = local_tensor(tensor)
            # Not the address: all ranks must see the same ties, also those whose share is empty.
            memory = (storage_identity(local), local.storage_offset(), local.stride(), shape, dtype)
            return cls(shape, dtype, _dtensor_pieces(tensor), identity=memory, **options)
        if type(tensor) is not torch.Tensor and is_sharded_tensor(tensor):
            return cls(shape, dtype, _shard_pieces(tensor), identity=id(tensor), **options)
        identity = memory_identity(tensor)
        # A deferred copy must keep this memory even if the tensor is pointed at other memory meanwhile.
        data = tensor.detach() if options.get("fence") or tensor.requires_grad else tensor
        return cls(shape, dtype, (Piece(data),), identity=identity, **options)


@dataclass(slots=True, eq=False)
class Computed:
    """A tensor that is made only when its bytes are due and dropped after, so that a save can stream."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    compute: Callable[[], torch.Tensor]


class Spread(dict[Any, Any]):
    """A dict of which each rank holds some entries. The checkpoint has their union, as a plain dict.

    A load sees all of the entries, where of any other dict it sees those that its own rank saved.
    """

    vacant: Sequence[str | int] = ()
    """Keys that this rank could have, and has not. It is not to get another rank's entries for them."""


class PerRank:
    """Marks state that differs by rank. `value` is anything that a state can hold."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


ELSEWHERE: Any = object()
"""The value of a saved `PerRank` that this rank has no share in, as at another world size."""


def is_whole(leaf: Sharded | Computed) -> bool:
    """Whether this rank holds all of it."""
    return isinstance(leaf, Computed) or sum(p.data.numel() for p in leaf.pieces) == math.prod(leaf.shape)


def memory_identity(tensor: torch.Tensor) -> Hashable | None:
    address = tensor.data_ptr()
    if not address:
        return None
    return address, tensor.stride(), tensor.shape, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def is_dtensor(value: object) -> bool:
    # The import is slow, and no DTensor can exist before it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_distributed(value: object) -> bool:
    return is_dtensor(value) or is_sharded_tensor(value)


def _shard_pieces(tensor: Any) -> list[Piece]:
    return [
        Piece(
            shard.tensor.detach(), Box(tuple(shard.metadata.shard_offsets), tuple(shard.metadata.shard_sizes))
        )
        for shard in tensor.local_shards()
        if shard.tensor.numel()
    ]


def _dtensor_pieces(tensor: Any) -> list[Piece]:
    local = local_tensor(tensor).detach()
    if any(placement.is_partial() for placement in tensor.placements):
        raise StateMismatch("a DTensor with a Partial placement has no value yet; redistribute it first")
    if tensor.device_mesh.get_coordinate() is None or local.numel() == 0:
        return []
    runs = [_held_runs(tensor, dim) for dim in range(tensor.ndim)]
    expected = tuple(sum(map(len, along)) for along in runs)
    if expected != tuple(local.shape):
        raise StateMismatch(
            f"a DTensor of shape {tuple(tensor.shape)} placed as {tensor.placements} should hold {expected} "
            f"on this rank, but holds {tuple(local.shape)}; shard it as torch.chunk would"
        )
    placed = [zip(along, itertools.accumulate(map(len, along), initial=0), strict=False) for along in runs]
    return [
        Piece(
            local[tuple(slice(at, at + len(run)) for run, at in choice)],
            Box(tuple(run.start for run, _ in choice), tuple(len(run) for run, _ in choice)),
        )
        for choice in itertools.product(*placed)
    ]


def _held_runs(tensor: Any, dim: int) -> list[range]:
    """The indices along `dim` that this rank holds, in local order."""
    mesh = tensor.device_mesh
    cuts = [
        (mesh.size(axis), mesh.get_coordinate()[axis], split_factor(placement))
        for axis, placement in enumerate(tensor.placements)
        if not placement.is_replicate() and placement.dim % tensor.ndim == dim
    ]
    return _apply_cuts([range(tensor.shape[dim])], cuts)


def _apply_cuts(runs: list[range], cuts: list[tuple[int, int, int]]) -> list[range]:
    if not cuts:
        return runs
    (count, index, stride), later = cuts[0], cuts[1:]
    if stride > 1 and stride == math.prod(other for other, _, _ in later):
        # FSDP2 over tensor parallelism: the later mesh axes cut first, which matters for uneven sizes.
        return _chunk(_apply_cuts(runs, later), count, index)
    kept = [run for part in range(stride) for run in _chunk(_chunk(runs, stride, part), count, index)]
    return _apply_cuts(kept, later)


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """`torch.chunk` on a sequence of indices."""
    size = -(-sum(map(len, runs)) // count)
    start, stop, kept = index * size, (index + 1) * size, []
    for run in runs:
        if part := run[max(start, 0) : max(stop, 0)]:
            kept.append(part)
        start, stop = start - len(run), stop - len(run)
    return kept
