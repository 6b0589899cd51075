"""Stand-ins for the other ranks of a large job: what each would tell the coordinator, worked out once.

Running the real planner for every one of 4,096 ranks would take minutes. It is run for each rank that writes
replicated data and for one of every other kind. The rest say what their kind does, but for their regions.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

from pydantic import ValidationError

from engines.bench.harness.settings import BenchError
from engines.bench.suites.large_model import JobLayout
from engines.format import names, table
from engines.format.checksums import SUM_SIZE, chunk_size_for, digest
from engines.format.documents import dump
from engines.ranks.team import Team
from engines.ranks.transport import Decide, Envelope, Transport
from engines.saving.planner import HeldRegions, Planner, SavePlan, WrittenRegions
from engines.staging import partition
from engines.state.capture import Capture

TIMEOUT = 600.0


class _Unanswered(Exception):
    """The other ranks have not got this far yet."""


class _Follower(Transport):
    """Notes what a rank sends, and gives it the coordinator's answers as far as there are any.

    After those it answers `null`, which stops the rank with a `ValidationError` if it needed more.
    """

    def __init__(self, rank: int, size: int, answers: Sequence[Sequence[bytes]]) -> None:
        self.rank, self.size, self._answers = rank, size, iter(answers)
        self.sent: list[bytes] = []

    def exchange(self, sent: Envelope, decide: Decide, timeout: float) -> Envelope:
        self.sent.append(sent.message)
        answers = next(self._answers, None)
        return sent._replace(message=answers[self.rank] if answers else dump(None))


class Coordinator(Transport):
    """Rank 0's side. It decodes and encodes every message as it would for the store, which is left out."""

    def __init__(self, size: int, exchanges: Sequence[Sequence[bytes]]) -> None:
        """Each exchange has the messages of ranks 1 and up."""
        self.rank, self.size, self._exchanges = 0, size, exchanges
        self.answers: list[list[bytes]] = []

    def exchange(self, sent: Envelope, decide: Decide, timeout: float) -> Envelope:
        if len(self.answers) == len(self._exchanges):
            raise _Unanswered
        self.answers.append(decide([sent.message, *self._exchanges[len(self.answers)]]))
        return sent._replace(message=self.answers[-1][0])


def plan(transport: Transport, state: Any) -> tuple[Planner, SavePlan]:
    """What a first save does to plan."""
    planner = Planner(Team(TIMEOUT, transport), domain=str(transport.rank), incremental=False, defers=False)
    capture = Capture(state, rank=transport.rank)
    return planner, planner.plan(capture, planner.judge([planner.look(capture)]), notes={}, omitted=[])


class Crowd:
    def __init__(self, layout: JobLayout) -> None:
        self._layout, self._answers = layout, list[list[bytes]]()
        self._samples = [self._sample(rank) for rank in range(layout.world)]
        while True:  # Each round gets the ranks past one more exchange whose answer they need.
            self.exchanges = self._exchanges()
            coordinator = Coordinator(layout.world, self.exchanges)
            self._answers = coordinator.answers
            with contextlib.suppress(_Unanswered):
                plan(coordinator, layout.state(0))
                break
        for rank, (kind, regions) in list(enumerate(self._samples))[1:]:
            if not set(regions) <= {exchange[rank - 1] for exchange in self.exchanges} and kind != rank:
                raise BenchError(f"The simulation's shortcut does not match the planner on rank {rank}.")

    def piece_table(self, rank: int, save: str) -> tuple[bytes, int]:
        """A rank's real table, with zeros for checksums, and the size of its data."""
        _, planned = plan(_Follower(rank, self._layout.world, self._answers), self._layout.state(rank))
        specs, records = [layout.spec for layout in planned.layouts], []
        for spec in specs:
            name, chunk = names.data_file(save, rank, spec.slot, "safetensors"), chunk_size_for(spec.size)
            records.append(
                table.encode_file(spec, name, spec.size, chunk, bytes(SUM_SIZE * -(-spec.size // chunk)))
            )
        return table.encode(records, planned.per_rank), sum(spec.size for spec in specs)

    def _sample(self, rank: int) -> tuple[Hashable, list[bytes]]:
        """The rank's kind, and the messages with its regions as held and as written."""
        *weights, step = self._layout.sample(rank)
        held_pattern, held = partition.describe([*weights, step])
        written_pattern, written = partition.describe([*weights, step._replace(regions=())])
        alone = self._layout.place(rank) < partition.MANY_WRITERS
        kind = rank if alone else digest(dump([held_pattern, written_pattern]))
        return kind, [dump(HeldRegions(held, str(rank))), dump(WrittenRegions(written))]

    def _exchanges(self) -> list[list[bytes]]:
        examples: dict[Hashable, tuple[list[bytes], list[bytes]]] = {}
        messages = []
        for rank, (kind, regions) in list(enumerate(self._samples))[1:]:
            if kind not in examples:
                follower = _Follower(rank, self._layout.world, self._answers)
                with contextlib.suppress(ValidationError):
                    plan(follower, self._layout.state(rank))
                examples[kind] = follower.sent, regions
            sent, theirs = examples[kind]
            own = dict(zip(theirs, regions, strict=True))
            messages.append([own.get(message, message) for message in sent])
        return [list(exchange) for exchange in zip(*messages, strict=True)]
