"""Ranks reading for each other: what every rank needs, and what only one node's disk has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from engines.errors import CheckpointError, RankMismatch
from engines.ranks.team import Exchange, Team
from engines.reader.plan import Block
from engines.reader.source import Source
from engines.reader.transfer import Transfer, verify
from engines.storage.memory import allocate

_BLOCKS_A_ROUND = 8

Able = Callable[[int, Sequence[int]], Sequence[int]]
"""On rank 0: given a saving rank and some of this job's, those that can read what it wrote."""


class _Cell(NamedTuple):
    """A stretch of a file that no block crosses."""

    saver: int
    file: int
    number: int


class _Need(NamedTuple):
    cell: _Cell
    low: int
    high: int


class _Needs(NamedTuple):
    cells: list[_Need]


class _Read(NamedTuple):
    reader: int
    cell: _Cell
    low: int
    high: int


class SharedReads:
    """One reading of `blocks` by all ranks together. Making it holds `exchange`, and `run` is collective.

    With `share`, blocks that every rank needs are read by one, even if all could read them.
    """

    def __init__(
        self,
        team: Team,
        exchange: Exchange,
        source: Source,
        blocks: Sequence[Block],
        *,
        cell_size: int,
        share: bool,
        able: Able,
    ) -> None:
        self._team, self._source, self._cell_size, self._share, self._able = (
            team,
            source,
            cell_size,
            share,
            able,
        )
        self._cells: dict[_Cell, list[Block]] = {}
        for block in blocks:
            self._cells.setdefault(_Cell(block.rank, block.file, block.low // cell_size), []).append(block)
        needs = _Needs([_Need(cell, own[0].low, own[-1].high) for cell, own in self._cells.items()])
        self._schedule = exchange.agree(needs, self._plan, list[_Read])

    def _plan(self, needs: list[_Needs]) -> list[_Read]:
        wanted: dict[_Cell, list[tuple[int, int, int]]] = {}
        for rank, own in enumerate(needs):
            for cell, low, high in own.cells:
                wanted.setdefault(cell, []).append((rank, low, high))
        schedule: list[_Read] = []
        able: dict[int, Sequence[int]] = {}
        for cell, askers in sorted(wanted.items()):
            ranks, lows, highs = zip(*askers, strict=True)
            if (self._share and len(ranks) == len(needs)) or len(self._able(cell.saver, ranks)) < len(ranks):
                if cell.saver not in able:
                    able[cell.saver] = self._able(cell.saver, range(len(needs)))
                reader = able[cell.saver][len(schedule) % len(able[cell.saver])]
                schedule.append(_Read(reader, cell, min(lows), max(highs)))
        return schedule

    def run(self, transfer: Transfer) -> None:
        """Raises only after its last broadcast, so that no rank is left waiting."""
        schedule, errors = self._schedule, list[Exception]()
        buffers = [allocate(self._cell_size) for _ in schedule[:_BLOCKS_A_ROUND]]
        for first in range(0, len(schedule), _BLOCKS_A_ROUND):
            batch = list(zip(schedule[first : first + _BLOCKS_A_ROUND], buffers, strict=False))
            self._round(transfer, batch, errors)
        if errors:
            raise errors[0]
        transfer.run([block for own in self._cells.values() for block in own])

    def _round(
        self, transfer: Transfer, batch: list[tuple[_Read, memoryview]], errors: list[Exception]
    ) -> None:
        def read(item: tuple[_Read, memoryview]) -> None:
            (_, (saver, file, _), low, high), buffer = item
            transfer.read(Block(saver, file, self._source.table(saver).files[file], low, high), buffer)

        def place(item: tuple[_Read, memoryview]) -> None:
            (_, cell, low, _), buffer = item
            for block in self._cells.pop(cell, ()):
                data = buffer[block.low - low : block.high - low]
                # Checked again here: the reader may have failed, and sent whatever its buffer held.
                folder = self._source.table(cell.saver).path.rpartition("/")[0]
                verify(block, data, f"{folder}/{block.record.name}")
                transfer.place(block, data)

        try:
            if not errors:
                transfer.each(read, [(job, buffer) for job, buffer in batch if job.reader == self._team.rank])
        except Exception as error:
            errors.append(error)
        self._broadcast([(job.reader, buffer[: job.high - job.low]) for job, buffer in batch])
        try:
            if not errors:
                transfer.each(place, batch)
        except Exception as error:
            errors.append(error)

    def _broadcast(self, batch: list[tuple[int, memoryview]]) -> None:
        group = self._team.channel.group if self._team.channel else None
        if group is None:
            raise CheckpointError("This load needs the process group, which has been destroyed.")
        hosts = [torch.frombuffer(buffer, dtype=torch.uint8) for _, buffer in batch]
        on_host = "gloo" in str(dist.get_backend_config(group))
        device = torch.device("cpu") if on_host else torch.accelerator.current_accelerator()
        wires = [host.to(device) for host in hosts]
        try:
            works = [
                dist.broadcast(wire, group=group, group_src=reader, async_op=True)
                for wire, (reader, _) in zip(wires, batch, strict=True)
            ]
            for work, host, wire in zip(works, hosts, wires, strict=True):
                work.wait()
                host.copy_(wire)
        except RuntimeError as error:
            raise RankMismatch(
                f"A rank was lost while the ranks read a checkpoint together: {error}"
            ) from error
