"""How far a block of memory has been filled, for the writers that follow behind."""

from __future__ import annotations

import threading


class Watermark:
    """A level that one thread raises and others wait for, such as the bytes copied so far."""

    def __init__(self) -> None:
        self._level = 0
        self._error: BaseException | None = None
        self._changed = threading.Condition()

    def rise(self, level: int) -> None:
        with self._changed:
            self._level = level
            self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        """It will rise no further. What is below it stays good."""
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def wait(self, level: int) -> None:
        with self._changed:
            while self._level < level:
                if self._error is not None:
                    raise self._error
                self._changed.wait()

    def reached(self, level: int) -> bool:
        return self._level >= level
