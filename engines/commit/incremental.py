"""Reusing a file of the save before, if the new bytes are the same and the old ones are still sound."""

from __future__ import annotations

import contextlib
import logging
import threading

from engines.compression.codec import Workspace
from engines.compression.reading import open_plain_bytes
from engines.errors import CheckpointError, CorruptCheckpoint, SaveFailed
from engines.format import names, table
from engines.format.checksums import chunk_sums
from engines.format.manifest import Part
from engines.format.table import FileRecord
from engines.storage.location import FileReader, Location

log = logging.getLogger("engines")


class EarlierFile:
    def __init__(self, folder: Location, record: FileRecord, workspace: Workspace) -> None:
        self._folder, self.record, self._workspace = folder, record, workspace
        self.size = record.size
        self._reader: FileReader | None = None
        self._lock = threading.Lock()

    def holds(self, offset: int, length: int, sums: bytes) -> bool:
        """Whether the file has these very bytes. It is read, since damage must not be linked again."""
        if self.record.sums_of(offset, length) != sums:
            return False
        try:
            self.read(offset, length)
        except (OSError, CheckpointError) as error:
            log.warning("Writing unchanged data afresh: %s", error)
            return False
        return True

    def read(self, offset: int, length: int) -> memoryview:
        """Verified plain bytes, good until this thread's next call."""
        record, data = self.record, self._workspace.buffer("earlier", length)
        with contextlib.suppress(CorruptCheckpoint):
            with self._lock:
                reader = self._reader = self._reader or open_plain_bytes(
                    self._folder, record, self._workspace
                )
            if (
                reader.size == self.size
                and reader.read_into(offset, data) == length
                and chunk_sums(data, record.chunk) == record.sums_of(offset, length)
            ):
                return data
        path = self._folder.path(record.name)
        raise SaveFailed(f"{path}, which was to be copied, is damaged", path=path)

    def link_as(self, folder: Location, name: str) -> bool:
        try:
            folder.link(self._folder, self.record.name, name)
        except OSError as error:
            log.warning("Copying unchanged data, since it cannot be linked: %s", error)
            return False
        return True

    def close(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()


def earlier_files(
    folder: Location, save: str, part: Part, workspace: Workspace
) -> dict[tuple[str, int, int], EarlierFile]:
    """A rank's files in an earlier save, by their first piece. None if that save is gone or damaged."""
    name = names.table_file(save, part.rank)
    try:
        records = table.decode(folder.read(name, part.table_size + 1), part, folder.path(name)).files
    except (OSError, CheckpointError) as error:
        log.info("Saving in full: %s", error)
        return {}
    return {file.pieces[0][:3]: EarlierFile(folder, file, workspace) for file in records if file.pieces}
