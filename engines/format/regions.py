"""The geometry of pieces.

A *box* is an N-dimensional block of a tensor. A *region* is a flat, row-major range of a box's elements,
which describes a ZeRO slice, a DTensor shard and a ZeRO slice of a DTensor shard alike.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    """A rectangular part of a tensor: where it starts, and how long it is, along each dimension."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    def intersect(self, other: Box) -> Box | None:
        low = tuple(map(max, self.offsets, other.offsets))
        sizes = tuple(min(a + m, b + n) - at for a, m, b, n, at in zip(*self, *other, low, strict=True))
        return Box(low, sizes) if all(size > 0 for size in sizes) else None


class Region(NamedTuple):
    """Elements `start` to `stop` of `box`, or of the whole tensor where there is no box."""

    start: int
    stop: int
    box: Box | None = None


def strides(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))


def flat_index(index: Sequence[int], sizes: Sequence[int]) -> int:
    flat = 0
    for at, size in zip(index, sizes, strict=True):
        flat = flat * size + at
    return flat


def region_of(shape: Sequence[int], box: Box | None, start: int, count: int) -> Region:
    """The region in its one normal form: without a box wherever the box is a flat range itself."""
    if box is None:
        return Region(start, start + count)
    wide = next((dim for dim, size in enumerate(box.sizes) if size != 1), len(shape))
    if box.sizes[wide + 1 :] != tuple(shape[wide + 1 :]):
        return Region(start, start + count, box)
    start += flat_index(box.offsets, shape)
    return Region(start, start + count)


def split_range(sizes: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Cut a flat range into at most 2 * ndim - 1 boxes, in order. Each of them is a flat range too."""
    steps = strides(sizes)
    while start < stop:
        index = tuple(start // step % size for step, size in zip(steps, sizes, strict=True))
        if not sizes:
            yield Box((), ())
            return
        dim = next(dim for dim, step in enumerate(steps) if start % step == 0 and step <= stop - start)
        count = min((stop - start) // steps[dim], sizes[dim] - index[dim])
        yield Box(index, (1,) * dim + (count, *sizes[dim + 1 :]))
        start += count * steps[dim]


def boxes(shape: Sequence[int], region: Region) -> Iterator[tuple[Box, int]]:
    """The region as boxes of the whole tensor, each with the count of the region's elements before it."""
    origin, sizes = region.box or ((0,) * len(shape), tuple(shape))
    before = 0
    for box in split_range(sizes, region.start, region.stop):
        yield Box(tuple(map(sum, zip(origin, box.offsets, strict=True))), box.sizes), before
        before += math.prod(box.sizes)


def bounds(shape: Sequence[int], region: Region) -> tuple[int, int]:
    """The shortest flat range of the whole tensor that holds a non-empty region."""
    if region.box is None:
        return region.start, region.stop
    origin, sizes = region.box

    def position(element: int) -> int:
        index = [at + element // step % n for at, step, n in zip(origin, strides(sizes), sizes, strict=True)]
        return flat_index(index, shape)

    return position(region.start), position(region.stop - 1) + 1


def overlap(regions: Iterable[Region]) -> bool:
    """Whether two regions of the same box have elements in common."""
    reached: dict[Box | None, int] = {}
    for start, stop, box in sorted(regions, key=lambda region: region.start):
        if start < reached.get(box, 0):
            return True
        reached[box] = stop
    return False


def tiles(elements: int, regions: Sequence[Region]) -> bool:
    """Whether the regions make up a tensor of so many elements."""
    return sum(stop - start for start, stop, _ in regions) == elements and not overlap(regions)
