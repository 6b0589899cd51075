"""The saves that have been handed to an engine: waiting for them, raising what failed, and ending it all."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from engines.catalog.control import Control
from engines.catalog.ticket import Commit, Ticket
from engines.ranks.status import Notices
from engines.saving.choice import EngineChoice
from engines.saving.handle import SaveHandle
from engines.saving.request import Request
from engines.saving.run import Flight
from engines.staging.snapshot import Snapshot
from engines.state.fence import Fence
from engines.tiers.manager import Replicas
from engines.workers import Workers


class InFlight:
    """Keeps a save's handle until it has ended and its failure, if any, has been raised."""

    def __init__(self, choice: EngineChoice, timeout: float) -> None:
        self._choice = choice
        self.replicas = Replicas(timeout)
        self._handles: list[SaveHandle] = []
        self._threads: Workers | None = None
        self._warming: Future[None] | None = None
        self._flushing = False
        self._flush_error: Exception | None = None

    @property
    def has_news(self) -> bool:
        """After `flush`: whether `raise_unreported` may have something to raise."""
        return bool(self._handles) or self._flush_error is not None or self.replicas.failed

    def warm(self, snapshot: Snapshot) -> None:
        self._warming = self._workers().submit(self._choice.engine.prepare, snapshot)

    def launch(
        self,
        request: Request,
        ticket: Ticket,
        snapshot: Snapshot,
        *,
        fences: Sequence[Fence],
        notices: Notices,
        on_end: Callable[[Ticket, Commit | None], None],
    ) -> SaveHandle:
        # First, since a Ctrl-C while threads start must not leave a handle that nothing will end.
        workers = self._workers()
        handle = SaveHandle(request.step, ticket, snapshot, notices)
        earlier = self._handles[-1]._ended if self._handles else None
        ticket.await_turn = _before_commit(snapshot, earlier, ticket.control)
        flight = Flight(
            self._choice.engine,
            snapshot,
            ticket,
            handle,
            fences,
            request.started,
            request.on_commit,
            on_end,
            lambda: self._flushing,
        )
        for fence in fences:
            fence.hold(handle._fence)
        self._handles.append(handle)
        workers.submit(flight.run)
        return handle

    def await_copies(self) -> None:
        for handle in tuple(self._handles):
            handle._fence()

    def await_path(self, path: str) -> None:
        _await_ends([handle for handle in tuple(self._handles) if handle.path == path])

    def drain(self, leave: int = 0) -> None:
        """Wait until no more than `leave` saves are in flight. Their errors stay for `raise_unreported`."""
        if self._warming is not None:
            # What went wrong there will go wrong again in the save, which reports it on every rank.
            self._warming.exception()
            self._warming = None
        _await_ends(self._handles[: -leave or None])
        if self._stuck and not self._flushing:
            self._abandon_engine()
            self._choice.restart()
        for handle in tuple(self._handles):
            if handle._ended.is_set() and not handle._stuck and (handle._reported or not handle._error):
                with contextlib.suppress(ValueError):  # In place, since other threads may add and drain too.
                    self._handles.remove(handle)

    def raise_unreported(self) -> None:
        for handle in tuple(self._handles):
            if not handle._reported:
                handle._raise_error()
        self.replicas.raise_unreported()
        error, self._flush_error = self._flush_error, None
        if error is not None:
            raise error

    def flush(self) -> None:
        """Finish the saves and the engine's own work. An error stays for `raise_unreported`."""
        self._flushing = True
        try:
            self.drain()
            self._choice.engine.flush()
        except Exception as error:
            self._flush_error = error
        finally:
            self._flushing = False

    def close(self) -> None:
        """After `flush`: give back the threads and the engine."""
        if self._stuck:
            self._abandon_engine()
        else:
            if self._threads is not None:
                self._threads.shutdown()
            self._choice.engine.close()
        self.replicas.close()

    @property
    def _stuck(self) -> bool:
        return any(handle._stuck for handle in self._handles)

    def _workers(self) -> Workers:
        self._threads = self._threads or Workers(self._choice.engine.max_in_flight, "save")
        return self._threads

    def _abandon_engine(self) -> None:
        engine, threads, self._threads = self._choice.engine, self._threads, None
        for handle in self._handles:
            handle._stuck = False

        def close_when_free() -> None:
            if threads is not None:
                threads.shutdown()
            engine.close()

        threading.Thread(target=close_when_free, name="zero-ckpt-close", daemon=True).start()


def _await_ends(handles: Sequence[SaveHandle]) -> None:
    for handle in handles:
        if handle._runner is not threading.current_thread():  # As from `on_commit`.
            handle._await(handle._ended.wait)


def _before_commit(
    snapshot: Snapshot, earlier: threading.Event | None, control: Control
) -> Callable[[], None]:
    def wait() -> None:
        snapshot._check_read()
        while earlier is not None and not earlier.wait(0.05):
            control.advance()

    return wait
