"""Deciding which rank writes which bytes, so that each is written once and the work is even.

Ranks describe what they hold as a *pattern* (the tensors, each with a label) and, for each label, the
*regions* held. Thousands of ranks share a handful of patterns, and tensors that have the same label in every
pattern form a *class* that is decided on once. So the coordinator's work grows with classes times ranks,
not with tensors times ranks. Everything here is a pure function.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from engines.errors import StateMismatch
from engines.format.dtypes import DTYPES
from engines.format.regions import Region, bounds, tiles

_SMALLEST_CUT = 256
# Each writer of replicated data is one more table that every loading rank must read.
MANY_WRITERS, _BYTES_A_WRITER = 16, 4 << 20


class Holding(NamedTuple):
    """A tensor, and the regions of it that this rank has or writes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    first_holder: bool
    regions: tuple[Region, ...]


class WriterShare(NamedTuple):
    """This rank's place among those that hold a region. `group` is the same for the same set of ranks."""

    group: int
    holders: int
    writers: int
    place: int | None

    def of_lowest_alone(self) -> WriterShare:
        """If the lowest holder is to write all of the region."""
        return self._replace(writers=1, place=0 if self.place == 0 else None)


class Labelled(NamedTuple):
    """A tensor in a pattern. Its label is the index of its regions."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    first_holder: bool
    label: int


Pattern = list[Labelled]
Regions = list[tuple[Region, ...]]


class Shares(NamedTuple):
    """One rank's: the class of each of its tensors, and by class its share in each region."""

    classes: list[int]
    by_class: dict[int, list[WriterShare]]

    def by_tensor(self) -> list[list[WriterShare]]:
        return [self.by_class[index] for index in self.classes]


def describe(holdings: Sequence[Holding]) -> tuple[Pattern, Regions]:
    labels: dict[tuple[tuple[int, ...], bool, tuple[Region, ...]], int] = {}
    pattern = [
        Labelled(name, dtype, shape, first, labels.setdefault((shape, first, regions), len(labels)))
        for name, dtype, shape, first, regions in holdings
    ]
    return pattern, [regions for _, _, regions in labels]


class Classes:
    """All ranks' descriptions, put together on the coordinator."""

    def __init__(
        self, patterns: Sequence[Pattern], pattern_of: Sequence[int], regions: Sequence[Regions]
    ) -> None:
        self._pattern_of, self._regions = pattern_of, regions
        self._ranks: list[list[int]] = [[] for _ in patterns]
        for rank, index in enumerate(pattern_of):
            self._ranks[index].append(rank)
        self.tensors: dict[str, tuple[str, tuple[int, ...], bool]] = {}
        labels: dict[str, list[tuple[int, int]]] = {}
        for index, pattern in enumerate(patterns):
            for name, dtype, shape, first, label in pattern:
                known = self.tensors.setdefault(name, (dtype, shape, first))
                if known[:2] != (dtype, shape):
                    raise StateMismatch(
                        f"{name} is {known[0]} {known[1]} on rank {self._ranks[labels[name][0][0]][0]} but "
                        f"{dtype} {shape} on rank {self._ranks[index][0]}. The ranks that share a "
                        "sharded or tied tensor must agree on those. Wrap a rank's own in engines.PerRank.",
                        mismatched=[name],
                    )
                labels.setdefault(name, []).append((index, label))
        classes: dict[tuple[tuple[int, int], ...], int] = {}
        self.class_of = {name: classes.setdefault(tuple(own), len(classes)) for name, own in labels.items()}
        self._classes = list(classes)
        self._examples = {index: name for name, index in reversed(self.class_of.items())}
        self._by_pattern = [[self.class_of[tensor.name] for tensor in pattern] for pattern in patterns]

    @property
    def tensor_bytes(self) -> int:
        return sum(math.prod(shape) * DTYPES[dtype].size for dtype, shape, _ in self.tensors.values())

    def _held(self, index: int) -> list[tuple[int, tuple[Region, ...]]]:
        return sorted(
            (rank, self._regions[rank][label])
            for pattern, label in self._classes[index]
            for rank in self._ranks[pattern]
        )

    def shares(self, domains: Sequence[Hashable]) -> list[Shares]:
        """For each rank. Of the ranks that hold a region, one in each domain writes."""
        groups: dict[tuple[bool, tuple[int, ...]], dict[int, WriterShare]] = {}
        answers: list[dict[int, list[WriterShare]]] = [{} for _ in self._pattern_of]
        for index in range(len(self._classes)):
            held, holders = self._held(index), dict[Region, list[int]]()
            for rank, regions in held:
                for region in regions:
                    holders.setdefault(region, []).append(rank)
            first = self.tensors[self._examples[index]][2]
            by_region = {}
            for region, ranks in holders.items():
                key = (first, tuple(ranks))
                if key not in groups:
                    groups[key] = _group(
                        len(groups), ranks, ranks[:1] if first else _one_each(ranks, domains)
                    )
                by_region[region] = groups[key]
            for rank, regions in held:
                answers[rank][index] = [by_region[region][rank] for region in regions]
        return [Shares(self._by_pattern[index], answers[rank]) for rank, index in enumerate(self._pattern_of)]

    def index(self) -> dict[str, Any]:
        """From descriptions of what ranks write: the manifest's `tensors` and `spans`."""
        spans: dict[tuple[tuple[int, int, int], ...], int] = {}
        span_of = []
        for index in range(len(self._classes)):
            name = self._examples[index]
            shape, written = self.tensors[name][1], [held for held in self._held(index) if held[1]]
            if not tiles(math.prod(shape), [region for _, regions in written for region in regions]):
                raise StateMismatch(
                    f"The pieces of {name} that the ranks hold overlap, or do not make up its {shape}. "
                    "A sharded tensor must be saved by all of its ranks together, through a Checkpointer.",
                    mismatched=[name],
                )
            span = tuple((rank, *_extent(shape, regions)) for rank, regions in written)
            span_of.append(spans.setdefault(span, len(spans)))
        tensors = [
            (name, dtype, shape, span_of[self.class_of[name]])
            for name, (dtype, shape, _) in self.tensors.items()
        ]
        return {"tensors": tensors, "spans": list(spans)}


def _one_each(ranks: list[int], domains: Sequence[Hashable]) -> list[int]:
    return sorted({domains[rank]: rank for rank in reversed(ranks)}.values())


def _group(number: int, ranks: list[int], writers: list[int]) -> dict[int, WriterShare]:
    places = {rank: place for place, rank in enumerate(writers)}
    return {rank: WriterShare(number, len(ranks), len(writers), places.get(rank)) for rank in ranks}


def _extent(shape: tuple[int, ...], regions: Iterable[Region]) -> tuple[int, int]:
    lows, highs = zip(*(bounds(shape, region) for region in regions), strict=True)
    return min(lows), max(highs)


def cut(
    holdings: Sequence[Holding], shares: Sequence[Sequence[WriterShare]]
) -> list[list[tuple[int, Region]]]:
    """For each tensor, what this rank writes: the index of a region that it holds, and a part of that.

    All that one group holds is laid end to end, in an order that its ranks agree on, and cut evenly.
    """
    written: list[list[tuple[int, Region]]] = [[] for _ in holdings]
    lines: dict[int, list[tuple[str, int, Any, int, int]]] = {}
    for tensor, (holding, own) in enumerate(zip(holdings, shares, strict=True)):
        for index, (region, share) in enumerate(zip(holding.regions, own, strict=True)):
            if share.writers == 1 and share.place == 0:
                written[tensor].append((index, region))
            elif share.place is not None:
                lines.setdefault(share.group, []).append(
                    (holding.name, region.start, region.box or (), tensor, index)
                )
    for line in lines.values():
        items = [(tensor, index) for *_, tensor, index in sorted(line)]
        share = shares[items[0][0]][items[0][1]]
        sizes = [_bytes(holdings[tensor], index) for tensor, index in items]
        total, place = sum(sizes), share.place or 0
        writers = min(share.writers, max(MANY_WRITERS, total // _BYTES_A_WRITER))
        low, high, at = total * place // writers, total * (place + 1) // writers, 0
        for (tensor, index), size in zip(items, sizes, strict=True):
            region = holdings[tensor].regions[index]
            start, stop = (_boundary(region, size, edge - at) for edge in (low, high))
            if start < stop:
                written[tensor].append((index, Region(start, stop, region.box)))
            at += size
    return written


def _bytes(holding: Holding, index: int) -> int:
    return (holding.regions[index].stop - holding.regions[index].start) * DTYPES[holding.dtype].size


def _boundary(region: Region, size: int, offset: int) -> int:
    """The element at which a cut falls that is `offset` bytes into a region of `size` bytes."""
    if offset <= 0 or (size <= _SMALLEST_CUT and 2 * offset <= size):
        return region.start
    if offset >= size or size <= _SMALLEST_CUT:
        return region.stop
    return region.start + offset * (region.stop - region.start) // size
