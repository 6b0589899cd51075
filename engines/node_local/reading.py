"""Loading a save of which some rank cannot see all. It gets the manifest, tables and blocks from others."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from engines.errors import CorruptCheckpoint
from engines.format.manifest import Part
from engines.ranks.errors import name_ranks
from engines.ranks.team import Exchange, Team, distinct
from engines.reader.plan import Block, Reads
from engines.reader.session import SharedSession
from engines.reader.shared_reads import LOADING, Offer
from engines.reader.source import SavedFiles, read_manifest
from engines.reader.transfer import ReadOptions
from engines.storage.location import Location


class _Savers(NamedTuple):
    """Ranks of the job that saved."""

    ranks: list[int]


class _Document(NamedTuple):
    """A manifest or a piece table. Latin-1 carries any bytes through JSON, also damaged ones."""

    text: str = ""
    path: str = ""
    part: Part | None = None


class _Documents(NamedTuple):
    documents: list[_Document]


class NodeLocalSession(SharedSession):
    """Making it is collective, and so is each method but `close`.

    `parts` has, for some folders by their paths, the only saving ranks whose files are to be read there.
    """

    def __init__(
        self,
        team: Team,
        folders: Sequence[Location],
        save: str | None,
        options: ReadOptions,
        *,
        share: bool,
        parts: Mapping[str, Collection[int]],
    ) -> None:
        source = SavedFiles(folders, save) if folders else None
        if source is not None:
            source.restrict(parts)
        reaches = team.gather(LOADING, _Savers(source.reachable if source else []))
        different, self._reach_of = distinct(reaches)
        self._reaches = [set(reach.ranks) for reach in different]
        has = [bool(reach.ranks) for reach in reaches]
        sender = team.on_rank_zero(LOADING, lambda: -1 if all(has) else has.index(True), int)
        if sender >= 0:
            own = _Document()
            if source is not None and team.rank == sender:
                own = _Document(read_manifest(source.folders[0]).decode("latin-1"), source.path)
            sent = team.agree(LOADING, own, lambda documents: documents[sender], _Document)
            source = source or SavedFiles([], sent=(sent.text.encode("latin-1"), sent.path))
        assert source is not None
        # Damage may have shown only when the manifests were read whole.
        if team.rank == 0 and (lacking := set(range(source.summary.world_size)).difference(*self._reaches)):
            message = f"{source.path} is not whole: no valid manifest names {name_ranks(sorted(lacking))}."
            raise CorruptCheckpoint(message, source.path)
        super().__init__(team, source, options, share=share)
        self.transfer.block_size = team.agree(LOADING, self.transfer.block_size, lambda sizes: sizes[0], int)

    def offer(self, reads: Reads) -> None:
        """Planning is collective here, so rank 0 cannot do it ahead of the others."""

    def arrange(self, blocks: list[Block], exchange: Exchange) -> Callable[[], None]:
        own = Offer.of([] if self._team.rank else blocks, self.transfer.block_size)
        self.accept(self._team.agree(LOADING, own, lambda offers: offers[0], Offer))
        return super().arrange(blocks, exchange)

    def _able(self, saver: int, ranks: Sequence[int]) -> Sequence[int]:
        return [rank for rank in ranks if saver in self._reaches[self._reach_of[rank]]]

    def fetch_tables(self, savers: Collection[int]) -> None:
        team, source = self._team, self.source
        asked = team.gather(LOADING, _Savers([saver for saver in savers if not source.has_table(saver)]))

        def assign(_: object) -> list[_Savers]:
            duties = [_Savers([]) for _ in asked]
            for saver in sorted({saver for own in asked for saver in own.ranks}):
                able = self._able(saver, range(team.size))
                duties[able[saver % len(able)]].ranks.append(saver)
            return duties

        def hand_out(sent: list[_Documents]) -> list[_Documents]:
            tables = {table.part.rank: table for own in sent for table in own.documents if table.part}
            return [_Documents([tables[saver] for saver in own.ranks]) for own in asked]

        with team.exchange(LOADING) as exchange:
            duty = exchange.deal(None, assign, _Savers)
        with team.exchange(LOADING) as exchange:
            read = map(source.read_table, duty.ranks)
            own = _Documents([_Document(data.decode("latin-1"), path, part) for data, part, path in read])
            received = exchange.deal(own, hand_out, _Documents)
        for text, path, part in received.documents:
            if part is not None:
                source.add_table(text.encode("latin-1"), part, path)
        super().fetch_tables(savers)

    def _on_any_rank(self, flag: bool) -> bool:
        return self._team.agree(LOADING, flag, any, bool)

    def _read_now(self, reads: Reads) -> None:
        with self._team.exchange(LOADING) as exchange:
            read = self.arrange(self.plan(reads), exchange)
        read()
