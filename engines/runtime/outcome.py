"""How a piece of background work ended, and whether anybody has been told."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import Generator
from typing import Any

from engines.errors import SaveFailed

log = logging.getLogger("engines")
_WAKE_SECONDS = 0.05


class Outcome:
    """Of a save, a tier's copy or an export. `work` names it in a `TimeoutError`, as in "Saving step 3"."""

    def __init__(self, work: str) -> None:
        self._work = work
        self.ended = threading.Event()
        self.error: SaveFailed | None = None
        self.reported = False
        """Whether the failure has been raised to the user. It is then not raised unasked again."""
        self._lock = threading.Lock()

    @property
    def unreported(self) -> bool:
        return self.error is not None and not self.reported

    def end(self, error: SaveFailed | None = None) -> None:
        """The first call stands, since a thread that was given up for stuck may yet come to its end."""
        with self._lock:
            if not self.ended.is_set():
                self.error = error
                if error is not None:
                    log.error("%s", error)
                self.ended.set()

    def wait(self, timeout: float | None = None, *, until: threading.Event | None = None) -> None:
        """Block until the end, or `until` an earlier point, and raise the failure if there is one."""
        self.block(timeout, until=until)
        self.raise_error()

    def block(self, timeout: float | None = None, *, until: threading.Event | None = None) -> None:
        started = time.monotonic()
        # In short waits, or a signal that another thread has taken would not be handled until the end.
        while not (until or self.ended).wait(
            min(_WAKE_SECONDS, _WAKE_SECONDS if timeout is None else timeout)
        ):
            if timeout is not None and time.monotonic() - started >= timeout:
                raise TimeoutError(f"{self._work} is still under way after {timeout:g} s.")

    def raise_error(self) -> None:
        if self.error is not None:
            self.reported = True
            raise self.error

    def raise_unreported(self) -> None:
        if self.unreported:
            self.raise_error()

    def __await__(self) -> Generator[Any, None, None]:
        while not self.ended.is_set():
            yield from asyncio.sleep(0.005).__await__()
        self.raise_error()
