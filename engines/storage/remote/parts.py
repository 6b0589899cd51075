"""Uploads in parts of equal size. Block number n of a file is part n + 1, so blocks may come in any order."""

from __future__ import annotations

import contextlib
import errno
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Protocol

from engines.runtime.memory import address_of, allocate, copy_bytes
from engines.runtime.workers import Workers
from engines.storage.location import FileWriter
from engines.storage.remote.requests import Address
from engines.storage.retry import Patience

# S3 takes at most 10,000 parts, of 5 MiB to 5 GiB but for the last. These are the powers of two within that.
MAX_PARTS, MIN_PART, MAX_PART = 10_000, 8 << 20, 4 << 30


def part_size_for(size: int) -> int:
    """Leaves room for a file that turns out a quarter larger than was expected."""
    least = -(-size * 5 // (4 * MAX_PARTS))
    return min(max(1 << max(least - 1, 0).bit_length(), MIN_PART), MAX_PART)


class Parts(Protocol):
    """One file's upload, which has been begun."""

    def send_part(self, number: int, data: memoryview) -> None: ...

    def complete(self) -> None: ...

    def abort(self) -> None: ...


class PartPool:
    """The threads that send parts, and a buffer for each, which bounds the memory of all uploads together."""

    def __init__(self, count: int) -> None:
        self.workers = Workers(count, "upload")
        self.buffers: queue.LifoQueue[memoryview] = queue.LifoQueue()
        for _ in range(count):
            self.buffers.put(memoryview(b""))


class Upload(FileWriter):
    """`write` returns once it has a copy, so even an engine with one thread sends parts in parallel."""

    def __init__(
        self,
        file: Address,
        size: int,
        pool: PartPool,
        *,
        begin: Callable[[Patience], Parts],
        put: Callable[[bytes], None],
    ) -> None:
        """A file of less than one part is `put` whole."""
        self._file, self._pool, self._begin, self._put = file, pool, begin, put
        self.alignment = part_size_for(size)
        self._lock = threading.Lock()
        self._multipart: Parts | None = None
        self._whole: bytes | None = None
        self._lengths: dict[int, int] = {}
        self._sending: list[Future[None]] = []
        self._error: BaseException | None = None

    def write(self, offset: int, data: memoryview) -> None:
        if offset % self.alignment:
            raise OSError(
                errno.EINVAL, f"A write must start at a multiple of {self.alignment}", self._file.url
            )
        if offset + len(data) > MAX_PARTS * self.alignment:
            raise OSError(errno.EFBIG, f"The file needs more than {MAX_PARTS} parts", self._file.url)
        for start in range(0, len(data), self.alignment):
            part = data[start : start + self.alignment]
            if offset + start == 0 and len(part) < self.alignment:
                self._whole = bytes(part)
            else:
                self._queue((offset + start) // self.alignment + 1, part)
            self._lengths[offset + start] = len(part)

    def _queue(self, number: int, part: memoryview) -> None:
        pool = self._pool
        buffer = pool.buffers.get()
        try:
            if len(buffer) < self.alignment:
                buffer = allocate(self.alignment)
            if part.readonly:
                buffer[: len(part)] = part
            else:
                copy_bytes(address_of(buffer), address_of(part), len(part))
            with self._lock:
                self._raise_error()
                # Once one part has failed or the file is discarded, the others stop retrying.
                patience = self._file.patience.unless(lambda: self._error is not None)
                upload = self._multipart = self._multipart or self._begin(patience)
                self._sending.append(pool.workers.submit(self._send, upload, number, buffer, len(part)))
        except BaseException:
            pool.buffers.put(buffer)
            raise

    def _send(self, upload: Parts, number: int, buffer: memoryview, length: int) -> None:
        try:
            if self._error is None:
                upload.send_part(number, buffer[:length])
        except BaseException as error:
            self._error = self._error or error
        finally:
            self._pool.buffers.put(buffer)

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def finish(self, size: int) -> None:
        try:
            wait(self._sending)
            self._raise_error()
            # S3 would join the parts around a gap without a word.
            if self._lengths != {at: min(self.alignment, size - at) for at in range(0, size, self.alignment)}:
                raise OSError(errno.EINVAL, f"The blocks written do not make up {size} bytes", self._file.url)
            if self._multipart is not None:
                self._multipart.complete()
            else:
                self._put(self._whole or b"")
            self._multipart = None
        finally:
            self.discard()

    def discard(self) -> None:
        self._error = self._error or OSError(errno.EBADF, "The upload has ended", self._file.url)
        with self._lock:
            upload, self._multipart, self._whole = self._multipart, None, None
        # A part that arrives after the abort would be kept, and billed.
        wait(self._sending)
        if upload is not None:
            with contextlib.suppress(Exception):
                upload.abort()
