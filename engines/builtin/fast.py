from __future__ import annotations

from engines.builtin.options import WritingOptions
from engines.sdk import (
    CheckpointConfig,
    Commit,
    Engine,
    HostBuffer,
    Sink,
    Snapshot,
    SnapshotFile,
    Ticket,
    Workers,
)


class FastEngine(Engine):
    """Blocks until the commit. Threads copy, hash and write through a small ring of aligned buffers."""

    api_version = 1
    Options = WritingOptions
    options: WritingOptions

    def __init__(self, options: WritingOptions, config: CheckpointConfig) -> None:
        super().__init__(options, config)
        self._workers = Workers(options.io_threads, "write")
        self._ring = [HostBuffer(0) for _ in range(options.io_threads)]

    def write(self, snapshot: Snapshot, ticket: Ticket) -> Commit:
        def move(block: tuple[SnapshotFile, Sink, int, int], lane: int) -> None:
            file, sink, offset, length = block
            if len(self._ring[lane]) < length:
                self._ring[lane] = HostBuffer(length)
            snapshot.pin(self._ring[lane])
            buffer = self._ring[lane].view[:length]
            file.read_into(offset, buffer)
            sink.write(offset, buffer)

        with ticket.begin() as transaction:
            sinks = ((f, transaction.create(f.spec, direct=self.options.direct_io)) for f in snapshot.files)
            size = self.options.io_buffer_size
            self._workers.each(move, ((f, sink, *block) for f, sink in sinks for block in sink.blocks(size)))
            return transaction.commit()

    def close(self) -> None:
        self._workers.shutdown()
        for buffer in self._ring:
            buffer.close()
