"""Giving up background work that has failed on another rank, or has stopped making progress."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from engines.ranks.status import SaveStatus
from engines.runtime.control import Control, Failure
from engines.runtime.waiting import Ticker
from engines.storage import retry

log = logging.getLogger("engines")
_LOOK_SECONDS = 0.05
_TICK_SECONDS = 1.0
_LOOKS_A_SECOND = 500
"""Of all ranks together, since each look is a request to their store."""


class Watchdog:
    """Watches a save, a tier's copy or an export from a thread of its own, whether or not anybody waits.

    After `timeout` seconds without progress it abandons `control` with the failure that `stalled` gives. If
    abandoned work then does nothing for `grace` seconds, its thread is stuck in a call, and `on_stuck` ends
    it without that thread. Should the call return, the thread will find that it was abandoned.

    A call to the store has no time limit, so a second thread ends the work if the first is stuck in one.
    """

    def __init__(
        self,
        control: Control,
        status: SaveStatus,
        *,
        timeout: float,
        stalled: Callable[[], Failure],
        grace: float,
        on_stuck: Callable[[Failure], object],
        on_progress: Callable[[], object] = lambda: None,
    ) -> None:
        self._control, self._status, self._timeout, self._grace = control, status, timeout, grace
        self._stalled, self._on_stuck, self._on_progress = stalled, on_stuck, on_progress
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="zero-ckpt-watchdog", daemon=True)
        self._interval = max(_LOOK_SECONDS, status.ranks / _LOOKS_A_SECOND)
        self._unanswered = 0.0
        self._store_watch: Ticker | None = None

    def __enter__(self) -> None:
        self._thread.start()
        if self._status.ranks > 1:
            self._store_watch = Ticker(self._watch_store, _TICK_SECONDS)

    def __exit__(self, *error: object) -> None:
        self._stopped.set()
        if self._store_watch is not None:
            self._store_watch.stop()
        self._thread.join(1)  # It may be in a call to a store that no longer answers.

    def _watch_store(self) -> None:
        """It counts ticks, so that time in which this process was suspended does not count."""
        self._unanswered += _TICK_SECONDS
        overdue = self._unanswered > self._timeout + self._interval + self._grace
        if overdue and self._thread.is_alive() and not self._stopped.is_set():
            self._stopped.set()
            self._status.give_up()
            cause = f"the ranks' store gave no answer for {self._timeout:g} s (checkpoint.timeout)"
            failure = self._stalled()._replace(cause=cause)
            self._control.abandon(failure)
            self._on_stuck(failure)

    def _watch(self) -> None:
        control, interval = self._control, self._interval
        progress, quiet, looked, posted = control.progress, 0.0, time.monotonic(), False
        while not self._stopped.wait(interval):
            now, self._unanswered = time.monotonic(), 0.0
            # A long gap means that this process was suspended, and the work along with it.
            before, quiet, looked = quiet, quiet + min(now - looked, interval + 1), now
            if control.progress != progress:
                progress, quiet = control.progress, 0.0
                self._on_progress()
            if control.failure is None and (failure := self._status.failure()):
                control.abandon(failure)
            if control.failure is None:
                if quiet > self._timeout:
                    control.abandon(self._stalled())
                elif before <= retry.WARN_SECONDS < quiet:
                    log.warning(
                        "Writing to %s has made no progress for %.0f s. It fails after %g s (timeout).",
                        *(self._stalled().path or "storage", quiet, self._timeout),
                    )
            elif not posted:
                posted, quiet = True, 0.0
                self._status.decide(control.failure)
            elif quiet > self._grace:
                self._on_stuck(control.failure)
                return
