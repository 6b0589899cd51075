"""Giving up background work that has failed on another rank, or has stopped making progress."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from engines.ranks.status import SaveStatus
from engines.runtime.control import Control, Failure
from engines.storage import retry

log = logging.getLogger("engines")
_LOOK_SECONDS = 0.05
_LOOKS_A_SECOND = 500
"""Of all ranks together, since each look is a request to their store."""


class Watchdog:
    """Watches a save, a tier's copy or an export from a thread of its own, whether or not anybody waits.

    After `timeout` seconds without progress it abandons `control` with the failure that `stalled` gives. If
    abandoned work then does nothing for `grace` seconds, its thread is stuck in a call, and `on_stuck` ends
    it without that thread. Should the call return, the thread will find that it was abandoned.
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

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *error: object) -> None:
        self._stopped.set()
        self._thread.join(1)  # It may be in a call to a store that no longer answers.

    def _watch(self) -> None:
        control, interval = self._control, max(_LOOK_SECONDS, self._status.ranks / _LOOKS_A_SECOND)
        progress, quiet, looked, posted = control.progress, 0.0, time.monotonic(), False
        while not self._stopped.wait(interval):
            now = time.monotonic()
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
