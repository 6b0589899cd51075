"""Ranks reading for each other: what every rank needs, and what only one node's disk has.

Parcels are broadcast in rounds of a fixed size. Each rank reads its own ahead of their rounds, so a larger
world has more reads in flight. A receiver verifies every block on the host before it reaches a tensor.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist

from engines.errors import CheckpointError, RankMismatch
from engines.ranks.team import Exchange, Team
from engines.reader.plan import Block
from engines.reader.schedule import Able, Cell, Parcel, Span, needs_of, parcels
from engines.reader.source import SavedFiles
from engines.reader.transfer import Transfer, verify
from engines.runtime.workers import Workers
from engines.staging.devices import Copies, HostBuffer, SideStreams

LOADING = "a load"
"""The purpose of all of a load's exchanges, so that a rank's error meets whichever the others are at."""
_PARCELS_A_ROUND = 8


class Offer(NamedTuple):
    """Rank 0's block size, by which all must cut files whatever their machine, and what it needs."""

    block_size: int
    spans: list[Span]

    @classmethod
    def of(cls, blocks: Sequence[Block], block_size: int) -> Offer:
        return cls(block_size, _spans(_by_cell(blocks, block_size)))


def _by_cell(blocks: Sequence[Block], cell_size: int) -> dict[Cell, list[Block]]:
    cells: dict[Cell, list[Block]] = {}
    for block in blocks:
        cells.setdefault((block.rank, block.file, block.low // cell_size), []).append(block)
    return cells


def _spans(cells: dict[Cell, list[Block]]) -> list[Span]:
    return [Span(cut[0].rank, cut[0].file, cut[0].low, cut[-1].high) for cut in cells.values()]


class SharedReads:
    """One reading of `blocks` by all ranks together. Making it holds `exchange`, and `run` is collective.

    With `share`, blocks that every rank needs are read by one, even if all could read them.
    """

    def __init__(
        self,
        team: Team,
        exchange: Exchange,
        source: SavedFiles,
        blocks: Sequence[Block],
        *,
        offer: Offer,
        share: bool,
        able: Able,
    ) -> None:
        cell_size, listed = offer
        self._team, self._source, self._cell_size = team, source, cell_size
        self._cells = _by_cell(blocks, cell_size)
        self._parcels = exchange.agree(
            needs_of(_spans(self._cells), listed, reachable=set(source.reachable), cell_size=cell_size),
            lambda needs: parcels(needs, listed, share=share, able=able, cell_size=cell_size),
            list[Parcel],
        )

    def run(self, transfer: Transfer) -> None:
        """Raises only after its last broadcast, so that no rank is left waiting."""
        if self._parcels:
            rounds = _Rounds(self._team, self._source, transfer, self._cells, self._cell_size)
            try:
                rounds.run(self._parcels)
            finally:
                rounds.close()
        transfer.run([block for own in self._cells.values() for block in own])


@dataclass
class _Load:
    """A parcel on its way through this rank."""

    parcel: Parcel
    buffer: HostBuffer
    reads: list[Future[object]] = field(default_factory=list)
    blocks: list[tuple[Block, memoryview]] = field(default_factory=list)
    """Those of this rank that it brings, each with its bytes."""
    copies: list[Copies] = field(default_factory=list)

    def spans(self) -> Iterator[tuple[Span, memoryview]]:
        starts = itertools.accumulate((span.room for span in self.parcel.spans), initial=0)
        for span, start in zip(self.parcel.spans, starts, strict=False):
            yield span, self.buffer.view[start : start + span.room]

    def tensor(self) -> torch.Tensor:
        size = sum(span.room for span in self.parcel.spans)
        return torch.frombuffer(self.buffer.view[:size], dtype=torch.uint8)

    def settle(self) -> None:
        for copies in self.copies:
            copies.wait()


class _Rounds:
    """The threads and buffers of the broadcasts. It takes the blocks that they bring out of `cells`."""

    def __init__(
        self,
        team: Team,
        source: SavedFiles,
        transfer: Transfer,
        cells: dict[Cell, list[Block]],
        cell_size: int,
    ) -> None:
        group = team.transport.group if team.transport else None
        if group is None:
            raise CheckpointError("This load needs the process group, which has been destroyed.")
        self._group, self._rank, self._source, self._transfer = group, team.rank, source, transfer
        self._cells, self._cell_size = cells, cell_size
        accelerator = None
        if "gloo" not in str(dist.get_backend_config(group)):
            accelerator = torch.accelerator.current_accelerator()
        self._device = accelerator and torch.device(
            accelerator.type, torch.accelerator.current_device_index()
        )
        self._streams = SideStreams([self._device] if self._device else [])
        self._readers = Workers(transfer.threads, "read")
        self._buffers: list[HostBuffer] = []
        self._done: deque[_Load] = deque()
        self._errors: list[BaseException] = []

    def run(self, schedule: list[Parcel]) -> None:
        unread = deque(parcel for parcel in schedule if parcel.reader == self._rank)
        ahead: deque[_Load] = deque()
        for first in range(0, len(schedule), _PARCELS_A_ROUND):
            while unread and len(ahead) < max(_PARCELS_A_ROUND, self._readers.count):
                ahead.append(self._start_reading(unread.popleft()))
            loads = [
                ahead.popleft() if parcel.reader == self._rank else self._load(parcel)
                for parcel in schedule[first : first + _PARCELS_A_ROUND]
            ]
            for load in loads:
                self._errors.extend(filter(None, (read.exception() for read in load.reads)))
                self._claim_blocks(load)
            try:
                self._broadcast(loads)
            except RuntimeError as error:
                raise RankMismatch(
                    f"A rank was lost while the ranks read a checkpoint together: {error}"
                ) from error
            self._done.extend(loads)
            try:
                self._transfer.each(self._place, [] if self._errors else loads)
            except Exception as error:
                self._errors.append(error)
        if self._errors:
            raise self._errors[0]

    def close(self) -> None:
        self._readers.shutdown()
        for load in self._done:
            load.settle()
        for buffer in self._buffers:
            buffer.close()

    def _load(self, parcel: Parcel) -> _Load:
        if self._done:
            self._done[0].settle()
            return _Load(parcel, self._done.popleft().buffer)
        self._buffers.append(buffer := HostBuffer(self._cell_size))
        self._streams.pin(buffer)
        self._transfer.pin(buffer)
        return _Load(parcel, buffer)

    def _start_reading(self, parcel: Parcel) -> _Load:
        def read(span: Span, buffer: memoryview) -> object:
            record = self._source.table(span.saver).files[span.file]
            return self._transfer.read(Block(span.saver, span.file, record, span.low, span.high), buffer)

        load = self._load(parcel)
        if not self._errors:
            load.reads = [self._readers.submit(read, span, buffer) for span, buffer in load.spans()]
        return load

    def _claim_blocks(self, load: _Load) -> None:
        for span, buffer in load.spans():
            cell, left = span.cell(self._cell_size), []
            for block in self._cells.get(cell, ()):
                if span.low <= block.low and block.high <= span.high:
                    load.blocks.append((block, buffer[block.low - span.low : block.high - span.low]))
                else:  # The span is what another rank cannot reach, and this one can.
                    left.append(block)
            self._cells[cell] = left

    def _place(self, load: _Load) -> None:
        for block, data in load.blocks:
            if load.parcel.reader != self._rank:  # It may have failed, and sent whatever its buffer held.
                folder = self._source.table(block.rank).path.rpartition("/")[0]
                verify(block, data, f"{folder}/{block.record.name}")
            load.copies.append(self._transfer.place(block, data))

    def _broadcast(self, loads: list[_Load]) -> None:
        hosts = [load.tensor() for load in loads]
        if self._device is None:
            self._send(loads, hosts)
            return
        queued = self._streams.cuda
        with self._streams.use():
            wires = [torch.empty_like(host, device=self._device) for host in hosts]
            for load, host, wire in zip(loads, hosts, wires, strict=True):
                if load.parcel.reader == self._rank:
                    wire.copy_(host, non_blocking=queued)
            self._send(loads, wires)
            for load, host, wire in zip(loads, hosts, wires, strict=True):
                if load.parcel.reader != self._rank and load.blocks:
                    host.copy_(wire, non_blocking=queued)

    def _send(self, loads: list[_Load], tensors: list[torch.Tensor]) -> None:
        works = [
            dist.broadcast(tensor, group=self._group, group_src=load.parcel.reader, async_op=True)
            for load, tensor in zip(loads, tensors, strict=True)
        ]
        for work in works:
            work.wait()
