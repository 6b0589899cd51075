"""The promise behind a deferred snapshot: whoever changes guarded tensors waits here first."""

from __future__ import annotations

from collections.abc import Callable


class Fence:
    """Guards tensors that a save may still be copying.

    The owner of the tensors calls `wait()` before it changes, resizes or frees any of them.
    """

    def __init__(self) -> None:
        self._waits: list[Callable[[], None]] = []

    def hold(self, wait: Callable[[], None]) -> None:
        """Make the next `wait()` call `wait`, which blocks until a save has its copy."""
        self._waits.append(wait)

    def release(self, wait: Callable[[], None]) -> None:
        """Undo `hold`, once the save is over."""
        self._waits = [held for held in self._waits if held != wait]

    def wait(self) -> None:
        """Block until no save reads the guarded tensors. A save's failure is not raised here."""
        for wait in tuple(self._waits):
            wait()

    def __reduce__(self) -> tuple[type[Fence], tuple[()]]:
        # A copy of the owner has tensors of its own, which no save is reading.
        return Fence, ()
