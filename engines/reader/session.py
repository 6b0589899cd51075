"""Reading one checkpoint, alone or together with the other ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch

from engines.errors import CheckpointError, printable
from engines.format.documents import damaged
from engines.ranks.team import Exchange, Team
from engines.reader.plan import Block, Reads, Wanted
from engines.reader.shared_reads import Offer, SharedReads
from engines.reader.source import SavedFiles
from engines.reader.transfer import ReadOptions, Transfer
from engines.state.restore import LoadContext, LoadPlan
from engines.state.stored import Decoder, Met, Stored

T = TypeVar("T")


class Session:
    """Reads by itself, from folders that hold all of the checkpoint."""

    def __init__(self, source: SavedFiles, options: ReadOptions) -> None:
        self.source, self.transfer = source, Transfer(source, options)
        self._offer = Offer(self.transfer.block_size, [])
        self.met = Met()

    def close(self) -> None:
        self.transfer.close()

    def fetch_tables(self, savers: Collection[int]) -> None:
        self.transfer.each(self.source.table, sorted(savers))

    def plan(self, reads: Reads) -> list[Block]:
        """Also checks their files, so that one that is missing shows before anything is overwritten."""
        wanted = Wanted(self.source, reads)
        self.fetch_tables(wanted.ranks)
        blocks = wanted.blocks(self.transfer.block_size)
        self.transfer.check_files(blocks)
        return blocks

    def read(self, blocks: list[Block]) -> None:
        self.transfer.aim(blocks)
        self.transfer.run(blocks)

    def offer(self, reads: Reads) -> Offer | None:
        """What rank 0 must tell the others before they plan `reads`, if anything."""
        return None

    def accept(self, offer: Offer) -> None:
        self.transfer.block_size, self._offer = offer.block_size, offer

    def arrange(self, blocks: list[Block], exchange: Exchange) -> Callable[[], None]:
        """In the ranks' last exchange before they overwrite anything: the call that reads `blocks`."""
        return lambda: self.read(blocks)

    def _on_any_rank(self, flag: bool) -> bool:
        return flag

    def _read_now(self, reads: Reads) -> None:
        self.read(self.plan(reads))

    def decode(
        self,
        build: Callable[[Callable[[Any], Any]], T],
        per_rank: Callable[[Callable[[int], Any]], Any],
        own: Mapping[str, Stored] | None = None,
    ) -> T:
        """Call `build` with a function that decodes nodes of the tree.

        `per_rank` makes the value of a `PerRank` node, given a function that decodes a saving rank's share.
        `own` are one rank's versions of tensors, to take the place of the manifest's.
        """
        source, shared = self.source, {**self.source.tensors, **self.source.omitted, **(own or {})}
        values: dict[tuple[str, int | None], torch.Tensor] = {}
        wanted: list[Stored] = []

        def share(name: str, saver: int) -> Any:
            table = source.table(saver)
            # A rank's own tree has no PerRank in it, so one there is damage.
            decoder = Decoder(
                table.path, table.tensors, dict[str, Any]().__getitem__, values, wanted, self.met
            )
            return decoder.decode(table.values.get(name))

        def shares(name: str) -> Any:
            if name in seen:  # A small file could stand for a huge state that way.
                raise damaged(source.path, f"it has the PerRank entry {printable(name)} twice")
            seen.add(name)
            return per_rank(lambda saver: share(name, saver))

        seen: set[str] = set()
        decoder = Decoder(source.path, shared, shares, values, wanted, self.met)
        decoded = build(decoder.decode)
        if not self._on_any_rank(bool(wanted)):
            return decoded
        # Codecs need their tensors' values. Those are read first, into memory of their own.
        context = LoadContext(LoadPlan())
        fetched = {(stored.name, stored.owner): context.fetch(_plain(stored)) for stored in wanted}
        self._read_now(context.plan.reads)
        values.update(fetched)
        seen.clear()
        return build(decoder.decode)


class SharedSession(Session):
    """With `share`, one rank reads what all need and sends it on."""

    def __init__(self, team: Team, source: SavedFiles, options: ReadOptions, *, share: bool) -> None:
        super().__init__(source, options)
        self._team, self._share = team, share
        self._offered: tuple[Reads, list[Block]] | None = None

    def plan(self, reads: Reads) -> list[Block]:
        if self._offered is not None and self._offered[0] is reads:
            return self._offered[1]
        return super().plan(reads)

    def offer(self, reads: Reads) -> Offer | None:
        if self._team.rank:
            return None
        # Its next plan raises the same. By then a state that does not fit has been refused as such.
        with contextlib.suppress(CheckpointError):
            blocks = self.plan(reads)
            self._offered = reads, blocks
            return Offer.of(blocks, self.transfer.block_size)
        return Offer(self.transfer.block_size, [])

    def arrange(self, blocks: list[Block], exchange: Exchange) -> Callable[[], None]:
        self.transfer.aim(blocks)
        shared = SharedReads(
            self._team,
            exchange,
            self.source,
            blocks,
            offer=self._offer,
            share=self._share,
            able=self._able,
        )
        return lambda: shared.run(self.transfer)

    def _able(self, saver: int, ranks: Sequence[int]) -> Sequence[int]:
        return ranks


def _plain(stored: Stored) -> Stored:
    return Stored(stored.name, stored.shape, stored.dtype, stored.span, stored.owner, stored.omitted)
