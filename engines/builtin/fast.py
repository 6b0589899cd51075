from __future__ import annotations

from engines.builtin.options import WritingOptions
from engines.sdk import CheckpointConfig, Commit, Engine, Ring, Snapshot, Ticket, tuned


class FastEngine(Engine):
    """Blocks until the commit. Threads copy, hash and write through a small ring of aligned buffers."""

    api_version = 1
    Options = WritingOptions

    def __init__(self, options: WritingOptions, config: CheckpointConfig) -> None:
        options = tuned(options, config.directory)
        super().__init__(options, config)
        self._ring = Ring(options.io_threads, options.io_buffer_size, direct=options.direct_io)

    def write(self, snapshot: Snapshot, ticket: Ticket) -> Commit:
        with ticket.begin() as transaction:
            self._ring.write(snapshot, transaction)
            return transaction.commit()

    def close(self) -> None:
        self._ring.close()
