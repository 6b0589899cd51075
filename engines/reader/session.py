"""Reading one checkpoint, alone or together with the other ranks."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch

from engines.errors import printable
from engines.format.documents import damaged
from engines.ranks.team import Team
from engines.reader.plan import Block, Reads, Wanted
from engines.reader.relay import Relay
from engines.reader.source import Source
from engines.reader.transfer import LOCAL_BLOCK, Transfer
from engines.state.restore import LoadContext, LoadPlan
from engines.state.stored import Decoder, Stored

T = TypeVar("T")


class Session:
    """Each method but `close` is collective, and an error on one rank is raised on all."""

    def __init__(self, source: Source, team: Team, timeout: float, relay: Relay | None = None) -> None:
        self.source, self._team, self._timeout, self._relay = source, team, timeout, relay
        self.transfer = Transfer(source)
        # Ranks that relay must cut files alike, whatever kind of storage each has.
        self._block_size = LOCAL_BLOCK if relay else self.transfer.block_size

    def close(self) -> None:
        self.transfer.close()

    def together(self, step: str, work: Callable[[], T]) -> T:
        """Run `work` on each rank, and go on only if it succeeded on all."""
        results: list[T] = []
        self._team.agree(f"a load ({step})", self._timeout, lambda: results.append(work()))
        return results[0]

    def fetch_tables(self, savers: Collection[int]) -> None:
        if self._relay is not None:
            self._relay.fetch_tables(savers)
        self.together("piece tables", lambda: self.transfer.each(self.source.table, sorted(savers)))

    def plan(self, reads: Reads) -> list[Block]:
        wanted = self.together("planning", lambda: Wanted(self.source, reads))
        self.fetch_tables(wanted.ranks)

        def check() -> list[Block]:
            blocks = wanted.blocks(self._block_size)
            self.transfer.check_files(blocks)
            return blocks

        return self.together("checking files", check)

    def read(self, blocks: list[Block]) -> None:
        def work() -> None:
            self.transfer.aim(blocks)
            self.transfer.run(blocks)

        if self._relay is None:
            self.together("reading", work)
            return
        failure: Exception | None = None
        try:
            self.transfer.aim(blocks)
            self._relay.run(self.transfer, blocks, self._block_size)
        except Exception as error:
            failure = error

        def report() -> None:
            if failure is not None:
                raise failure

        self.together("reading", report)

    def decode(
        self, build: Callable[[Callable[[Any], Any]], T], per_rank: Callable[[Callable[[int], Any]], Any]
    ) -> T:
        """Call `build` with a function that decodes nodes of the tree.

        `per_rank` makes the value of a `PerRank` node, given a function that decodes a saving rank's share.
        """
        source, shared = self.source, self.source.tensors | self.source.omitted
        values: dict[tuple[str, int | None], torch.Tensor] = {}
        wanted: list[Stored] = []

        def share(name: str, saver: int) -> Any:
            table = source.table(saver)
            # A rank's own tree has no PerRank in it, so one there is damage.
            decoder = Decoder(table.path, table.tensors, dict[str, Any]().__getitem__, values, wanted)
            return decoder.decode(table.values.get(name))

        def shares(name: str) -> Any:
            if name in seen:  # A small file could stand for a huge state that way.
                raise damaged(source.path, f"it has the PerRank entry {printable(name)} twice")
            seen.add(name)
            return per_rank(lambda saver: share(name, saver))

        seen: set[str] = set()
        decoder = Decoder(source.path, shared, shares, values, wanted)
        results: list[T] = []

        def attempt() -> bool:
            seen.clear()
            results.append(build(decoder.decode))
            return bool(wanted)

        if self._team.agree("a load (decoding)", self._timeout, attempt, any):
            # Codecs need their tensors' values. Those are read first, into memory of their own.
            context = LoadContext(LoadPlan())
            fetched = self.together(
                "decoding", lambda: {(s.name, s.owner): context.fetch(_plain(s)) for s in wanted}
            )
            self.read(self.plan(context.plan.reads))
            values.update(fetched)
            self.together("decoding", attempt)
        return results.pop()


def _plain(stored: Stored) -> Stored:
    return Stored(stored.name, stored.shape, stored.dtype, stored.span, stored.owner, stored.omitted)
