"""Doing something at intervals: on a thread, or in a loop that waits for it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator


class Ticker:
    """Calls a function on a thread at intervals. A storage error costs that one call."""

    def __init__(self, tick: Callable[[], None], seconds: float) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(tick, seconds), name="zero-ckpt-ticker", daemon=True
        )
        self._thread.start()

    def _run(self, tick: Callable[[], None], seconds: float) -> None:
        while not self._stopped.wait(seconds):
            with contextlib.suppress(OSError):
                tick()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join()


def polls(shortest: float = 0.0002, longest: float = 0.1) -> Iterator[float]:
    """Yield the seconds waited so far, for ever, with pauses that add a few percent to any wait."""
    started = time.monotonic()
    while True:
        waited = time.monotonic() - started
        yield waited
        time.sleep(min(max(waited / 32, shortest), longest))
