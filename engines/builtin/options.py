"""Options that several built-in engines have."""

from __future__ import annotations

from pydantic import Field

from engines.sdk import EngineOptions, Size, tuned


class _Copying(EngineOptions):
    copy_threads: int = 1


def _copy_threads() -> int:
    return tuned(_Copying(), None).copy_threads


class WritingOptions(EngineOptions):
    io_threads: int = Field(default=4, ge=1, le=256)
    """How many blocks are hashed and written at once. Unless set, it follows the cores and the storage."""
    io_buffer_size: Size = Field(default=8 << 20, ge=1, le=1 << 30)
    """The size of a block. It is rounded up to what checksums and the storage need. Unless set, it
    is doubled on a network filesystem."""
    direct_io: bool = True
    """Bypass the page cache where the filesystem allows it."""


class ArenaOptions(WritingOptions):
    copy_threads: int = Field(default_factory=_copy_threads, ge=1, le=256)
    """How many threads copy the snapshot. By default one for each of the rank's cores, up to eight."""
