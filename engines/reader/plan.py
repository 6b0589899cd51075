"""Which bytes of which files a rank must read, and where each goes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from engines.errors import StateMismatch, printable
from engines.format.documents import damaged
from engines.format.regions import Region, bounds, boxes, flat_index, overlap, region_of
from engines.format.table import FileRecord
from engines.reader.source import Placed, SavedFiles
from engines.runtime.memory import round_up
from engines.state.sharded import Piece
from engines.state.stored import Stored
from engines.state.tensors import is_packed

Reads = Sequence[tuple[Stored, Sequence[Piece]]]


class Move(NamedTuple):
    """Bytes `low` to `high` of a file, within one stored piece, that `target` needs some or all of."""

    low: int
    high: int
    address: int
    """If they are one run of host memory in the target too, where `low` goes. Otherwise 0."""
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
    moves: list[Move] = field(default_factory=list)


class Wanted:
    """What the reads ask for, and the saving ranks that may hold it."""

    def __init__(self, source: SavedFiles, reads: Reads) -> None:
        self._source = source
        self._targets: list[tuple[Stored, Piece, Region, Sequence[int]]] = []
        overlapping: dict[tuple[int, int, int], list[int]] = {}
        self.ranks: set[int] = set()
        for stored, pieces in reads:
            for piece in pieces:
                if not (count := piece.data.numel()):
                    continue
                region = region_of(stored.shape, piece.box, piece.start, count)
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
                self._targets.append((stored, piece, region, ranks))

    def blocks(self, size: int) -> list[Block]:
        """No block crosses a multiple of `size`. Needs the tables of `ranks`."""
        tables = {rank: self._source.table(rank) for rank in self.ranks}
        by_file: dict[tuple[int, int], list[Move]] = {}
        for stored, target, region, ranks in self._targets:
            found = tables[ranks[0]].pieces.get(stored.name, ()) if len(ranks) == 1 else ()
            if len(found) == 1 and found[0].region == region:  # The usual case: the same layout as was saved.
                move = _move(stored, found[0], 0, region.stop - region.start, target, region)
                by_file.setdefault((ranks[0], found[0].file), []).append(move)
                continue
            covered, ranges = 0, []
            for rank in ranks:
                for placed in tables[rank].pieces.get(stored.name, ()):
                    first, last, count = _needed(stored.shape, placed.region, region)
                    if count:
                        covered += count
                        ranges.append(placed.region)
                        move = _move(stored, placed, first, last, target, region)
                        by_file.setdefault((rank, placed.file), []).append(move)
            if covered != region.stop - region.start or (len(ranges) > 1 and overlap(ranges)):
                raise damaged(self._source.path, f"its pieces do not make up {printable(stored.name)}")
        merge = size if self._source.remote else 0
        return [
            block
            for (rank, file), moves in sorted(by_file.items())
            for block in _file_blocks(rank, file, tables[rank].files[file], moves, size, merge)
        ]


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


def _move(stored: Stored, placed: Placed, first: int, last: int, target: Piece, region: Region) -> Move:
    width, data, address = stored.dtype.itemsize, target.data, 0
    if placed.region.box == region.box and data.dtype == stored.dtype and data.is_cpu and is_packed(data):
        address = data.data_ptr() + (placed.region.start + first - region.start) * width
    elif not (data.is_contiguous() or data.ndim == 1 or fills_its_box(target, stored.shape)):
        raise StateMismatch(
            f"A piece of {printable(stored.name)} is neither contiguous nor in its box's shape."
        )
    return Move(placed.offset + first * width, placed.offset + last * width, address, stored, placed, target)


def fills_its_box(target: Piece, shape: tuple[int, ...]) -> bool:
    return target.data.shape == torch.Size(shape if target.box is None else target.box.sizes)


def _file_blocks(
    rank: int, file: int, record: FileRecord, moves: list[Move], size: int, merge: int
) -> list[Block]:
    moves.sort(key=lambda move: move.low)
    runs: list[list[int]] = []
    for move in moves:
        low, high = move.low // record.chunk * record.chunk, round_up(move.high, record.chunk)
        if runs and low <= runs[-1][1] + merge:
            runs[-1][1] = max(runs[-1][1], high)
        else:
            runs.append([low, high])
    # The header and any trailer go with the pieces beside them, so that a full load verifies every byte.
    if moves[0].low == record.offsets[0]:
        runs[0][0] = 0
    if any(move.placed.offset == record.offsets[-1] and _reaches_end(move) for move in moves):
        runs[-1][1] = record.size
    cells: dict[int, list[Block]] = {}
    for low, high in runs:
        for cell in range(low // size, (min(high, record.size) - 1) // size + 1):
            block = Block(
                rank, file, record, max(low, cell * size), min(high, (cell + 1) * size, record.size)
            )
            cells.setdefault(cell, []).append(block)
    for move in moves:
        for cell in range(move.low // size, (move.high - 1) // size + 1):
            for block in cells[cell]:
                if block.low < move.high and move.low < block.high:
                    block.moves.append(move)
    return [block for blocks in cells.values() for block in blocks]


def _reaches_end(move: Move) -> bool:
    start, stop, _ = move.placed.region
    return move.high == move.placed.offset + (stop - start) * move.stored.dtype.itemsize
