"""The foreground of a save: capture the state, agree with the other ranks, and hand it to the engine."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from engines.catalog.control import Control
from engines.catalog.retention import Retention
from engines.catalog.ticket import Commit, Ticket
from engines.config import CheckpointConfig
from engines.errors import CheckpointError
from engines.gc_pause import gc_paused
from engines.ranks.status import Notices
from engines.ranks.team import Team
from engines.runtime import exit
from engines.saving.choice import EngineChoice
from engines.saving.destination import Claim
from engines.saving.frozen import FrozenWeights
from engines.saving.handle import SaveHandle
from engines.saving.planner import Planner, per_rank_members
from engines.saving.queue import InFlight
from engines.saving.request import Request
from engines.saving.tickets import Order, issue
from engines.staging.snapshot import Snapshot
from engines.state.capture import Capture
from engines.state.sharded import Sharded
from engines.storage.location import Location
from engines.storage.resolve import resolve

_savers: dict[Saver, None] = {}
os.register_at_fork(after_in_child=_savers.clear)


def await_all_copies() -> None:
    """Before a load: no save of any checkpointer may still be reading live tensors."""
    for saver in tuple(_savers):
        saver._in_flight.await_copies()


class Saver:
    """Without a `directory`, each request names a folder of its own."""

    def __init__(
        self, config: CheckpointConfig, directory: Location | None, find_team: Callable[[], Team]
    ) -> None:
        self._config, self._directory, self._find_team = config, directory, find_team
        self.choice = EngineChoice(config)
        self.frozen = FrozenWeights() if config.trainable_only else None
        self.damaged: set[str] = set()
        """Saves that loads have found damaged, and that the claim has not been told of yet."""
        self._team: Team | None = None
        self._claim: Claim | None = None
        self._planner: Planner | None = None
        self._in_flight = InFlight(self.choice, config.timeout)
        self.base: Commit | None = None
        """The last checkpoint that was saved or loaded."""
        self._saved = False
        self.closed = False
        self._closing_lock = threading.RLock()
        self._turn = threading.RLock()
        """Threads share one plan, which must not change between its making and its use."""
        self._pid = os.getpid()
        _savers[self] = None
        exit.at_exit(self._at_exit)

    @property
    def team(self) -> Team:
        """Collective the first time. Not settled before, so that the process group may be started later."""
        if self.closed or os.getpid() != self._pid:
            raise CheckpointError(
                "This Checkpointer is closed, or belongs to another process. Make a new one."
            )
        if self._team is None:
            team = self._find_team()
            self.choice.agree(team)
            self._team = team
        return self._team

    def places(self, folder: Location | None = None) -> list[tuple[Location, Retention]]:
        """Where saves go and loads look, fastest first, and what is kept there."""
        if self._directory is None:
            return [(folder, Retention())] if folder else []
        config, best = self._config, self._config.keep_best
        rules = (best.metric, best.mode == "max", best.count) if best else ()
        tier = self.choice.engine.tier()
        return [
            *([(resolve(tier.path), Retention(tier.keep_last))] if tier else []),
            (self._directory, Retention(config.keep_last, config.keep_every, *rules)),
        ]

    def save(self, request: Request) -> SaveHandle:
        team = self.team
        with self._turn:
            return self._save(request, team)

    def _save(self, request: Request, team: Team) -> SaveHandle:
        config, in_flight = self._config, self._in_flight
        in_flight.drain(self.choice.engine.max_in_flight - 1)
        with gc_paused(), in_flight.replicas.proposing(self.choice.engine):
            capture, claim, planner, agreed, omitted = self._agree(request, proposing=True)
            claim.next_sequence = max(claim.next_sequence, request.follows + 1)
            layouts = planner.layouts(capture)
            order = Order(
                request.step,
                self.choice.name,
                dict(request.metrics or {}),
                request.partial,
                planner.tensor_bytes,
                [layout.spec for layout in layouts],
                per_rank_members(capture),
                self._body(claim, lambda: planner.body(capture, request.notes or {}, omitted)),
            )
            ticket = issue(
                claim, order, team.rank, team.size, config.timeout, self.base if config.incremental else None
            )
            ticket.agreed = agreed
            in_flight.replicas.attach(ticket, team)
            leaves = capture.tensors | capture.private
            snapshot = Snapshot(layouts, leaves, ticket.control, capture.before_copy)
            fenced = leaves.values() if snapshot.deferred else ()
            fences = {leaf.fence for leaf in fenced if isinstance(leaf, Sharded) and leaf.fence}
        if not ticket.site.whole:
            claim.unsound.add(ticket.id)
        handle = in_flight.launch(
            request,
            ticket,
            snapshot,
            fences=list(fences),
            notices=Notices(team, ticket.id),
            on_end=self._ended,
        )
        if self.choice.engine.asynchronous:
            handle._await_whole(snapshot.released)
            handle.stall = time.perf_counter() - request.started
        else:
            handle._await_whole(handle._ended)
            handle.wait()
        return handle

    def inherit(self, step: int) -> None:
        """Collective, after a resume: have a step that only the tier holds persisted."""
        places = self.places()
        if len(places) == 1 or self._claim is not None:
            return

        def claim() -> Claim:
            self._claim = Claim(self.team, self._config, places, leased=True)
            return self._claim

        (tier, _), (directory, _) = places
        if replica := self._in_flight.replicas.inherit(self.team, tier, directory, step, self.damaged, claim):
            self.choice.engine.ended(replica)

    def prepare(self, request: Request) -> None:
        with self._turn:
            self.drain()
            capture, _, planner, _, _ = self._agree(request, proposing=False)
            snapshot = Snapshot(planner.layouts(capture), capture.tensors | capture.private, Control())
            snapshot.end()
            self._in_flight.warm(snapshot)

    def _agree(self, request: Request, *, proposing: bool) -> tuple[Capture, Claim, Planner, Any, list[Any]]:
        """In the steady state this is one exchange, of a few flags."""
        team, config, engine = self.team, self._config, self.choice.engine
        purpose = f"save(step={request.step})" if proposing else "prepare()"
        mode = config.snapshot if engine.asynchronous else "eager"
        planner = self._planner = self._planner or Planner(
            team, config.timeout, incremental=config.incremental, defers=mode != "eager"
        )
        captures: list[Capture] = []

        def capture() -> None:
            self._in_flight.raise_unreported()
            request.check()
            captures.append(Capture(request.state, snapshot=mode, rank=team.rank))

        def report() -> Any:
            if not captures:
                capture()
            unclaimed = self._claim is None or not self._claim.held or request.folder is not None
            metrics = None if team.rank else request.metrics
            return unclaimed, *planner.look(captures[0]), metrics, engine.propose() if proposing else None

        def decide(reports: list[Any]) -> Any:
            *flags, metrics, proposals = zip(*reports, strict=True)
            return *map(any, flags), metrics[0], engine.decide(list(proposals)) if proposing else None

        omitted = []
        if self.frozen is not None:
            team.agree(purpose, config.timeout, capture)
            omitted = self.frozen.omit(captures[0], team, config.timeout)
        # All take rank 0's metrics, or nodes with disks of their own would each keep another best.
        unclaimed, replan, news, request.metrics, agreed = team.agree(purpose, config.timeout, report, decide)
        if unclaimed or self._claim is None:
            self._release()
            self._claim = Claim(team, config, self.places(request.folder), leased=request.folder is None)
        self._claim.note_damage(self.damaged)
        self.damaged = set()
        if replan:
            planner.replan(captures[0], self._claim.domains)
        if replan or news:
            planner.gather_tree(captures[0])
        return captures[0], self._claim, planner, agreed, omitted

    def _body(self, claim: Claim, build: Callable[[], bytes]) -> bytes:
        """Rank 0 makes the manifest's body. On node-local disks every node's coordinator needs it."""
        team = self.team
        if all(site.whole for site in claim.sites):
            return build() if team.rank == 0 else b""
        coordinates = any(site.coordinator == team.rank for site in claim.sites)

        def hand_out(wanted: list[bool]) -> list[str]:
            text = build().decode()
            return [text if wants else "" for wants in wanted]

        text: str = team.deal("a save (the manifest)", self._config.timeout, lambda: coordinates, hand_out)
        return text.encode()

    def _ended(self, ticket: Ticket, commit: Commit | None) -> None:
        if commit is not None:
            self.base, self._saved = commit, True
            if self._claim is not None:
                self._claim.unsound.discard(ticket.id)

    def drain(self) -> None:
        """Wait for all saves, and leave their errors for a later call to raise."""
        self._in_flight.drain()

    def await_path(self, path: str) -> None:
        self._in_flight.await_path(path)

    def wait(self) -> None:
        self.drain()
        self._in_flight.raise_unreported()

    def close(self) -> None:
        """Finish all saves and give everything back. Raises a failure that nobody has been told of."""
        if os.getpid() == self._pid:
            self._shut_down()
            exit.not_at_exit(self._at_exit)
            self._in_flight.raise_unreported()

    def close_during(self, error: BaseException | None) -> None:
        """Close at the end of a `with` block, without masking the exception that is leaving it."""
        try:
            self.close()
        except CheckpointError as failure:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                raise
            error.add_note(f"Also: {failure}")

    def close_unwatched(self) -> None:
        """The Checkpointer was dropped. A failure is kept for the exit, where it sets the status."""

        def close() -> None:
            self._shut_down()
            if not self._in_flight.has_news:
                exit.not_at_exit(self._at_exit)

        if os.getpid() == self._pid and not self.closed:
            # Not here: a collection can happen on any thread, also on one that this would wait for.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=close, name="zero-ckpt-close", daemon=True).start()

    def _at_exit(self, final: bool) -> None:
        """Until the exit is `final`, other threads and exit handlers may still save."""
        if final:
            self.close()
            return
        with self._closing_lock:
            self._finish()
        self._in_flight.raise_unreported()

    def _finish(self) -> None:
        if not self.closed:
            self._in_flight.flush()
        if self._team is not None:
            self._team.linger()

    def _shut_down(self) -> None:
        with self._closing_lock:
            if self.closed:
                return
            self._finish()
            self.closed = True
            del _savers[self]
            self._in_flight.close()
            self._release()

    def _release(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.close(prune=self._saved)
