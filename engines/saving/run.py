"""What happens on a save's own thread."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engines.catalog.control import Abandoned, Failure
from engines.catalog.ticket import Commit, Ticket
from engines.catalog.transaction import Transaction
from engines.engine import Engine
from engines.errors import SaveFailed
from engines.format import names
from engines.saving.handle import SaveHandle
from engines.staging.snapshot import Snapshot
from engines.state.fence import Fence

log = logging.getLogger("engines")
_CAUSE_SECONDS = 0.3


@dataclass
class Flight:
    engine: Engine
    snapshot: Snapshot
    ticket: Ticket
    handle: SaveHandle
    fences: Sequence[Fence]
    started: float
    on_commit: Callable[[SaveHandle], object] | None
    on_end: Callable[[Ticket, Commit | None], None]
    """Told of the commit, or of none if the checkpoint is not known to be whole."""
    closing: Callable[[], bool]

    def run(self) -> None:
        handle, ticket, error, commit = self.handle, self.ticket, None, None
        handle._runner = threading.current_thread()
        try:
            commit = self._write()
        except BaseException as cause:
            error = self._fail(cause)
        self.on_end(ticket, commit)
        if commit is None and ticket.replica is not None:
            ticket.replica.skip()
        try:
            self.engine.ended(ticket.replica if commit else None)
        except Exception as cause:
            error = error or Failure.of(cause, ticket.rank, handle.path).error(handle._what)
        if error is None:
            handle.duration = time.perf_counter() - self.started
            if not self.engine.asynchronous:
                handle.stall = handle.duration
            error = self._announce()
        handle._runner = None
        handle._end(error)
        self.snapshot.end()
        for fence in self.fences:
            fence.release(handle._fence)

    def _write(self) -> Commit | None:
        ticket, handle = self.ticket, self.handle
        commit = self.engine.write(self.snapshot, ticket)
        if not isinstance(commit, Commit) or commit.id != ticket.id:
            raise SaveFailed("the engine's write() did not return the result of its transaction's commit()")
        self.snapshot.end()
        handle.bytes_written = commit.bytes_written
        if ticket.coordinates and ticket.folder.remote and not ticket.folder.exists(names.MANIFEST):
            raise SaveFailed("it was written to storage that only the engine's own process can see")
        handle._confirming = not ticket.site.whole
        whole = ticket.site.whole or handle._notices.confirm(ticket.control, handle.path, self.closing)
        return commit if whole else None

    def _fail(self, cause: BaseException) -> SaveFailed:
        ticket, notices = self.ticket, self.handle._notices
        failure = Failure.of(cause, ticket.rank, self.handle.path)
        notices.post(failure)
        if not ticket.control.begun:  # The engine never got as far as its transaction, or its writer died.
            with contextlib.suppress(Exception):  # The handle must end, whatever else does.
                failure = Transaction(ticket).abort(failure)
        deadline = time.monotonic() + _CAUSE_SECONDS
        while failure.inferred and time.monotonic() < deadline:
            failure = notices.failure(inferred=False) or failure
            time.sleep(0.01)
        error = failure.error(self.handle._what)
        error.__cause__ = cause.__cause__ if isinstance(cause, Abandoned) else cause
        _forget_frames(cause)
        return error

    def _announce(self) -> SaveFailed | None:
        handle = self.handle
        log.log(
            logging.INFO if self.ticket.rank == 0 else logging.DEBUG,
            "Saved %s to %s: stall %.3f s, duration %.3f s, %d bytes from rank %d",
            *(
                handle._what,
                handle.path,
                handle.stall,
                handle.duration,
                handle.bytes_written,
                self.ticket.rank,
            ),
        )
        if self.on_commit is None or self.ticket.rank != 0:
            return None
        handle._in_callback = True
        try:
            self.on_commit(handle)
        except BaseException as cause:
            message = f"{handle.path} is committed, but on_commit raised {type(cause).__name__}: {cause}"
            error = SaveFailed(message, 0, handle.path)
            error.__cause__ = cause
            return error
        return None


def _forget_frames(error: BaseException | None) -> None:
    """An error that is kept must not keep the save's tensors and buffers through its traceback."""
    for _ in range(10):
        if error is not None:
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__ or error.__context__
