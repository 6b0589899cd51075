"""One move, from both of its ends: the manifest, and then each rank's piece table and data files.

The receiver verifies every byte before it writes it, and that covers the sender's disk and the network alike.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from engines.format import manifest, names, table
from engines.format.documents import damaged
from engines.format.table import FileRecord
from engines.runtime.control import Control
from engines.runtime.memory import allocate
from engines.storage.location import Location
from engines.tiers.replicas.folders import remove_replica, replica_name
from engines.tiers.replicas.link import Link
from engines.tiers.replicas.stored import BLOCK, StoredCopy, blocks_of, verify_block


def send_part(link: Link, folder: Location, save: str, ranks: Sequence[int], control: Control) -> None:
    copy = StoredCopy(folder, save)
    ranks = sorted(ranks or copy.parts)
    link.send(copy.manifest_for(ranks), control)
    for rank in ranks:
        data, records = copy.table(rank)
        link.send(data, control)
        buffers = _two_buffers(records)
        for record in records:
            for _, block in copy.read(record, buffers):
                link.start(block)
                link.finish(control, leave=1)
        link.finish(control)


def receive_part(link: Link, tier: Location, save: str, job: str, sender: int, control: Control) -> None:
    source = f"rank {sender}'s copy of "
    whole = link.receive(control)
    summary, parts = manifest.decode_parts(whole, source + names.MANIFEST)
    if summary.id != save:
        raise damaged(source + names.MANIFEST, "it is the manifest of another save")
    folder = tier.child(replica_name(save, parts[0].rank, job))
    try:
        folder.make()
        for part in parts:
            name, data = names.table_file(save, part.rank), link.receive(control)
            records = table.decode(data, part, source + name).files
            buffers = _two_buffers(records)
            for record in records:
                _receive_file(link, folder, record, buffers, source + record.name, control)
            folder.write(name, data, durable=True)
        folder.sync()
        folder.write(names.MANIFEST, whole, durable=True)
        folder.sync()
    except Exception:
        remove_replica(folder)  # At once, since the tier may be full, and the next save needs the room.
        raise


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
