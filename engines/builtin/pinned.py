from __future__ import annotations

import asyncio
from collections.abc import Iterator
from typing import BinaryIO, cast

from aiofiles.threadpool.binary import AsyncFileIO

from engines.builtin.options import ArenaOptions
from engines.sdk import (
    Arena,
    CheckpointConfig,
    Commit,
    Engine,
    Sink,
    Snapshot,
    Ticket,
    Transaction,
    Watermark,
    Workers,
    tuned,
)


class PinnedEngine(Engine):
    """Returns once the snapshot is in a reused arena, pinned under CUDA. An asyncio loop writes it out."""

    api_version = 1
    Options = ArenaOptions
    options: ArenaOptions
    asynchronous = True

    def __init__(self, options: ArenaOptions, config: CheckpointConfig) -> None:
        options = tuned(options, config.directory)
        super().__init__(options, config)
        self._arena = Arena(options.copy_threads)
        self._filler = Workers(1, "stage")
        self._writers = Workers(options.io_threads, "write", background=True)

    def prepare(self, snapshot: Snapshot) -> None:
        self._arena.warm(snapshot)

    def write(self, snapshot: Snapshot, ticket: Ticket) -> Commit:
        starts, filled = self._arena.reserve(snapshot), Watermark()

        def fill() -> None:
            try:
                self._arena.fill(snapshot, starts, filled.rise)
            except BaseException as error:
                filled.fail(error)

        # Started first, so that the trainer does not wait for the storage as well.
        filling = self._filler.submit(fill)
        try:
            with ticket.begin() as transaction:
                asyncio.run(self._drain(self._blocks(transaction, snapshot, starts), filled))
                return transaction.commit()
        finally:
            filling.result()

    def _blocks(
        self, transaction: Transaction, snapshot: Snapshot, starts: list[int]
    ) -> Iterator[tuple[Sink, int, int, int]]:
        for file, start in zip(snapshot.files, starts, strict=True):
            sink = transaction.create(file.spec, direct=self.options.direct_io)
            for offset, length in sink.blocks(self.options.io_buffer_size):
                yield sink, offset, start + offset, start + offset + length

    async def _drain(self, blocks: Iterator[tuple[Sink, int, int, int]], filled: Watermark) -> None:
        loop, errors = asyncio.get_running_loop(), list[Exception]()

        async def lane() -> None:
            try:
                while not errors and (block := next(blocks, None)):
                    sink, offset, low, high = block
                    if not filled.reached(high):
                        await loop.run_in_executor(self._writers, filled.wait, high)
                    file = AsyncFileIO(cast(BinaryIO, sink.stream(offset)), loop, self._writers)
                    await file.write(self._arena.view[low:high])
                    if high - low + offset == sink.spec.size:
                        await file.close()  # Only the last block of a file leaves a remainder to write.
            except Exception as error:
                errors.append(error)

        # No lane is cancelled: a write must not still be running when its file is closed.
        await asyncio.gather(*(lane() for _ in range(self.options.io_threads)))
        if errors:
            raise errors[0]

    def close(self) -> None:
        self._filler.shutdown()
        self._writers.shutdown()
        self._arena.close()
