"""One save in flight, as its trainer sees it."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator
from typing import Any

from engines.catalog.control import Failure
from engines.catalog.ticket import Ticket
from engines.errors import SaveFailed
from engines.ranks.status import Notices
from engines.runtime import exit
from engines.staging.snapshot import Snapshot

log = logging.getLogger("engines")
_LOOK_SECONDS = 0.05
_STUCK_SECONDS = 3.0

_in_flight: weakref.WeakValueDictionary[tuple[str, str], SaveHandle] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_in_flight.clear)


def await_saves_in(directory: str) -> None:
    """Wait for this process's saves there, whichever checkpointer made them. They may have no file yet."""
    for reference in _in_flight.valuerefs():
        handle = reference()
        if handle and handle._directory == directory and handle._runner is not threading.current_thread():
            handle._await(handle._ended.wait)


class SaveHandle:
    """Tells when a save is staged and when it is committed. It can also be awaited."""

    def __init__(self, step: int | None, ticket: Ticket, snapshot: Snapshot, notices: Notices) -> None:
        self.step = step
        self._path = ticket.folder.path()
        self.stall = 0.0
        """Seconds that training has waited for this save, in `save()` and in the next optimizer step."""
        self.duration: float | None = None
        """Seconds from the call of `save()` to the commit."""
        self.bytes_written = 0
        """By this rank, once committed. Files that an incremental save linked do not count."""
        self._what = "a checkpoint" if step is None else f"step {step}"
        self._rank, self._timeout, self._control = ticket.rank, ticket.timeout, ticket.control
        self._scattered, self._replica = not ticket.site.whole, ticket.replica
        self._released, self._staged, self._ended = snapshot.released, snapshot.staged, threading.Event()
        self._notices = notices
        self._error: SaveFailed | None = None
        self._reported = self._stuck = self._confirming = self._in_callback = False
        self._runner: threading.Thread | None = None
        self._progress, self._moved_at, self._noted_at = -1, 0.0, 0.0
        self._abandoned_at: float | None = None
        self._directory, self._key = ticket.site.directory.path(), (self._path, ticket.id)
        _in_flight[self._key] = self

    @property
    def path(self) -> str:
        """The checkpoint's folder. If the engine has a tier, that is the one there until it is persisted."""
        return self._replica.path if self._replica and self._replica.persisted else self._path

    def __repr__(self) -> str:
        state = "failed" if self._error else "committed" if self.done() else "in flight"
        return f"<SaveHandle {self.path}: {state}>"

    def done(self) -> bool:
        """Whether the save has ended, well or badly. `wait()` tells which."""
        if not self._ended.is_set():
            self._supervise()
        return self._ended.is_set()

    def wait(self, timeout: float | None = None) -> None:
        """Block until the checkpoint is committed and durable. Raises `SaveFailed`, or `TimeoutError`."""
        if threading.current_thread() is not self._runner:  # As from `on_commit`.
            self._await(self._ended.wait, timeout)
            self._raise_error()

    def wait_staged(self, timeout: float | None = None) -> None:
        """Block until the engine has its own copy of everything, so that any tensor may be changed."""
        self._await(self._staged.wait, timeout)
        self._raise_error()

    def persisted(self) -> bool:
        """Whether the checkpoint is in `checkpoint.directory`. Only tiers make that differ from committed."""
        return self._replica.persisted if self._replica else self._ended.is_set() and self._error is None

    def wait_persisted(self, timeout: float | None = None) -> bool:
        """Block until it is, or until that is ruled out since a newer one will be persisted in its place."""
        self.wait(timeout)
        return self._replica is None or self._replica._wait(timeout)

    def __await__(self) -> Generator[Any, None, SaveHandle]:
        while not self.done():
            yield from asyncio.sleep(0.005).__await__()
        self._raise_error()
        return self

    def _raise_error(self) -> None:
        if self._error is not None:
            self._reported = True
            raise self._error

    def _fence(self) -> None:
        if not self._staged.is_set():
            started = time.perf_counter()
            self._await_whole(self._staged)
            self.stall += time.perf_counter() - started

    def _await_whole(self, event: threading.Event) -> None:
        """Live tensors are being read, so Ctrl-C takes effect only after that. A second one gives up."""
        if exit.is_over():  # Nothing else will wait for this save.
            event = self._ended
        try:
            self._await(event.wait)
        except (KeyboardInterrupt, SystemExit):
            try:
                self._await(event.wait)
            except (KeyboardInterrupt, SystemExit):
                self._control.abandon(Failure(self._rank, "it was interrupted", self.path))
            raise

    def _await(self, happened: Callable[[float], bool], timeout: float | None = None) -> None:
        started = time.monotonic()
        while not happened(_LOOK_SECONDS if timeout is None else min(_LOOK_SECONDS, timeout)):
            self._supervise()
            if timeout is not None and time.monotonic() - started >= timeout:
                raise TimeoutError(f"Saving {self._what} is still under way after {timeout:g} s.")

    def _supervise(self) -> None:
        """Give the save up if another rank's has failed, or if it has stopped getting on."""
        control, now = self._control, time.monotonic()
        if self._in_callback:
            return
        if control.progress != self._progress:
            self._progress, self._moved_at = control.progress, now
            if self._scattered and not self._confirming and now - self._noted_at > min(1, self._timeout / 4):
                self._noted_at = now
                self._notices.note_progress()
        if control.failure is None:
            if failure := self._notices.failure():
                control.abandon(failure)
            elif now - self._moved_at > self._timeout:
                who = "another node" if self._confirming else "its writer"
                cause = f"{who} made no progress for {self._timeout:g} s (checkpoint.timeout)"
                control.abandon(Failure(self._rank, cause, self.path))
        if control.failure is not None:
            if self._abandoned_at is None:
                self._abandoned_at = now
                self._notices.post(control.failure)
            if now - max(self._abandoned_at, self._moved_at) > _STUCK_SECONDS:
                # Its thread is stuck in a call. Should that return, it will see that it was abandoned.
                self._stuck = True
                self._end(control.failure.error(self._what))

    def _end(self, error: SaveFailed | None) -> None:
        if not self._ended.is_set():
            self._error = error
            if error is not None:
                log.error("%s", error)
            for event in (self._ended, self._staged, self._released):
                event.set()
            _in_flight.pop(self._key, None)
