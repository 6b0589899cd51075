"""The layout of parameters in flat buckets. It depends on nothing that differs by rank."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from zero_core.sharding.cuts import Cut

# In elements. Vectorised and fused kernels want aligned addresses.
_ALIGNMENT = 16


class Item(NamedTuple):
    size: int
    dtype: torch.dtype
    trainable: bool
    cut: Cut
    alone: bool = False
    """In a bucket of its own, so that every pipeline stage that has it cuts and sums it alike."""


@dataclass(eq=False)
class Bucket:
    dtype: torch.dtype
    cut: Cut
    offsets: dict[int, int] = field(default_factory=dict)
    """Where each member starts, by its index among the items, in the order of the offsets."""
    size: int = 0
    bounds: tuple[int, ...] | None = None

    def bounds_of(self, index: int, size: int) -> tuple[int, ...] | None:
        """The bucket's bounds, as they fall within one member."""
        if self.bounds is None or size == 0:
            return None
        return tuple(min(max(bound - self.offsets[index], 0), size) for bound in self.bounds)


def plan_buckets(items: Sequence[Item], capacity: int, ranks: int) -> list[Bucket]:
    """Buckets of at most `capacity` bytes, or of one larger item, in the order that backward fills them."""
    groups: list[list[int]] = []
    filling: dict[tuple[torch.dtype, bool, Cut], tuple[list[int], int]] = {}
    for index, item in reversed(list(enumerate(items))):
        if item.alone:
            groups.append([index])
            continue
        key, needed = (item.dtype, item.trainable, item.cut), item.size * item.dtype.itemsize
        members, used = filling.get(key, ([], capacity))
        if not members or used + needed > capacity:
            members, used = [], 0
            groups.append(members)
        members.append(index)
        filling[key] = members, used + needed
    groups.sort(key=lambda members: -members[-1])
    owners = _owners(items, ranks)
    return [_lay_out(members, items, owners, ranks) for members in groups]


def _owners(items: Sequence[Item], ranks: int) -> dict[int, int]:
    """Whole parameters go, largest first, to the rank that has the least."""
    owners = {}
    for trainable in (True, False):
        loads = [(0, rank) for rank in range(ranks)]
        for index, item in sorted(enumerate(items), key=lambda pair: -pair[1].size):
            if item.cut is Cut.PER_PARAMETER and item.trainable == trainable:
                load, owners[index] = loads[0]
                heapq.heapreplace(loads, (load + item.size, owners[index]))
    return owners


def _lay_out(members: list[int], items: Sequence[Item], owners: dict[int, int], ranks: int) -> Bucket:
    bucket = Bucket(items[members[0]].dtype, items[members[0]].cut)
    bounds = [0] * (ranks + 1)
    for index in sorted(members, key=lambda index: owners.get(index, 0)):
        bucket.offsets[index] = bucket.size
        bucket.size += _round_up(items[index].size, _ALIGNMENT)
        after = owners.get(index, 0) + 1
        bounds[after:] = [bucket.size] * (ranks + 1 - after)
    if ranks > 1 and bucket.cut is Cut.PER_PARAMETER:
        bucket.bounds = tuple(bounds)
    elif ranks > 1 and bucket.cut is Cut.ELEMENTWISE:
        bucket.size = _round_up(bucket.size, ranks * _ALIGNMENT)
        bucket.bounds = tuple(bucket.size // ranks * rank for rank in range(ranks + 1))
    return bucket


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
