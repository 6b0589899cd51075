"""Which rank reads what for the others. What each rank must tell rank 0 does not grow with the world.

Files are cut into *cells* of one block's size. What all ranks need is among what rank 0 needs, so rank 0
lists its cells, and the others answer with a bit for each. The cells to share are then packed into *parcels*
of a block's size, so that the many small files of a large job take no more broadcasts than a few large ones.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from engines.runtime.memory import round_up
from engines.storage.direct import BLOCK

Able = Callable[[int, Sequence[int]], Sequence[int]]
"""On rank 0: given a saving rank and some of this job's, those that can read what it wrote."""
Cell = tuple[int, int, int]


class Span(NamedTuple):
    """Bytes `low` to `high` of a file, within one cell."""

    saver: int
    file: int
    low: int
    high: int

    @property
    def room(self) -> int:
        """In a parcel, where each span starts on a page for direct I/O."""
        return round_up(self.high - self.low, BLOCK)

    def cell(self, cell_size: int) -> Cell:
        return self.saver, self.file, self.low // cell_size

    def joined(self, other: Span) -> Span:
        return self._replace(low=min(self.low, other.low), high=max(self.high, other.high))


class Needs(NamedTuple):
    """A rank's answer to rank 0's list. A set of that list's items is a hexadecimal bit mask."""

    needed: str
    out_of_reach: str
    others: list[Span]
    """What it needs beyond rank 0's span in the same cell, and what it cannot reach in other cells."""


class Parcel(NamedTuple):
    reader: int
    spans: list[Span]


def needs_of(
    own: Iterable[Span], listed: Sequence[Span], *, reachable: Collection[int], cell_size: int
) -> Needs:
    places = {span.cell(cell_size): index for index, span in enumerate(listed)}
    needed, out_of_reach, others = ["0"] * len(listed), ["0"] * len(listed), []
    for span in own:
        index = places.get(span.cell(cell_size))
        if index is not None:
            needed[index], out_of_reach[index] = "1", "0" if span.saver in reachable else "1"
            if span.joined(listed[index]) != listed[index]:
                others.append(span)
        elif span.saver not in reachable:
            others.append(span)
    return Needs(needed=_mask(needed), out_of_reach=_mask(out_of_reach), others=others)


def parcels(
    needs: Sequence[Needs], listed: Sequence[Span], *, share: bool, able: Able, cell_size: int
) -> list[Parcel]:
    """What some rank cannot reach, and with `share` also what every rank needs."""
    mask = functools.reduce(operator.and_, {int(own.needed, 16) for own in needs}) if share else 0
    mask = functools.reduce(operator.or_, {int(own.out_of_reach, 16) for own in needs}, mask)
    bits = f"{mask:b}"[::-1]
    chosen = {span.cell(cell_size): span for span, bit in zip(listed, bits, strict=False) if bit == "1"}
    unshared = {span.cell(cell_size) for span in listed} - chosen.keys()
    for span in (span for own in needs for span in own.others):
        if (cell := span.cell(cell_size)) not in unshared:
            chosen[cell] = chosen.get(cell, span).joined(span)

    readers = functools.cache(lambda saver: able(saver, range(len(needs))))
    packed: list[Parcel] = []
    left = 0
    for span in sorted(chosen.values()):
        if span.room > left or not able(span.saver, [packed[-1].reader]):
            packed.append(Parcel(readers(span.saver)[len(packed) % len(readers(span.saver))], []))
            left = cell_size
        packed[-1].spans.append(span)
        left -= span.room
    return packed


def _mask(bits: list[str]) -> str:
    return f"{int(''.join(reversed(bits)) or '0', 2):x}"
