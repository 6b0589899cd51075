"""One reused block of host memory that holds a whole snapshot."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable

from engines.errors import SaveFailed
from engines.runtime import memory
from engines.runtime.workers import Workers
from engines.staging.devices import HostBuffer
from engines.staging.snapshot import Snapshot, SnapshotFile
from engines.storage.direct import BLOCK

_COPY_STEP = 32 << 20


class Arena:
    """With `shared`, another process can map it through `descriptor`."""

    def __init__(self, copy_threads: int, *, shared: bool = False) -> None:
        self._shared = shared
        self._copiers = Workers(copy_threads, "copy")
        self._buffer = HostBuffer(memoryview(b""))
        self.descriptor: int | None = None
        self.generation = 0
        """Changes when the memory is replaced by a larger block."""

    @property
    def view(self) -> memoryview:
        return self._buffer.view

    def reserve(self, snapshot: Snapshot) -> list[int]:
        """Make room for the snapshot, and return where each of its files starts."""
        *starts, size = itertools.accumulate(
            (memory.round_up(f.size, BLOCK) for f in snapshot.files), initial=0
        )
        if size > len(self._buffer):
            self._free()
            # A little to spare, so that a state that grows slowly does not need a new arena each time.
            size = memory.round_up(size + min(size // 16, 4 << 20), memory.HUGE_PAGE)
            try:
                if self._shared:
                    self.descriptor = memory.create_shared(size)
                    self._buffer = HostBuffer(memory.map_shared(self.descriptor, size))
                else:
                    self._buffer = HostBuffer(size)
            except OSError as error:
                raise SaveFailed(
                    f"{size:,} bytes of {'shared ' if self._shared else ''}memory for the snapshot cannot be "
                    f"reserved ({error}). Free some, or use the fast engine, which needs none",
                    errno=error.errno,
                ) from error
            self.generation += 1
        snapshot.pin(self._buffer)
        if not snapshot.files:
            # No read will run the snapshot's checks or release the trainer. The end of a hold does both.
            with snapshot.hold():
                pass
        return starts

    def warm(self, snapshot: Snapshot) -> None:
        """Do now what would make the first `fill` slow."""
        self.reserve(snapshot)
        memory.touch(self.view)

    def fill(self, snapshot: Snapshot, starts: list[int], on_filled: Callable[[int], None]) -> None:
        """Copy the snapshot in. `on_filled` is told, in rising order, up to where the arena is ready.

        It is not told while the trainer waits for the copy, when writing would only slow that down.
        """
        blocks = [
            (file, start, at, min(_COPY_STEP, file.size - at))
            for file, start in zip(snapshot.files, starts, strict=True)
            for at in range(0, file.size, _COPY_STEP)
        ]
        done, ready, lock = [False] * len(blocks), 0, threading.Lock()

        def copy(item: tuple[int, tuple[SnapshotFile, int, int, int]], lane: int) -> None:
            nonlocal ready
            index, (file, start, at, length) = item
            file.read_into(at, self.view[start + at : start + at + length])
            with lock:
                done[index], before = True, ready
                while ready < len(blocks) and done[ready]:
                    ready += 1
                if before < ready < len(blocks) and snapshot.released.is_set():
                    on_filled(blocks[ready][1] + blocks[ready][2])

        self._copiers.each(copy, enumerate(blocks))
        on_filled(len(self.view))

    def close(self) -> None:
        self._copiers.shutdown()
        self._free()

    def _free(self) -> None:
        self._buffer.close()
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)
