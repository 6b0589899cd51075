"""A node's work in the rounds. It runs on threads of the node's lowest rank, which yield to training."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from engines.catalog.lease import check_lease
from engines.commit.spec import FolderGroup
from engines.errors import CheckpointError
from engines.runtime.control import Control, Failure
from engines.runtime.waiting import polls
from engines.runtime.workers import Workers
from engines.tiers.replicas.folders import list_with_replicas, remove_replicas
from engines.tiers.replicas.link import Link, forget_link
from engines.tiers.replicas.placement import Holding, Move, restoring_moves, ring_moves
from engines.tiers.replicas.rounds import RoundReports, Status
from engines.tiers.replicas.stored import find_damage, ranks_of
from engines.tiers.replicas.transfer import Receiver, send_part

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]

log = logging.getLogger("engines")
_NOTE_SECONDS = 0.25
_CLOSE_SECONDS = 5.0
_HOLDINGS = TypeAdapter(list[list[Holding]])


class Node:
    """Its jobs run one after another, so a disk that hangs piles up neither threads nor memory."""

    def __init__(
        self,
        store: Store,
        tier: FolderGroup,
        nodes: Sequence[int],
        *,
        copies: int,
        timeout: float,
        on_done: Callable[[], object],
    ) -> None:
        self._store, self._tier, self._job, self._rank = (
            store,
            tier.directory,
            tier.job or "",
            tier.coordinator,
        )
        self._nodes, self._copies, self._timeout, self._on_done = nodes, copies, timeout, on_done
        self._jobs = Workers(1, "replicas", background=True)
        self._directions = Workers(2, "replicas", background=True)
        self._links: dict[tuple[int, int], Link] = {}
        self._receiver = Receiver(self._tier, self._job)
        self._failures = self._worked_on = 0
        self._tried: dict[str, bool] = {}
        """The names of the links that have keys in the store, each with whether this is its sending end."""
        self.round = 0
        """The last that it has joined."""
        self._control = Control()
        self._noted, self._noted_at = 0, 0.0

    def join(self, status: Status, folder: str | None, keep: Collection[str]) -> None:
        """`folder` has this node's part of a new save. Without one, it restores an earlier save's copies."""
        self.round, self._control, self._noted = status.round, Control(), 0
        self._jobs.submit(self._take_part, status, folder, keep, self._control)

    def follow(self, status: Status) -> None:
        """Show that the work gets on, or stop it if its round is over."""
        if status.copying is None or status.round != self.round:
            self._control.abandon(Failure(self._rank, "the round is over"))
        elif self._noted != self._control.progress and time.monotonic() - self._noted_at > _NOTE_SECONDS:
            self._noted, self._noted_at = self._control.progress, time.monotonic()
            RoundReports(self._store, self.round).note_progress()

    def prune(self, keep: Collection[str]) -> None:
        self._jobs.submit(self._prune, keep)

    def close(self) -> None:
        self._control.abandon(Failure(self._rank, "its job is ending"))
        closed: Future[None] = self._jobs.submit(self._close_links)
        with contextlib.suppress(TimeoutError):
            closed.result(_CLOSE_SECONDS)
        for workers in (self._jobs, self._directions):
            workers.shutdown(wait=closed.done())

    def _take_part(self, status: Status, folder: str | None, keep: Collection[str], control: Control) -> None:
        reports, save = RoundReports(self._store, status.round), str(status.copying)

        def move_all(moves: list[Move], _: int) -> None:
            try:
                for move in moves:
                    self._move(move, save, control)
            except Exception as error:
                control.abandon(Failure.of(error, self._rank, self._tier.path()))
                raise

        try:
            if status.failures != self._failures:
                self._clear_up()
            self._failures, self._worked_on = status.failures, status.round
            control.check()
            check_lease(self._tier, self._job)
            remove_replicas(self._tier, keep)
            if folder is None:
                moves = restoring_moves(self._nodes, self._holdings(save, reports, control), self._copies)
            else:
                moves = ring_moves(self._nodes, self._rank, self._copies, folder)
            sends = [move for move in moves if move.sender == self._rank]
            self._directions.each(move_all, [sends, [move for move in moves if move.receiver == self._rank]])
            reports.post_end(self._rank, None)
        except Exception as error:
            # Before the links go, or the peers would be first, and blame those.
            with contextlib.suppress(RuntimeError):
                reports.post_end(self._rank, Failure.of(error, self._rank, self._tier.path()))
            self._close_links()
        self._on_done()

    def _move(self, move: Move, save: str, control: Control) -> None:
        pair, sending = (move.sender, move.receiver), move.sender == self._rank
        if pair not in self._links:
            name = f"link/{self._failures}/{move.sender}-{move.receiver}"
            self._tried[name] = sending
            self._links[pair] = Link(
                self._store, name, sending=sending, timeout=self._timeout, control=control
            )
        if sending:
            send_part(self._links[pair], self._tier.child(move.folder), save, move.ranks, control)
        else:
            self._receiver.receive_part(self._links[pair], save, move.sender, control)

    def _holdings(self, save: str, reports: RoundReports, control: Control) -> list[Holding]:
        """Of all nodes. Each reads its copies whole, since a load verifies only what it needs."""
        own = []
        for entry in list_with_replicas(self._tier):
            for rank in ranks_of(entry) if entry.id == save else ():
                if problem := find_damage(entry.folder, save, rank, control):
                    log.warning("%s It is being copied anew from another node.", problem)
                own.append(Holding(self._rank, rank, entry.name, valid=problem is None))
        reports.post("holdings", own)
        for _ in polls(0.002, max(0.05, len(self._nodes) / 500)):
            control.check()
            if len(posted := reports.posted("holdings")) == len(self._nodes):
                break
        return [holding for held in _HOLDINGS.validate_python(posted) for holding in held]

    def _prune(self, keep: Collection[str]) -> None:
        try:
            check_lease(self._tier, self._job)
            remove_replicas(self._tier, keep)
        except (OSError, CheckpointError) as error:
            log.warning("Could not remove old replicas from %s: %s", self._tier.path(), error)

    def _clear_up(self) -> None:
        """After a failed round. With a peer that stays full, each save would leave more keys in the store."""
        self._close_links()
        while self._tried:
            name, sending = self._tried.popitem()
            forget_link(self._store, name, sending=sending)
        RoundReports(self._store, self._worked_on).clear()  # This node may have reported after its end.

    def _close_links(self) -> None:
        while self._links:
            self._links.popitem()[1].close()
