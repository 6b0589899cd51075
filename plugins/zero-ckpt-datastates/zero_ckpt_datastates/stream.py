"""One save's way through the cache: a thread fills slots, and writers empty them."""

from __future__ import annotations

import queue
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from engines.sdk import (
    Commit,
    Failure,
    PendingRead,
    Sink,
    Snapshot,
    SnapshotFile,
    Ticket,
    Transaction,
    Workers,
)
from zero_ckpt_datastates.cache import Cache

_COPIES_IN_FLIGHT = 4


class _Chunk(NamedTuple):
    file: SnapshotFile
    offset: int
    slot: int
    data: memoryview


class Stream:
    def __init__(self, snapshot: Snapshot, ticket: Ticket, cache: Cache, writers: Workers) -> None:
        self._snapshot, self._ticket, self._cache, self._writers = snapshot, ticket, cache, writers
        self._staged: queue.SimpleQueue[_Chunk | None] = queue.SimpleQueue()
        self._copying: deque[tuple[_Chunk, PendingRead]] = deque()
        self._exhausted = False
        self._errors: list[BaseException] = []

    def run(self, stagers: Workers) -> Commit:
        self._snapshot.pin(self._cache.buffer)
        # Started first, so that the trainer does not wait for the storage while the cache has room.
        stagers.submit(self._stage)
        try:
            with self._ticket.begin() as transaction:
                self._write(transaction)
                return transaction.commit()
        except BaseException as error:
            self._give_up(error)
            for chunk in self._chunks():
                self._cache.give_back(chunk.slot)
            raise

    def _stage(self) -> None:
        try:
            for file in self._snapshot.files:
                # `save()` waits for the files that are not deferred, and must not wait for any other.
                while file.deferred and self._copying and not self._copying[0][0].file.deferred:
                    self._finish_copy()
                for offset in range(0, file.size, self._cache.slot_size):
                    self._start_copy(file, offset)
        except BaseException as error:
            self._give_up(error)
        # Also after a failure: a slot must not be lent again while a device still writes to it.
        while self._copying:
            try:
                self._finish_copy()
            except BaseException as error:
                self._give_up(error)
        self._staged.put(None)

    def _start_copy(self, file: SnapshotFile, offset: int) -> None:
        cache = self._cache
        # Our own copies may be what fills the cache, so they end before we wait for a slot.
        while (slot := cache.take_if_free()) is None and self._copying:
            self._finish_copy()
        slot = cache.take(self._ticket.control) if slot is None else slot
        data = cache.buffer.view[slot : slot + min(cache.slot_size, file.size - offset)]
        try:
            self._copying.append((_Chunk(file, offset, slot, data), file.start_read(offset, data)))
        except BaseException:
            cache.give_back(slot)
            raise
        while self._copying and (
            len(self._copying) >= _COPIES_IN_FLIGHT or not self._copying[0][1].in_flight
        ):
            self._finish_copy()

    def _finish_copy(self) -> None:
        chunk, read = self._copying.popleft()
        try:
            read.wait()
        except BaseException:
            self._cache.give_back(chunk.slot)
            raise
        self._staged.put(chunk)

    def _chunks(self) -> Iterator[_Chunk]:
        while not self._exhausted:
            if (chunk := self._staged.get()) is None:
                self._exhausted = True
            else:
                yield chunk

    def _write(self, transaction: Transaction) -> None:
        writes: deque[Future[None]] = deque()
        try:
            for chunk in self._chunks():
                try:
                    if chunk.offset == 0:
                        sink = transaction.create(chunk.file.spec)
                        gathering = sink.stream()
                    if self._cache.slot_size % sink.alignment == 0:
                        writes.append(self._writers.submit(self._store, sink, chunk))
                        while writes and writes[0].done():
                            writes.popleft()
                        continue
                    # The storage takes larger blocks than a slot, as object stores do.
                    gathering.write(chunk.data)
                    if chunk.offset + len(chunk.data) == chunk.file.size:
                        gathering.close()
                except BaseException:
                    self._cache.give_back(chunk.slot)
                    raise
                self._cache.give_back(chunk.slot)
        except BaseException as error:
            self._give_up(error)
        # Also after a failure: no write may still be running when its file is closed.
        self._cache.await_writes(writes, self._ticket.control)
        if self._errors:
            raise self._errors[0]

    def _store(self, sink: Sink, chunk: _Chunk) -> None:
        try:
            sink.write(chunk.offset, chunk.data)
        except BaseException as error:
            self._give_up(error)
        finally:
            self._cache.give_back(chunk.slot)

    def _give_up(self, error: BaseException) -> None:
        """The first error stops the stager and the writers, which all look at the ticket's control."""
        ticket = self._ticket
        self._errors.append(error)
        ticket.control.abandon(Failure.of(error, ticket.rank, ticket.folder.path()))
