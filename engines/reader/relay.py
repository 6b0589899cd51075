"""Ranks reading for each other: what only one node's disk has, and what every rank needs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist

from engines.errors import CheckpointError, RankMismatch
from engines.format.manifest import Part
from engines.ranks.team import StoreTeam
from engines.reader.plan import Block
from engines.reader.source import Source
from engines.reader.transfer import Transfer, verify
from engines.storage.memory import allocate

_BLOCKS_A_ROUND = 8
Cell = tuple[int, int, int]


class Relay:
    """Each method is collective."""

    def __init__(self, team: StoreTeam, timeout: float, source: Source, share: bool) -> None:
        """With `share`, blocks that every rank needs are read by one, even if all could read them."""
        self._team, self._timeout, self._source, self._share = team, timeout, source, share
        reach, self._sets = team.distinct("a load (who reaches what)", timeout, source.reachable)
        self._reach = [set(ranks) for ranks in reach]

    def _able(self, saver: int, ranks: Sequence[int]) -> list[int]:
        """On rank 0: those of `ranks` that can read what rank `saver` wrote."""
        return [rank for rank in ranks if saver in self._reach[self._sets[rank]]]

    def fetch_tables(self, savers: Collection[int]) -> None:
        everyone, asked = range(self._team.size), list[list[int]]()

        def assign(lacking: list[list[int]]) -> list[list[int]]:
            asked.extend(lacking)
            duties: list[list[int]] = [[] for _ in everyone]
            for saver in sorted({saver for savers in lacking for saver in savers}):
                able = self._able(saver, everyone)
                duties[able[saver % len(able)]].append(saver)
            return duties

        def read() -> list[Any]:
            return [
                (data.decode("latin-1"), part, path)
                for data, part, path in map(self._source.read_table, duty)
            ]

        def hand_out(tables: list[Any]) -> list[Any]:
            by_saver = {table[1][0]: table for sent in tables for table in sent}
            return [[by_saver[saver] for saver in savers] for savers in asked]

        lacking = [saver for saver in savers if not self._source.has_table(saver)]
        duty = self._team.deal("a load (piece tables)", self._timeout, lambda: lacking, assign)
        received = self._team.deal("a load (piece tables)", self._timeout, read, hand_out)

        def add() -> None:
            for text, part, path in received:
                self._source.add_table(text.encode("latin-1"), Part(*part), path)

        self._team.agree("a load (piece tables)", self._timeout, add)

    def run(self, transfer: Transfer, blocks: Sequence[Block], cell_size: int) -> None:
        """Raises only after its last broadcast, so that no rank is left waiting."""
        cells: dict[Cell, list[Block]] = {}
        for block in blocks:
            cells.setdefault((block.rank, block.file, block.low // cell_size), []).append(block)
        needs = [(*cell, group[0].low, group[-1].high) for cell, group in cells.items()]
        schedule = self._team.agree("a load (shared reads)", self._timeout, lambda: needs, self._schedule)
        errors: list[Exception] = []
        buffers = [allocate(cell_size) for _ in schedule[:_BLOCKS_A_ROUND]]
        for first in range(0, len(schedule), _BLOCKS_A_ROUND):
            batch = list(zip(schedule[first : first + _BLOCKS_A_ROUND], buffers, strict=False))
            self._round(transfer, batch, cells, errors)
        if errors:
            raise errors[0]
        transfer.run([block for group in cells.values() for block in group])

    def _schedule(self, needs: list[list[list[int]]]) -> list[list[int]]:
        wanted: dict[Cell, list[tuple[int, int, int]]] = {}
        for rank, own in enumerate(needs):
            for saver, file, cell, low, high in own:
                wanted.setdefault((saver, file, cell), []).append((rank, low, high))
        schedule: list[list[int]] = []
        able: dict[int, list[int]] = {}
        for (saver, file, cell), askers in sorted(wanted.items()):
            ranks, lows, highs = zip(*askers, strict=True)
            if (self._share and len(ranks) == len(needs)) or len(self._able(saver, ranks)) < len(ranks):
                if saver not in able:
                    able[saver] = self._able(saver, range(len(needs)))
                reader = able[saver][len(schedule) % len(able[saver])]
                schedule.append([reader, saver, file, cell, min(lows), max(highs)])
        return schedule

    def _round(
        self,
        transfer: Transfer,
        batch: list[tuple[list[int], memoryview]],
        cells: dict[Cell, list[Block]],
        errors: list[Exception],
    ) -> None:
        def read(item: tuple[list[int], memoryview]) -> None:
            (_, saver, file, _, low, high), buffer = item
            transfer.read(Block(saver, file, self._source.table(saver).files[file], low, high), buffer)

        def place(item: tuple[list[int], memoryview]) -> None:
            (_, saver, file, cell, low, _), buffer = item
            for block in cells.pop((saver, file, cell), ()):
                data = buffer[block.low - low : block.high - low]
                # Checked again here: the reader may have failed, and sent whatever its buffer held.
                folder = self._source.table(saver).path.rpartition("/")[0]
                verify(block, data, f"{folder}/{block.record.name}")
                transfer.place(block, data)

        try:
            if not errors:
                transfer.each(read, [item for item in batch if item[0][0] == self._team.rank])
        except Exception as error:
            errors.append(error)
        self._broadcast([(job[0], buffer[: job[5] - job[4]]) for job, buffer in batch])
        try:
            if not errors:
                transfer.each(place, batch)
        except Exception as error:
            errors.append(error)

    def _broadcast(self, batch: list[tuple[int, memoryview]]) -> None:
        group = self._team.group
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
