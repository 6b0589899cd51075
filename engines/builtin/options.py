"""Options that several built-in engines have."""

from __future__ import annotations

import os

from pydantic import Field

from engines.sdk import EngineOptions, Size


def _copy_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 4)


class WritingOptions(EngineOptions):
    io_threads: int = Field(default=4, ge=1, le=256)
    """How many blocks are hashed and written at once."""
    io_buffer_size: Size = Field(default=8 << 20, ge=1, le=1 << 30)
    """The size of a block. It is rounded up to what checksums and the storage need."""
    direct_io: bool = True
    """Bypass the page cache where the filesystem allows it."""


class ArenaOptions(WritingOptions):
    copy_threads: int = Field(default_factory=_copy_threads, ge=1, le=256)
    """How many threads copy the snapshot. By default one for each core, up to four."""
