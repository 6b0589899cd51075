"""The saves that have been handed to an engine: waiting for them, raising what failed, and ending it all."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future

from engines.runtime.control import Control
from engines.runtime.outcome import Outcome
from engines.runtime.workers import Workers
from engines.saving.choice import EngineChoice
from engines.saving.run import Phase, SaveRun, Work
from engines.staging.snapshot import CheckedSnapshot, Snapshot


class SaveQueue:
    """Keeps a save until it has ended and its failure, if any, has been raised."""

    def __init__(self, choice: EngineChoice) -> None:
        self._choice = choice
        self._runs: list[SaveRun] = []
        self._failed: list[Outcome] = []
        self._threads: Workers | None = None
        self._warming: Future[None] | None = None
        self.flushing = False
        self._flush_error: Exception | None = None

    @property
    def has_unreported(self) -> bool:
        return self._flush_error is not None or any(outcome.unreported for outcome in self._outcomes())

    @property
    def idle(self) -> bool:
        """Whether a new save would have nothing to wait for."""
        warming = self._warming
        return (warming is None or warming.done()) and all(
            r.outcome.ended.is_set() for r in tuple(self._runs)
        )

    def warm(self, snapshot: Snapshot, then: Callable[[], None]) -> None:
        """In the background. `drain` waits for both the engine and `then`."""
        engine = self._choice.engine

        def prepare() -> None:
            try:
                engine.prepare(snapshot)
            finally:
                then()

        self._warming = self.start_threads().submit(prepare)

    def start_threads(self) -> Workers:
        self._threads = self._threads or Workers(self._choice.engine.max_in_flight, "save")
        return self._threads

    def turn(self, snapshot: CheckedSnapshot, control: Control) -> Callable[[], None]:
        """For the next save: a function that blocks until the one before it has ended."""
        earlier = [run.outcome.ended for run in self._runs[-1:]]

        def await_turn() -> None:
            snapshot.check_read()
            while not all(ended.wait(0.05) for ended in earlier):
                control.advance()

        return await_turn

    def launch(self, run: SaveRun, work: Work) -> None:
        for fence in work.fences:
            fence.hold(run.await_copy)
        self._runs.append(run)
        self.start_threads().submit(run.execute, work)

    def await_path(self, path: str) -> None:
        for run in tuple(self._runs):
            if run.path == path:
                run.await_end()

    def await_step(self, step: int) -> None:
        for run in tuple(self._runs):
            if run.step == step:
                run.await_end()

    def drain(self, leave: int = 0) -> None:
        """Wait until no more than `leave` saves are in flight. Their errors stay for `raise_unreported`."""
        if self._warming is not None:
            # What went wrong there will go wrong again in the save, which reports it on every rank.
            self._warming.exception()
            self._warming = None
        for run in self._runs[: -leave or None]:
            run.await_end()
        ended = [run for run in tuple(self._runs) if run.outcome.ended.is_set()]
        if any(run.phase is Phase.STUCK for run in ended):
            if self.flushing:
                return  # `close` leaves the engine, and needs no other.
            self._leave_engine()
            self._choice.restart()
        for run in ended:
            with contextlib.suppress(ValueError):  # In place, since other threads may add and drain too.
                self._runs.remove(run)
                if run.outcome.unreported:
                    self._failed.append(run.outcome)

    def raise_unreported(self) -> None:
        for outcome in self._outcomes():
            outcome.raise_unreported()
        self._failed = [outcome for outcome in self._failed if outcome.unreported]

    def raise_flush_error(self) -> None:
        error, self._flush_error = self._flush_error, None
        if error is not None:
            raise error

    def flush(self) -> None:
        """Finish the saves and the engine's own work. An error stays for `raise_flush_error`."""
        self.flushing = True
        try:
            self.drain()
            self._choice.engine.flush()
        except Exception as error:
            self._flush_error = error
        finally:
            self.flushing = False

    def close(self) -> None:
        """After `flush`: give back the threads and the engine."""
        if any(run.phase is Phase.STUCK for run in self._runs):
            self._leave_engine()
            return
        if self._threads is not None:
            self._threads.shutdown()
        self._choice.engine.close()

    def _outcomes(self) -> list[Outcome]:
        return [*self._failed, *(run.outcome for run in tuple(self._runs))]

    def _leave_engine(self) -> None:
        """It has a stuck thread in it, and is closed if that ever comes out."""
        engine, threads, self._threads = self._choice.engine, self._threads, None

        def close_when_free() -> None:
            if threads is not None:
                threads.shutdown()
            engine.close()

        threading.Thread(target=close_when_free, name="zero-ckpt-close", daemon=True).start()
