"""One save's life, from its hand-over to the engine to its outcome."""

from __future__ import annotations

import contextlib
import enum
import logging
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engines.commit.spec import Commit
from engines.commit.ticket import Ticket
from engines.commit.transaction import Transaction
from engines.engine import Engine
from engines.errors import SaveFailed
from engines.format import names
from engines.node_local.confirmation import Confirmation
from engines.ranks.status import SaveStatus
from engines.ranks.watchdog import Watchdog
from engines.runtime import exit
from engines.runtime.control import Abandoned, Failure
from engines.runtime.outcome import Outcome
from engines.staging.snapshot import CheckedSnapshot
from engines.state.fence import Fence
from engines.tiers.copy import TierCopy
from engines.tiers.replicas.replicator import Replication

log = logging.getLogger("engines")
_CAUSE_SECONDS = 0.3
_STUCK_SECONDS = 3.0

_running: weakref.WeakKeyDictionary[SaveRun, None] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_running.clear)


class Phase(enum.Enum):
    WRITING = enum.auto()
    """The engine reads the snapshot, writes it and commits."""
    CONFIRMING = enum.auto()
    """On node-local disks: this node has committed, and waits for the others."""
    FINISHING = enum.auto()
    """The result is known, and the engine and `on_commit` are told."""
    ENDED = enum.auto()
    STUCK = enum.auto()
    """It has ended as a failure, with its thread still inside the engine."""


@dataclass(frozen=True)
class Work:
    """What a save needs only while it runs. A handle that is kept must not keep these."""

    engine: Engine
    snapshot: CheckedSnapshot
    ticket: Ticket
    fences: Sequence[Fence]
    first: list[Callable[[], None]]
    """To call before the engine. Each is then dropped, since it holds the state's tensors."""
    on_end: Callable[[Commit | None], object]
    """Told of the commit, or of none if the checkpoint is not known to be whole."""
    on_commit: Callable[[], object] | None
    job_is_ending: Callable[[], bool]


class SaveRun:
    """`execute` runs on the save's own thread, and the other methods on those that wait for it."""

    def __init__(
        self,
        ticket: Ticket,
        snapshot: CheckedSnapshot,
        copy: TierCopy | None,
        status: SaveStatus,
        started: float,
        replication: Replication | None = None,
    ) -> None:
        self.step, self.copy, self.replication = ticket.summary.step, copy, replication
        self.directory, self.shared_by_all = ticket.site.directory.path(), ticket.site.shared_by_all
        self._path, self._what = (
            ticket.folder.path(),
            "a checkpoint" if self.step is None else f"step {self.step}",
        )
        self._rank, self._timeout, self._control = ticket.rank, ticket.timeout, ticket.control
        self._status, self._started = status, started
        self._confirmation = None if self.shared_by_all else Confirmation(status, ticket.rank, ticket.timeout)
        self._thread: threading.Thread | None = None
        self.phase = Phase.WRITING
        self.outcome = Outcome(f"Saving {self._what}")
        self.released, self.staged = snapshot.released, snapshot.staged
        self.stall, self.bytes_written = 0.0, 0
        self.duration: float | None = None
        _running[self] = None

    @property
    def path(self) -> str:
        return self.copy.path if self.copy and self.copy.persisted else self._path

    @property
    def on_own_thread(self) -> bool:
        """As in `on_commit`, which must not wait for the save that it is part of."""
        return threading.current_thread() is self._thread

    def await_end(self) -> None:
        if not self.on_own_thread:
            self.outcome.block()

    def await_release(self) -> None:
        """In `save()`, under an asynchronous engine."""
        self.await_reads(self.released)
        self.stall = time.perf_counter() - self._started

    def await_copy(self) -> None:
        """At a fence."""
        if not self.staged.is_set():
            started = time.perf_counter()
            self.await_reads(self.staged)
            self.stall += time.perf_counter() - started

    def await_reads(self, until: threading.Event) -> None:
        """Live tensors are being read, so Ctrl-C takes effect only after that. A second one gives up."""
        if exit.is_over():  # Nothing else will wait for this save.
            until = self.outcome.ended
        try:
            self.outcome.block(until=until)
        except (KeyboardInterrupt, SystemExit):
            try:
                self.outcome.block(until=until)
            except (KeyboardInterrupt, SystemExit):
                self._control.abandon(Failure(self._rank, "it was interrupted", self.path))
            raise

    def execute(self, work: Work) -> None:
        self._thread, error, commit = threading.current_thread(), None, None
        with contextlib.ExitStack() as watched:
            watched.callback(work.snapshot.guard.close)
            watched.callback(self._status.leave)
            try:
                watched.enter_context(self._watchdog(work))
                commit = self._write(work)
            except BaseException as cause:
                error = self._fail(work.ticket, cause)
            self._enter(Phase.FINISHING)
            work.on_end(commit)
            if self.replication is not None:
                self.replication.offer(committed=commit is not None, spare=work.ticket.spare)
            if commit is None and self.copy is not None:
                self.copy.skip()
            try:
                work.engine.ended(self.copy if commit else None)
            except Exception as cause:
                error = error or Failure.of(cause, self._rank, self.path).error(self._what)
        if self.phase is not Phase.STUCK:
            error = error or self._announce(work)
        self._thread = None
        self._end(Phase.ENDED, error)
        work.snapshot.end()
        for fence in work.fences:
            fence.release(self.await_copy)

    def _write(self, work: Work) -> Commit | None:
        ticket = work.ticket
        while work.first:
            work.first.pop(0)()
        work.snapshot.begin()
        commit = work.engine.write(work.snapshot, ticket)
        if not isinstance(commit, Commit) or commit.id != ticket.id:
            raise SaveFailed("the engine's write() did not return the result of its transaction's commit()")
        work.snapshot.check_read()
        work.snapshot.end()
        self.bytes_written = commit.bytes_written
        elsewhere = ticket.coordinates and ticket.folder.remote and not self._control.begun
        if elsewhere and not ticket.folder.exists(names.MANIFEST):
            raise SaveFailed("it was written to storage that only the engine's own process can see")
        # A writer that could not reach the board has gone by files, and has not heard of a verdict.
        if failure := self._status.decide(None).failure:
            self._control.begun = True
            raise Abandoned(failure)
        if self._confirmation is None:
            return commit
        self._status.leave()
        self._enter(Phase.CONFIRMING)
        return commit if self._confirmation.wait(self._control, self.path, work.job_is_ending) else None

    def _fail(self, ticket: Ticket, cause: BaseException) -> SaveFailed:
        failure = Failure.of(cause, self._rank, self.path)
        self._status.decide(failure)
        if not self._control.begun:  # The engine never got as far as its transaction, or its writer died.
            with contextlib.suppress(Exception):  # The save must end, whatever else does.
                failure = Transaction(ticket).abort(failure)
        deadline = time.monotonic() + _CAUSE_SECONDS
        while failure.inferred and time.monotonic() < deadline:
            failure = self._status.failure(inferred=False) or failure
            time.sleep(0.01)
        error = failure.error(self._what)
        error.__cause__ = cause.__cause__ if isinstance(cause, Abandoned) else cause
        _forget_frames(cause)
        return error

    def _announce(self, work: Work) -> SaveFailed | None:
        self.duration = time.perf_counter() - self._started
        if not work.engine.asynchronous:
            self.stall = self.duration
        log.log(
            logging.INFO if self._rank == 0 else logging.DEBUG,
            "Saved %s to %s: stall %.3f s, duration %.3f s, %d bytes from rank %d",
            *(self._what, self.path, self.stall, self.duration, self.bytes_written, self._rank),
        )
        try:
            if work.on_commit is not None and self._rank == 0:
                work.on_commit()
        except BaseException as cause:
            message = f"{self.path} is committed, but on_commit raised {type(cause).__name__}: {cause}"
            error = SaveFailed(message, 0, self.path)
            error.__cause__ = cause
            return error
        return None

    def _watchdog(self, work: Work) -> Watchdog:
        def on_stuck(failure: Failure) -> None:
            verdict, error = self._status.verdict(), None
            plain = self.phase is Phase.WRITING and self.shared_by_all and self.copy is None
            if plain and verdict is not None and verdict.failure is None:
                log.warning("%s is committed, but storage has stopped answering since.", self.path)
                self._thread = threading.current_thread()
                error = self._announce(work)
            else:
                error = failure.error(self._what)
            self._status.leave()
            self._end(Phase.STUCK, error)

        def stalled() -> Failure:
            who = "another node" if self.phase is Phase.CONFIRMING else "its writer"
            cause = f"{who} made no progress for {self._timeout:g} s (checkpoint.timeout)"
            return Failure(self._rank, cause, self.path)

        def on_progress() -> None:
            if self._confirmation is not None and self.phase is Phase.WRITING:
                self._confirmation.note_progress()

        return Watchdog(
            self._control,
            self._status,
            timeout=self._timeout,
            stalled=stalled,
            grace=_STUCK_SECONDS,
            on_stuck=on_stuck,
            on_progress=on_progress,
        )

    def _enter(self, phase: Phase) -> None:
        if self.phase is not Phase.STUCK:
            self.phase = phase

    def _end(self, phase: Phase, error: SaveFailed | None) -> None:
        self._enter(phase)
        self.outcome.end(error)
        self.staged.set()
        self.released.set()
        _running.pop(self, None)


def await_saves_in(directory: str) -> None:
    """Wait for this process's saves there, whichever checkpointer made them. They may have no file yet."""
    for run in _all_running():
        if run.directory == directory:
            run.await_end()


def await_all_copies() -> None:
    """Before a load: no save of any checkpointer may still be reading live tensors."""
    for run in _all_running():
        run.await_copy()


def in_on_commit() -> bool:
    """Whether this is a save's own thread, where one rank alone runs the user's code."""
    return any(run.on_own_thread for run in _all_running())


def _all_running() -> list[SaveRun]:
    return [run for reference in _running.keyrefs() if (run := reference())]


def _forget_frames(error: BaseException | None) -> None:
    """An error that is kept must not keep the save's tensors and buffers through its traceback."""
    for _ in range(10):
        if error is not None:
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__ or error.__context__
