"""Stand-ins for the other ranks of a large job: what each would tell the coordinator, worked out once.

Running the real planner for every one of 4,096 ranks would take minutes. It is run for each rank that writes
replicated data and for one of every other kind. The rest say what their kind does, but for their regions.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from engines.bench.harness.settings import BenchError
from engines.bench.suites.large_model import Layout
from engines.format import names, table
from engines.format.checksums import SUM_SIZE, chunk_size_for, digest
from engines.format.documents import dump
from engines.ranks.team import Team
from engines.saving.planner import Planner, per_rank_members
from engines.staging import partition
from engines.state.capture import Capture

TIMEOUT = 600.0


class _Unanswered(Exception):
    """The coordinator has not dealt the shares out yet."""


class _Follower(Team):
    """Notes what a rank sends."""

    def __init__(self, rank: int, size: int, share: bytes | None) -> None:
        self.rank, self.size, self._share = rank, size, share
        self.sent: list[bytes] = []

    def agree(self, purpose: str, timeout: float, work: Callable[[], Any], decide: Any = None) -> Any:
        self.sent.append(dump(work()))

    def deal(self, purpose: str, timeout: float, work: Callable[[], Any], decide: Any) -> Any:
        self.sent.append(dump(work()))
        if self._share is None:
            raise _Unanswered
        return json.loads(self._share)

    def distinct(self, purpose: str, timeout: float, value: Any) -> tuple[list[Any], list[int]]:
        self.sent.append(dump(value))
        return [], []


class Coordinator(Team):
    """Rank 0's side. It decodes and encodes every message as it would for the store, which is left out."""

    def __init__(self, size: int, exchanges: Sequence[Sequence[bytes]]) -> None:
        """Each exchange has the messages of ranks 1 and up."""
        self.size, self._exchanges = size, iter(exchanges)
        self.dealt: list[bytes] = []

    def agree(self, purpose: str, timeout: float, work: Callable[[], Any], decide: Any = None) -> Any:
        values = [json.loads(message) for message in self._receive(work())]
        return json.loads(dump(decide(values) if decide else None))

    def deal(self, purpose: str, timeout: float, work: Callable[[], Any], decide: Any) -> Any:
        self.dealt = list(map(dump, decide([json.loads(message) for message in self._receive(work())])))
        return json.loads(self.dealt[0])

    def distinct(self, purpose: str, timeout: float, value: Any) -> tuple[list[Any], list[int]]:
        # Real ranks send digests first. A bytes object keeps its hash, which serves the same end.
        order: dict[bytes, int] = {}
        which = [order.setdefault(message, len(order)) for message in self._receive(value)]
        return [json.loads(message) for message in order], which

    def _receive(self, own: Any) -> list[bytes]:
        others = next(self._exchanges, None)
        if others is None:
            raise _Unanswered
        return [dump(own), *others]


def plan(team: Team, state: Any) -> tuple[Planner, Capture]:
    """What a first save does to plan."""
    planner, capture = Planner(team, TIMEOUT, incremental=False, defers=False), Capture(state, rank=team.rank)
    planner.look(capture)
    planner.replan(capture, range(team.size))
    planner.gather_tree(capture)
    return planner, capture


class Crowd:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._shares = layout, list[bytes]()
        self._samples = [self._sample(rank) for rank in range(layout.world)]
        first = Coordinator(layout.world, self._exchanges())
        with contextlib.suppress(_Unanswered):
            plan(first, layout.state(0))
        self._shares = first.dealt
        self.exchanges = self._exchanges()

    def piece_table(self, rank: int, save: str) -> tuple[bytes, int]:
        """A rank's real table, with zeros for checksums, and the size of its data."""
        follower = _Follower(rank, self._layout.world, self._shares[rank])
        planner, capture = plan(follower, self._layout.state(rank))
        specs, records = [layout.spec for layout in planner.layouts(capture)], []
        for spec in specs:
            name, chunk = names.data_file(save, rank, spec.slot, "safetensors"), chunk_size_for(spec.size)
            records.append(
                table.encode_file(spec, name, spec.size, chunk, bytes(SUM_SIZE * -(-spec.size // chunk)))
            )
        return table.encode(records, per_rank_members(capture)), sum(spec.size for spec in specs)

    def _sample(self, rank: int) -> tuple[Hashable, list[bytes]]:
        """The rank's kind, and its regions as held and as written."""
        *weights, step = self._layout.sample(rank)
        held, written = (partition.describe([*weights, own]) for own in (step, step._replace(regions=())))
        alone = self._layout.place(rank) < partition._MANY_WRITERS
        return rank if alone else digest(dump([held[0], written[0]])), [dump(held[1]), dump(written[1])]

    def _exchanges(self) -> list[list[bytes]]:
        examples: dict[Hashable, tuple[list[bytes], list[bytes]]] = {}
        messages = []
        for rank, (kind, regions) in list(enumerate(self._samples))[1:]:
            if kind not in examples:
                follower = _Follower(rank, self._layout.world, self._shares[rank] if self._shares else None)
                with contextlib.suppress(_Unanswered):
                    plan(follower, self._layout.state(rank))
                examples[kind] = follower.sent, regions
                if kind != rank and not set(regions if self._shares else regions[:1]) <= set(follower.sent):
                    raise BenchError(f"The simulation's shortcut does not match the planner on rank {rank}.")
            sent, theirs = examples[kind]
            own = dict(zip(theirs, regions, strict=True))
            messages.append([own.get(message, message) for message in sent])
        return [list(exchange) for exchange in zip(*messages, strict=True)]
