"""A local folder whose tensor files are written and read no faster than a given rate.

All else is as on the plain disk: direct I/O, fsync and the commit.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from engines.storage.local import LocalLocation
from engines.storage.location import FileReader, FileWriter

# A sleep overshoots. The link may make up for this much, or it would be slower than it claims.
_CREDIT_SECONDS = 0.002


class Link:
    """Transfers take turns, so all threads together keep to `rate` bytes a second. 0 is no limit."""

    def __init__(self, rate: int) -> None:
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    @contextlib.contextmanager
    def carrying(self, count: int) -> Iterator[None]:
        """The real transfer runs in the block, and its time counts towards the turn."""
        with self._lock:
            seconds = count / self._rate if self._rate else 0.0
            done = self._free_at = max(self._free_at, time.monotonic() - _CREDIT_SECONDS) + seconds
        yield
        if (pause := done - time.monotonic()) > 0:
            time.sleep(pause)


@functools.cache
def link_of(rate: int) -> Link:
    """This process's. Contenders run one at a time, so they can share it."""
    return Link(rate)


def slowed(rate: int) -> contextlib.AbstractContextManager[Any]:
    """Local folders that are opened in the block keep to the rate from then on, also in a writer process."""
    if not rate:
        return contextlib.nullcontext()
    return mock.patch("engines.storage.resolve.LocalLocation", functools.partial(_SlowFolder, rate))


class _SlowFolder(LocalLocation):
    def __init__(self, rate: int, folder: str, **options: Any) -> None:
        super().__init__(folder, **options)
        self._rate = rate

    def create(self, *arguments: Any, **options: Any) -> FileWriter:
        return SlowWriter(super().create(*arguments, **options), link_of(self._rate))

    def open(self, *arguments: Any, **options: Any) -> FileReader:
        return _SlowReader(super().open(*arguments, **options), link_of(self._rate))


class SlowWriter(FileWriter):
    def __init__(self, file: FileWriter, link: Link) -> None:
        self._file, self._link, self.alignment = file, link, file.alignment

    def write(self, offset: int, data: memoryview) -> None:
        with self._link.carrying(data.nbytes):
            self._file.write(offset, data)

    def finish(self, size: int) -> None:
        self._file.finish(size)

    def discard(self) -> None:
        self._file.discard()


class _SlowReader(FileReader):
    def __init__(self, file: FileReader, link: Link) -> None:
        self._file, self._link, self.size = file, link, file.size

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with self._link.carrying(max(0, min(buffer.nbytes, self.size - offset))):
            return self._file.read_into(offset, buffer)

    def close(self) -> None:
        self._file.close()
