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
from engines.checkpointer import exit
from engines.checkpointer.choice import EngineChoice
from engines.checkpointer.claim import Claim
from engines.checkpointer.flight import Flight
from engines.checkpointer.frozen import FrozenWeights
from engines.checkpointer.handle import SaveHandle
from engines.checkpointer.notices import Notices
from engines.checkpointer.planner import Planner, per_rank_members
from engines.checkpointer.replicas import Replicas
from engines.checkpointer.request import Request
from engines.checkpointer.tickets import Order, issue
from engines.config import CheckpointConfig
from engines.errors import CheckpointError
from engines.gc_pause import gc_paused
from engines.staging.snapshot import Snapshot
from engines.state.capture import Capture
from engines.state.fence import Fence
from engines.state.sharded import Sharded
from engines.storage.location import Location
from engines.storage.resolve import resolve
from engines.team import Team
from engines.workers import Workers

_savers: dict[Saver, None] = {}
os.register_at_fork(after_in_child=_savers.clear)


def await_all_copies() -> None:
    """Before a load: no save of any checkpointer may still be reading live tensors."""
    for saver in tuple(_savers):
        for handle in tuple(saver._handles):
            handle._fence()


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
        self._threads: Workers | None = None
        self._warming: Any = None
        self._handles: list[SaveHandle] = []
        self._replicas = Replicas(config.timeout)
        self.base: Commit | None = None
        """The last checkpoint that was saved or loaded."""
        self._saved = False
        self._closing = self.closed = False
        self._closing_lock = threading.RLock()
        self._flush_error: Exception | None = None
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
        team, config = self.team, self._config
        self.drain(self.choice.engine.max_in_flight - 1)
        with gc_paused(), self._replicas.proposing(self.choice.engine):
            capture, claim, planner, agreed, omitted = self._agree(request, proposing=True)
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
            self._replicas.attach(ticket, team)
            leaves = capture.tensors | capture.private
            snapshot = Snapshot(layouts, leaves, ticket.control, capture.before_copy)
            fenced = leaves.values() if snapshot.deferred else ()
            fences = {leaf.fence for leaf in fenced if isinstance(leaf, Sharded) and leaf.fence}
        handle = self._launch(request, ticket, snapshot, list(fences))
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
        if replica := self._replicas.inherit(self.team, tier, directory, step, self.damaged, claim):
            self.choice.engine.ended(replica)

    def prepare(self, request: Request) -> None:
        self.drain()
        capture, _, planner, _, _ = self._agree(request, proposing=False)
        snapshot = Snapshot(planner.layouts(capture), capture.tensors | capture.private, Control())
        snapshot.end()
        self._warming = self._workers().submit(self.choice.engine.prepare, snapshot)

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
            self._raise_unreported()
            request.check()
            captures.append(Capture(request.state, snapshot=mode, rank=team.rank))

        def report() -> Any:
            if not captures:
                capture()
            unclaimed = self._claim is None or not self._claim.held or request.folder is not None
            return unclaimed, *planner.look(captures[0]), engine.propose() if proposing else None

        def decide(reports: list[Any]) -> Any:
            *flags, proposals = zip(*reports, strict=True)
            return *map(any, flags), engine.decide(list(proposals)) if proposing else None

        omitted = []
        if self.frozen is not None:
            team.agree(purpose, config.timeout, capture)
            omitted = self.frozen.omit(captures[0], team, config.timeout)
        unclaimed, replan, news, agreed = team.agree(purpose, config.timeout, report, decide)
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

    def _workers(self) -> Workers:
        self._threads = self._threads or Workers(self.choice.engine.max_in_flight, "save")
        return self._threads

    def _launch(
        self, request: Request, ticket: Ticket, snapshot: Snapshot, fences: list[Fence]
    ) -> SaveHandle:
        handle = SaveHandle(request.step, ticket, snapshot, Notices(self.team, ticket.id))
        earlier = self._handles[-1]._ended if self._handles else None
        ticket.await_turn = _before_commit(snapshot, earlier, ticket.control)
        for fence in fences:
            fence.hold(handle._fence)
        flight = Flight(
            self.choice.engine,
            snapshot,
            ticket,
            handle,
            fences,
            request.started,
            request.on_commit,
            self._ended,
            lambda: self._closing,
        )
        if self._claim is not None and not ticket.site.whole:
            self._claim.unsound.add(ticket.id)
        self._handles.append(handle)
        self._workers().submit(flight.run)
        return handle

    def _ended(self, ticket: Ticket, commit: Commit | None) -> None:
        if commit is not None:
            self.base, self._saved = commit, True
            if self._claim is not None:
                self._claim.unsound.discard(ticket.id)

    def drain(self, leave: int = 0) -> None:
        """Wait until no more than `leave` saves are in flight. Their errors stay for `_raise_unreported`."""
        if self._warming is not None:
            # What went wrong there will go wrong again in the save, which reports it on every rank.
            self._warming.exception()
            self._warming = None
        for handle in self._handles[: -leave or None]:
            if handle._runner is not threading.current_thread():
                handle._await(handle._ended.wait)
        if any(handle._stuck for handle in self._handles) and not self._closing:
            self._abandon_engine()
            self.choice.restart()
        self._handles = [
            h for h in self._handles if not h._ended.is_set() or h._stuck or (h._error and not h._reported)
        ]

    def _abandon_engine(self) -> None:
        engine, threads, self._threads = self.choice.engine, self._threads, None
        for handle in self._handles:
            handle._stuck = False

        def close_when_free() -> None:
            if threads is not None:
                threads.shutdown()
            engine.close()

        threading.Thread(target=close_when_free, name="zero-ckpt-close", daemon=True).start()

    def _raise_unreported(self) -> None:
        for handle in self._handles:
            if not handle._reported:
                handle._raise_error()
        self._replicas.raise_unreported()
        error, self._flush_error = self._flush_error, None
        if error is not None:
            raise error

    def await_path(self, path: str) -> None:
        for handle in tuple(self._handles):
            if handle.path == path and handle._runner is not threading.current_thread():
                handle._await(handle._ended.wait)

    def wait(self) -> None:
        self.drain()
        self._raise_unreported()

    def close(self) -> None:
        """Finish all saves and give everything back. Raises a failure that nobody has been told of."""
        if os.getpid() == self._pid:
            self._shut_down()
            exit.not_at_exit(self._at_exit)
            self._raise_unreported()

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
            if not self._handles and self._flush_error is None and not self._replicas.failed:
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
        self._raise_unreported()

    def _finish(self) -> None:
        self._closing = True
        try:
            self.drain()
            if not self.closed:
                self.choice.engine.flush()
        except Exception as error:
            self._flush_error = error
        finally:
            self._closing = False
        if self._team is not None:
            self._team.linger()

    def _shut_down(self) -> None:
        with self._closing_lock:
            if self.closed:
                return
            self._finish()
            self.closed = True
            del _savers[self]
            if any(handle._stuck for handle in self._handles):
                self._abandon_engine()
            else:
                if self._threads is not None:
                    self._threads.shutdown()
                self.choice.engine.close()
            self._replicas.close()
            self._release()

    def _release(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.close(prune=self._saved)


def _before_commit(
    snapshot: Snapshot, earlier: threading.Event | None, control: Control
) -> Callable[[], None]:
    def wait() -> None:
        snapshot._check_read()
        while earlier is not None and not earlier.wait(0.05):
            control.advance()

    return wait
