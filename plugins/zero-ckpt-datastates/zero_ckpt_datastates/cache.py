"""Host memory of a fixed size, lent out in equal slots."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait

from engines.sdk import Control, HostBuffer, touch

_LARGEST_SLOT = 4 << 20
_USUAL_ALIGNMENT = 1 << 20
_LOOK_SECONDS = 0.05
PAGE = 4096


class Cache:
    def __init__(self, size: int) -> None:
        # A power of two, as alignments are. Smaller slots than a file's alignment cost a further copy.
        wanted = min(max(size // 8, _USUAL_ALIGNMENT), _LARGEST_SLOT, max(size // 2, PAGE))
        self.slot_size = 1 << (wanted.bit_length() - 1)
        self.buffer = HostBuffer(size // self.slot_size * self.slot_size)
        # A stack, so that pages which are never needed are never touched.
        self._free = list(reversed(range(0, len(self.buffer), self.slot_size)))
        self._returns = 0
        self._changed = threading.Condition()

    def warm(self, size: int) -> None:
        touch(self.buffer.view[:size])

    def take(self, control: Control) -> int:
        """The start of a free slot. Blocks while the cache is full, and raises if the save is given up."""
        with self._changed:
            returns = self._returns
            while not self._free and control.failure is None:
                self._changed.wait(_LOOK_SECONDS)
                returns = self._note_progress(control, returns)
            control.advance()
            return self._free.pop()

    def take_if_free(self) -> int | None:
        with self._changed:
            return self._free.pop() if self._free else None

    def give_back(self, slot: int) -> None:
        with self._changed:
            self._free.append(slot)
            self._returns += 1
            self._changed.notify_all()

    def await_writes(self, writes: Sequence[Future[None]], control: Control) -> None:
        """Block until these have ended, which may be queued behind those of an earlier save."""
        returns = self._returns
        while wait(writes, _LOOK_SECONDS).not_done:
            returns = self._note_progress(control, returns)

    def _note_progress(self, control: Control, returns: int) -> int:
        """A save that queues behind another is getting on for as long as that one is."""
        now = self._returns
        control.progress += now != returns
        return now
