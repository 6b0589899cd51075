"""xxh3-64 over whole small files, and over each chunk of a data file so that partial reads are verified."""

from __future__ import annotations

import xxhash

SUM_SIZE = 8
MIN_CHUNK, MAX_CHUNK = 64 << 10, 1 << 20


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def chunk_size_for(file_size: int) -> int:
    """About a thousand chunks a file: few enough to be cheap, and small enough for partial reads."""
    return min(max(1 << (file_size >> 10).bit_length(), MIN_CHUNK), MAX_CHUNK)


def chunk_sums(data: memoryview, chunk: int) -> bytes:
    """The sums of the chunks of `data`, which starts at a chunk's start."""
    return b"".join([xxhash.xxh3_64_digest(data[at : at + chunk]) for at in range(0, len(data), chunk)])
