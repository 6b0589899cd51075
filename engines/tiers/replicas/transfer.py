"""One move, from both of its ends: the manifest, and then each rank's piece table and data files.

The receiver verifies every byte before it writes it, and that covers the sender's disk and the network alike.
It answers each table with the files that it needs, since it may have the same bytes from the save before.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from engines.errors import CorruptCheckpoint, StorageError
from engines.format import manifest, names, table
from engines.format.documents import damaged
from engines.format.table import FileRecord
from engines.runtime.control import Control
from engines.runtime.memory import allocate
from engines.storage.location import Location
from engines.tiers.replicas.folders import remove_replica, replica_name
from engines.tiers.replicas.link import Link
from engines.tiers.replicas.stored import BLOCK, StoredCopy, blocks_of, read_blocks, verify_block, verify_file


def send_part(link: Link, folder: Location, save: str, ranks: Sequence[int], control: Control) -> None:
    copy = StoredCopy(folder, save)
    ranks = sorted(ranks or copy.parts)
    link.send(copy.manifest_for(ranks), control)
    for rank in ranks:
        data, records = copy.table(rank)
        link.send(data, control)
        records = _agree_on_files(link, records, [False] * len(records), control)
        buffers = _two_buffers(records)
        for record in records:
            for _, block in read_blocks(folder, record, buffers):
                link.start(block)
                link.finish(control, leave=1)
        link.finish(control)


class Receiver:
    """Puts the parts that other nodes send in a tier, for the `job` that has its lease."""

    def __init__(self, tier: Location, job: str) -> None:
        self._tier, self._job = tier, job
        self._last: dict[int, dict[str, tuple[Location, FileRecord]]] = {}
        """For each saving rank, the files that came last, by their checksums."""

    def receive_part(self, link: Link, save: str, sender: int, control: Control) -> None:
        source = f"rank {sender}'s copy of "
        whole = link.receive(control)
        summary, parts = manifest.decode_parts(whole, source + names.MANIFEST)
        if summary.id != save:
            raise damaged(source + names.MANIFEST, "it is the manifest of another save")
        folder = self._tier.child(replica_name(save, parts[0].rank, self._job))
        try:
            folder.make()
            for part in parts:
                name, data = names.table_file(save, part.rank), link.receive(control)
                records = table.decode(data, part, source + name).files
                needs = [not self._reuse(folder, part.rank, record, control) for record in records]
                needed = _agree_on_files(link, records, needs, control)
                buffers = _two_buffers(needed)
                for record in needed:
                    _receive_file(link, folder, record, buffers, source + record.name, control)
                folder.write(name, data, durable=True)
                self._last[part.rank] = {record.sums: (folder, record) for record in records}
            folder.sync()
            folder.write(names.MANIFEST, whole, durable=True)
            folder.sync()
        except Exception:
            remove_replica(folder)  # At once, since the tier may be full, and the next save needs the room.
            raise

    def _reuse(self, folder: Location, rank: int, record: FileRecord, control: Control) -> bool:
        """Link an earlier file with the same bytes. It is read first, since damage must not be linked."""
        if (found := self._last.get(rank, {}).get(record.sums)) is None:
            return False
        earlier, same = found
        try:
            verify_file(earlier, same, control)
            folder.link(earlier, same.name, record.name)
        except (OSError, CorruptCheckpoint, StorageError):
            return False
        return True


def _agree_on_files(
    link: Link, records: list[FileRecord], needs: list[bool], control: Control
) -> list[FileRecord]:
    """Both ends get the files that the receiver `needs`."""
    if flags := bytearray(needs):
        link.start(memoryview(flags), back=True)
        link.finish(control)
    return list(itertools.compress(records, flags))


def _receive_file(
    link: Link,
    folder: Location,
    record: FileRecord,
    buffers: Iterator[memoryview],
    path: str,
    control: Control,
) -> None:
    blocks = [(offset, next(buffers)[:length]) for offset, length in blocks_of(record)]
    writer = folder.create(record.name, record.size)
    try:
        for _, block in blocks[:1]:
            link.start(block)
        for place, (offset, block) in enumerate(blocks, 1):
            link.finish(control)
            if place < len(blocks):
                link.start(blocks[place][1])
            verify_block(record, offset, block, path)
            writer.write(offset, block)
    except BaseException:
        writer.discard()
        raise
    writer.finish(record.size)


def _two_buffers(records: Sequence[FileRecord]) -> Iterator[memoryview]:
    """In turns, so that the disk works on one while the network has the other."""
    size = min(max((record.size for record in records), default=0), BLOCK)
    return itertools.cycle([allocate(size), allocate(size)])
