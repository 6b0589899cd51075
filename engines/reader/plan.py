"""Which bytes of which files a rank must read, and where each goes."""

from __future__ import annotations

import bisect
import collections
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from engines.errors import StateMismatch, printable
from engines.format.documents import damaged
from engines.format.regions import Box, Region, bounds, boxes, flat_index, overlap, region_of
from engines.format.table import FileRecord
from engines.reader.source import Placed, SavedFiles
from engines.runtime.memory import round_up
from engines.state.sharded import Piece, fills_its_box
from engines.state.stored import Stored
from engines.state.tensors import is_packed

Reads = Sequence[tuple[Stored, Sequence[Piece]]]
Run = tuple[int, int, int]
"""Bytes `low` to `high` of a file, and the address of the host memory that takes them as they are.

It is a plain tuple since a load may have millions. It is valid for as long as the reads hold their tensors.
"""


class Move(NamedTuple):
    """Bytes `low` to `high` of a file, within one stored piece, that `target` needs in another form."""

    low: int
    high: int
    stored: Stored
    placed: Placed
    target: Piece


@dataclass(slots=True)
class Block:
    """Whole chunks of one file that are read and verified together."""

    rank: int
    file: int
    record: FileRecord
    low: int
    high: int
    runs: list[Run] = field(default_factory=list)
    """Each lies within the block."""
    moves: list[Move] = field(default_factory=list)
    """Each may reach beyond it."""
    reads: Reads = ()
    """Keeps the memory of `runs` alive."""


class Wanted:
    """What the reads ask for, and the saving ranks that may hold it."""

    def __init__(self, source: SavedFiles, reads: Reads) -> None:
        self._source, self._reads = source, reads
        self._targets: list[tuple[Stored, Piece, int, int, Box | None, Sequence[int]]] = []
        self._runs: dict[tuple[int, int], list[Run]] = collections.defaultdict(list)
        self._moves: dict[tuple[int, int], list[Move]] = collections.defaultdict(list)
        overlapping: dict[tuple[int, int, int], list[int]] = {}
        self.ranks: set[int] = set()
        for stored, pieces in reads:
            for piece in pieces:
                data, box, start = piece
                if (stop := start + data.numel()) == start:
                    continue
                key = stored.span, start, stop
                if box is not None:
                    start, stop, box = region = region_of(stored.shape, box, start, stop - start)
                    key = (stored.span, *bounds(stored.shape, region))
                if stored.owner is not None:
                    ranks = [stored.owner]
                    self.ranks.add(stored.owner)
                elif (ranks := overlapping.get(key)) is None:  # type: ignore[assignment]
                    span = source.manifest.spans[stored.span]
                    ranks = overlapping[key] = sorted(
                        {r for r, low, high in span if low < key[2] and key[1] < high}
                    )
                    self.ranks.update(ranks)
                self._targets.append((stored, piece, start, stop, box, ranks))

    def blocks(self, size: int) -> list[Block]:
        """No block crosses a multiple of `size`. Needs the tables of `ranks`."""
        tables = {rank: self._source.table(rank) for rank in self.ranks}
        runs, moves = self._runs, self._moves
        for stored, target, start, stop, box, ranks in self._targets:
            # The usual case: the same layout as was saved, in host memory.
            if box is None and len(ranks) == 1 and (flat := tables[ranks[0]].flat.get(stored.name)):
                first, last, file, low, high = flat
                if first == start and last == stop and _takes_bytes(target.data, stored):
                    runs[ranks[0], file].append((low, high, target.data.data_ptr()))
                    continue
            self._gather(stored, target, Region(start, stop, box), ranks)
        blocks = []
        for rank, file in sorted(runs.keys() | moves.keys()):
            whole = Block(rank, file, record := tables[rank].files[file], 0, record.size, reads=self._reads)
            whole.runs, whole.moves = runs.pop((rank, file), []), moves.pop((rank, file), [])
            ranges = _ranges(whole, tables[rank].ends[file], size if self._source.remote else 0)
            blocks += _cut(whole, ranges, size)
        return blocks

    def _gather(self, stored: Stored, target: Piece, region: Region, ranks: Sequence[int]) -> None:
        """Plan a target from whichever stored pieces overlap it."""
        covered, ranges = 0, []
        for rank in ranks:
            for placed in self._source.table(rank).pieces.get(stored.name, ()):
                first, last, count = _needed(stored.shape, placed.region, region)
                if count:
                    covered += count
                    ranges.append(placed.region)
                    low, high = (placed.offset + at * stored.dtype.itemsize for at in (first, last))
                    self._add(rank, Move(low, high, stored, placed, target), region, first)
        if covered != region.stop - region.start or (len(ranges) > 1 and overlap(ranges)):
            raise damaged(self._source.path, f"its pieces do not make up {printable(stored.name)}")

    def _add(self, rank: int, move: Move, region: Region, first: int) -> None:
        """`move` starts at element `first` of its stored piece, and its target holds `region`."""
        low, high, stored, placed, target = move
        data = target.data
        if placed.region.box == region.box and _takes_bytes(data, stored):
            skipped = (placed.region.start + first - region.start) * stored.dtype.itemsize
            self._runs[rank, placed.file].append((low, high, data.data_ptr() + skipped))
        elif data.is_contiguous() or data.ndim == 1 or fills_its_box(target, stored.shape):
            self._moves[rank, placed.file].append(move)
        else:
            raise StateMismatch(
                f"A piece of {printable(stored.name)} is neither contiguous nor in its box's shape."
            )


def _takes_bytes(data: torch.Tensor, stored: Stored) -> bool:
    return data.dtype is stored.dtype and data.is_cpu and is_packed(data)


def whole_file(rank: int, file: int, record: FileRecord, size: int) -> Iterator[Block]:
    return (Block(rank, file, record, at, min(at + size, record.size)) for at in range(0, record.size, size))


def _needed(shape: tuple[int, ...], stored: Region, wanted: Region) -> tuple[int, int, int]:
    """The range of the stored piece's elements that holds those wanted, and how many of them are."""
    if stored.box == wanted.box:
        first, last = max(stored.start, wanted.start), min(stored.stop, wanted.stop)
        return first - stored.start, last - stored.start, max(last - first, 0)
    first, last, count = stored.stop - stored.start, 0, 0
    targets = [box for box, _ in boxes(shape, wanted)]
    for box, before in boxes(shape, stored):
        for shared in filter(None, map(box.intersect, targets)):
            corner = [at - origin for at, origin in zip(shared.offsets, box.offsets, strict=True)]
            far = [at + size - 1 for at, size in zip(corner, shared.sizes, strict=True)]
            first = min(first, before + flat_index(corner, box.sizes))
            last = max(last, before + flat_index(far, box.sizes) + 1)
            count += math.prod(shared.sizes)
    return first, last, count


def _ranges(file: Block, end: int, merge: int) -> list[list[int]]:
    """The chunks to read, as ranges over `merge` bytes apart. The file's last piece ends at `end`."""
    record, chunk = file.record, file.record.chunk
    needed: list[Run | Move] = sorted([*file.runs, *file.moves], key=operator.itemgetter(0))
    ranges: list[list[int]] = []
    reached = furthest = 0
    for item in needed:
        if (high := item[1]) > furthest:
            furthest = high
            if high > reached:
                low = item[0] // chunk * chunk
                if not ranges or low > reached + merge:
                    ranges.append([low, 0])
                reached = ranges[-1][1] = min(round_up(high, chunk), record.size)
    # The header and any trailer go with the pieces beside them, so that a full load verifies every byte.
    if needed[0][0] == record.offsets[0]:
        ranges[0][0] = 0
    if furthest == end:
        ranges[-1][1] = record.size
    return ranges


def _cut(file: Block, ranges: list[list[int]], size: int) -> list[Block]:
    """Cut the ranges at each multiple of `size`, and give each block its share of the runs and moves."""
    blocks = [
        Block(file.rank, file.file, file.record, max(low, at), min(high, at + size), reads=file.reads)
        for low, high in ranges
        for at in range(low // size * size, high, size)
    ]
    starts, block = [block.low for block in blocks], blocks[0]

    def reached(low: int, high: int) -> list[Block]:
        return blocks[bisect.bisect_right(starts, low) - 1 : bisect.bisect_left(starts, high)]

    for run in file.runs:
        low, high, address = run
        if block.low <= low and high <= block.high:
            block.runs.append(run)
            continue
        for block in reached(low, high):
            start = max(low, block.low)
            block.runs.append((start, min(high, block.high), address + start - low))
    for move in file.moves:
        for block in reached(move.low, move.high):
            block.moves.append(move)
    return blocks
