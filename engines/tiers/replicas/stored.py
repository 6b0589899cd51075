"""One folder's copy of a save, as the bytes that are stored and the checksums that they must have.

A tier's files are never compressed, so their piece tables describe the very bytes on the disk.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace

from engines.catalog.entries import Entry, read_table, reading
from engines.errors import CheckpointError
from engines.format import documents, manifest, names
from engines.format.checksums import chunk_sums
from engines.format.documents import damaged
from engines.format.table import FileRecord
from engines.runtime.control import Abandoned, Control
from engines.runtime.memory import allocate
from engines.storage.location import Location

BLOCK = 8 << 20
"""A multiple of every chunk size. A node holds four: two that it sends, and two that it receives."""


class StoredCopy:
    def __init__(self, folder: Location, save: str) -> None:
        self._folder, path = folder, folder.path(names.MANIFEST)
        with reading(path):
            self._manifest = folder.read(names.MANIFEST, documents.MAX_BYTES)
        self._summary, parts = manifest.decode_parts(self._manifest, path)
        if self._summary.id != save:
            raise damaged(path, "it is the manifest of another save")
        self.parts = {part.rank: part for part in parts}

    def manifest_for(self, ranks: Collection[int]) -> bytes:
        """That of a folder with only those ranks' files."""
        if self.parts.keys() == set(ranks):
            return self._manifest
        parts = [self.parts[rank] for rank in sorted(ranks)]
        summary = replace(self._summary, ranks=sorted(ranks))
        return manifest.encode(summary, parts, manifest.body_of(self._manifest))

    def table(self, rank: int) -> tuple[bytes, list[FileRecord]]:
        return read_table(self._folder, self._summary.id, self.parts[rank])


def read_blocks(
    folder: Location, record: FileRecord, buffers: Iterator[memoryview]
) -> Iterator[tuple[int, memoryview]]:
    """Each block of a file with its offset, in the next of `buffers`. They are not verified."""
    path = folder.path(record.name)
    with reading(path), contextlib.closing(folder.open(record.name)) as file:
        if file.size != record.size:
            raise damaged(path, f"it has {file.size:,} bytes, and should have {record.size:,}")
        for offset, length in blocks_of(record):
            block = next(buffers)[:length]
            if file.read_into(offset, block) != length:
                raise damaged(path, "it is truncated")
            yield offset, block


def verify_file(folder: Location, record: FileRecord, control: Control) -> None:
    for offset, block in read_blocks(folder, record, itertools.repeat(allocate(min(record.size, BLOCK)))):
        control.advance()
        verify_block(record, offset, block, folder.path(record.name))


def blocks_of(record: FileRecord) -> list[tuple[int, int]]:
    return [(offset, min(BLOCK, record.size - offset)) for offset in range(0, record.size, BLOCK)]


def verify_block(record: FileRecord, offset: int, block: memoryview, path: str) -> None:
    if chunk_sums(block, record.chunk) != record.sums_of(offset, len(block)):
        raise damaged(path, f"the block at byte {offset:,} fails its checksum")


def ranks_of(entry: Entry) -> list[int]:
    """The saving ranks whose files a listed folder has."""
    return list(entry.summary.ranks or range(entry.summary.world_size)) if entry.summary else []


def find_damage(folder: Location, save: str, rank: int, control: Control) -> CheckpointError | None:
    """Read all of one rank's files. What a tier cannot give back counts as damaged, whatever the cause."""
    try:
        for record in StoredCopy(folder, save).table(rank)[1]:
            verify_file(folder, record, control)
    except Abandoned:
        raise
    except CheckpointError as error:
        return error
    return None
