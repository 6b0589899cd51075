"""Writing a snapshot with no copy of the whole: each thread reads, hashes and writes one block at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING

from engines.runtime.workers import Workers
from engines.staging.devices import HostBuffer

if TYPE_CHECKING:
    from engines.commit.sink import Sink
    from engines.commit.transaction import Transaction
    from engines.staging.snapshot import Snapshot, SnapshotFile


class Ring:
    """Serves one save at a time, with one reused buffer for each thread."""

    def __init__(self, threads: int = 4, block_size: int = 4 << 20, *, direct: bool = True) -> None:
        self._block_size, self._direct = block_size, direct
        self._workers = Workers(threads, "write")
        self._buffers = [HostBuffer(0) for _ in range(threads)]

    def write(self, snapshot: Snapshot, transaction: Transaction) -> None:
        """Write every file. The commit is the caller's."""

        def move(block: tuple[SnapshotFile, Sink, int, int], lane: int) -> None:
            file, sink, offset, length = block
            if len(self._buffers[lane]) < length:
                self._buffers[lane] = HostBuffer(length)
            snapshot.pin(self._buffers[lane])
            buffer = self._buffers[lane].view[:length]
            file.read_into(offset, buffer)
            sink.write(offset, buffer)

        sinks = ((file, transaction.create(file.spec, direct=self._direct)) for file in snapshot.files)
        self._workers.each(
            move, ((file, sink, *block) for file, sink in sinks for block in sink.blocks(self._block_size))
        )

    def close(self) -> None:
        self._workers.shutdown()
        for buffer in self._buffers:
            buffer.close()
