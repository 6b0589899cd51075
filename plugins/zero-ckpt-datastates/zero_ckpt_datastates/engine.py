from __future__ import annotations

from pydantic import Field

from engines.sdk import (
    CheckpointConfig,
    Commit,
    Engine,
    EngineOptions,
    Size,
    Snapshot,
    Ticket,
    Workers,
    tuned,
)
from zero_ckpt_datastates.cache import PAGE, Cache
from zero_ckpt_datastates.stream import Stream


class DataStatesOptions(EngineOptions):
    host_cache_size: Size = Field(default=1 << 30, ge=PAGE)
    """The host memory that each rank stages through, shared by all its saves in flight."""
    io_threads: int = Field(default=4, ge=1, le=256)
    """How many chunks are hashed and written at once. Unless set, it follows the cores and the storage."""


class DataStatesEngine(Engine):
    """Streams the state through a host cache of fixed size, and blocks only while that is full."""

    api_version = 1
    Options = DataStatesOptions
    asynchronous = True
    max_in_flight = 8

    def __init__(self, options: DataStatesOptions, config: CheckpointConfig) -> None:
        options = tuned(options, config.directory)
        super().__init__(options, config)
        self._cache = Cache(options.host_cache_size)
        self._stagers = Workers(self.max_in_flight, "stage")
        # Not in the background: with a full cache, the next optimizer step waits for these.
        self._writers = Workers(options.io_threads, "write")

    def prepare(self, snapshot: Snapshot) -> None:
        self._cache.warm(snapshot.size)
        snapshot.pin(self._cache.buffer)

    def write(self, snapshot: Snapshot, ticket: Ticket) -> Commit:
        return Stream(snapshot, ticket, self._cache, self._writers).run(self._stagers)

    def close(self) -> None:
        self._stagers.shutdown()
        self._writers.shutdown()
        self._cache.buffer.close()
