"""Which storage errors may pass, and how long to keep trying."""

from __future__ import annotations

import errno
import itertools
import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from engines.runtime.workers import called_off

T = TypeVar("T")
log = logging.getLogger("engines")

DEFAULT_TIMEOUT = 1800.0
PAUSES = (0.02, 0.1, 0.4, 1.5)
"""Between the first attempts, which every operation gets."""
WARN_SECONDS = 60.0
_LONGEST_PAUSE = 10.0
# Giving up just ahead of a watchdog with the same timeout lets the error name the cause.
_MARGIN = 0.25

TRANSIENT = frozenset(
    {
        errno.EAGAIN,
        errno.ECONNABORTED,
        errno.ECONNREFUSED,
        errno.ECONNRESET,
        errno.EHOSTDOWN,
        errno.EHOSTUNREACH,
        errno.EINTR,
        errno.ENETDOWN,
        errno.ENETRESET,
        errno.ENETUNREACH,
        errno.ENOTCONN,
        errno.EPIPE,
        errno.ESHUTDOWN,
        errno.ESTALE,
        errno.ETIMEDOUT,
    }
)
# A bad sector and a file that is in use say these for ever, so they get the first attempts only.
_DOUBTFUL = frozenset({errno.EIO, errno.EBUSY})

_jitter = random.SystemRandom()  # The global generator is a part of the user's state.
_warned_at = -WARN_SECONDS


@dataclass(frozen=True)
class Patience:
    """For how many `seconds` one operation is retried. Without them, or once `cancelled`, for about two."""

    seconds: float | None = None
    cancelled: Callable[[], bool] = lambda: False

    def __reduce__(self) -> tuple[Any, ...]:
        return Patience, (self.seconds,)

    def unless(self, cancelled: Callable[[], bool]) -> Patience:
        return Patience(self.seconds, lambda: cancelled() or self.cancelled())

    def retry(self, operation: Callable[[], T], *, doubtful: bool = True) -> T:
        """Run an operation that is safe to repeat. Without `doubtful`, an I/O error is final at once."""
        started, attempts = time.monotonic(), itertools.count()
        while True:
            try:
                return operation()
            except OSError as error:
                if error.errno not in TRANSIENT and not (doubtful and error.errno in _DOUBTFUL):
                    raise
                if not self._pause(error, next(attempts), time.monotonic() - started):
                    raise

    def _pause(self, error: OSError, attempt: int, waited: float) -> bool:
        """Sleep until the next attempt, if there is to be one."""
        left = float("inf") if self.seconds is None else self.seconds - waited
        if left <= _MARGIN:
            if self.seconds and attempt:
                error.strerror = f"{error.strerror} (retried for {waited:.0f} s, as long as timeout allows)"
            return False
        if attempt < len(PAUSES):
            time.sleep(min(PAUSES[attempt], left / 2))
            return True
        if self.seconds is None or error.errno not in TRANSIENT:
            return False
        _mention(error, waited, left)
        # The jitter keeps thousands of ranks from coming back at one instant.
        pause = min(max(waited / 4, 1), _LONGEST_PAUSE) * _jitter.uniform(1, 1.5)
        end = time.monotonic() + min(pause, left / 2)
        while not (self.cancelled() or called_off()):
            if time.monotonic() >= end:
                return True
            time.sleep(0.05)
        return False


BRIEF = Patience()


def _mention(error: OSError, waited: float, left: float) -> None:
    """Once a minute for the process, however many of its operations are waiting."""
    global _warned_at
    if waited >= WARN_SECONDS and time.monotonic() - _warned_at >= WARN_SECONDS:
        _warned_at = time.monotonic()
        log.warning("Storage has been failing for %.0f s: %s. Retrying for %.0f s more.", waited, error, left)
