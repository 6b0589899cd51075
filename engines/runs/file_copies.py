"""The data files and piece tables of a copy. Each file is verified as it is read, and again once written.

A finished file is described by a small table of its own, until its rank's piece table takes that place. So a
later attempt can verify the file and keep it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence

from engines.catalog.entries import read_table, reading
from engines.commit.incremental import EarlierFile
from engines.commit.sink import Sink
from engines.compression.codec import Workspace
from engines.compression.policy import Policy
from engines.errors import CorruptCheckpoint, SaveFailed, StorageError
from engines.format import documents, names, table
from engines.format.checksums import digest
from engines.format.manifest import Part
from engines.format.table import FileRecord
from engines.runtime.control import Control
from engines.runtime.memory import round_up
from engines.runtime.workers import Workers
from engines.storage.location import Location

Progress = Callable[[int, int], object]
_BLOCK, _THREADS = 4 << 20, 8
_DONE = "done"


class _Reader:
    """Reads whole files in blocks, on several threads, and counts their stored bytes."""

    def __init__(self, control: Control) -> None:
        self.workspace, self._workers, self._control = Workspace(), Workers(_THREADS, "copy"), control
        self._lock, self._done, self._total = threading.Lock(), 0.0, 0
        self._progress: Progress | None = None

    def expect(self, total: int, progress: Progress | None) -> None:
        self._total, self._progress = total, progress
        self.count(0)

    def count(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            if self._progress is not None:
                self._progress(min(round(self._done), self._total), self._total)

    def read(self, folder: Location, record: FileRecord, worth: float, sink: Sink | None = None) -> None:
        """`worth` is what the whole file adds to the progress."""
        path = folder.path(record.name)
        size = round_up(_BLOCK, max(record.chunk, sink.alignment if sink else 1))

        def read_block(offset: int, _: int) -> None:
            try:
                with reading(path):
                    data = file.read(offset, min(size, record.size - offset))
            except SaveFailed:
                raise documents.damaged(path, "it does not match its checksums") from None
            if sink is not None:
                sink.write(offset, data)
            self._control.advance()
            self.count(worth * len(data) / record.size)

        with contextlib.closing(EarlierFile(folder, record, self.workspace)) as file:
            self._workers.each(read_block, range(0, record.size, size))

    def close(self) -> None:
        self._workers.shutdown()


def verify(folder: Location, save: str, parts: Sequence[Part], progress: Progress | None) -> None:
    with contextlib.closing(_Reader(Control())) as reader:
        reader.expect(sum(part.data_size for part in parts), progress)
        for part in parts:
            for record in read_table(folder, save, part)[1]:
                reader.read(folder, record, record.stored_size)


class FileCopies:
    def __init__(
        self, source: Location, folder: Location, save: str, compression: str, control: Control
    ) -> None:
        self._source, self._folder, self._save, self._control = source, folder, save, control
        self._found: dict[str, set[str]] = {}
        """What earlier attempts left, by the start that all of a rank's names share."""
        for name in folder.names():
            if name.startswith(f"{save}-rank") and names.parse(name):
                rank = name.partition("-rank")[2].partition(".")[0].partition("-")[0]
                self._found.setdefault(f"{save}-rank{rank}", set()).add(name)
        self._reader = _Reader(control)
        self._policy = Policy(compression, self._reader.workspace)
        self.written = self.reused = 0

    def close(self) -> None:
        self._reader.close()

    def copy(self, parts: Sequence[Part], progress: Progress | None) -> list[Part]:
        total = sum(part.data_size for part in parts)
        self._reader.expect(total, progress)
        self._policy.settle(self._folder, names.data_file(self._save, parts[0].rank, 0, "probe"), total)
        copied = [self._copy_part(part) for part in parts]
        self._policy.conclude()
        return copied

    def _copy_part(self, part: Part) -> Part:
        folder, table_name = self._folder, names.table_file(self._save, part.rank)
        data, originals = read_table(self._source, self._save, part)
        present = self._found.get(table_name.removesuffix(".json"), set())
        earlier = self._described(present)
        copies = []
        for original in originals:
            slot = names.slot_of(original.name)
            if (copy := earlier.get(slot)) is not None and self._is_intact(copy, original):
                self.reused += copy.stored_size
            else:
                # With the table, which would otherwise pass for finished while a file is being replaced.
                folder.delete(
                    *(name for name in present if names.slot_of(name) == slot or name == table_name)
                )
                copy = self._copy_file(original, part.rank)
                self.written += copy.stored_size
                if original is not originals[-1]:
                    present.add(note := names.data_file(self._save, part.rank, slot, _DONE))
                    folder.write(note, _table_of([copy], table.encode_per_rank(tensors=[], values={})))
            copies.append(copy)
        data = _table_of(copies, table.per_rank_of(data))
        folder.write(table_name, data, durable=True)
        copied = table.part_for(part.rank, data, [(copy.size, copy.frames) for copy in copies])
        read_table(folder, self._save, copied)
        folder.delete(*(present - {table_name, *(copy.name for copy in copies)}))
        return copied

    def _described(self, present: set[str]) -> dict[int, FileRecord]:
        """By slot, the files that an earlier attempt finished."""
        records: dict[int, FileRecord] = {}
        for name in present:
            if names.extension_of(name) in ("json", _DONE):
                with contextlib.suppress(FileNotFoundError, CorruptCheckpoint):
                    files = _decode(self._folder.read(name, documents.MAX_BYTES), name)
                    records |= {
                        names.slot_of(record.name): record for record in files if record.name in present
                    }
        return records

    def _is_intact(self, copy: FileRecord, original: FileRecord) -> bool:
        if not self._policy.accepts(copy) or copy.spec() != original.spec():
            return False
        if copy.chunk == original.chunk and copy.sums != original.sums:
            return False
        try:
            self._reader.read(self._folder, copy, 0)
        except CorruptCheckpoint:
            return False
        self._reader.count(original.stored_size)
        return True

    def _copy_file(self, original: FileRecord, rank: int) -> FileRecord:
        extension = original.plain_extension
        sink = Sink(
            self._folder,
            names.data_file(self._save, rank, names.slot_of(original.name), extension),
            original.spec(),
            self._control,
            direct=True,
            planned=extension == "safetensors",
            earlier=None,
            policy=self._policy,
        )
        with contextlib.closing(sink):
            self._reader.read(self._source, original, original.stored_size * 0.75, sink)
            sink.finish(original.offsets)
        per_rank = table.encode_per_rank(tensors=[], values={})
        (copy,) = _decode(table.encode([sink.record or b""], per_rank), sink.name)
        try:
            self._reader.read(self._folder, copy, original.stored_size * 0.25)
        except CorruptCheckpoint:
            raise StorageError(
                f"{self._folder.path(copy.name)} does not read back as it was written, so the copy is not "
                "committed. Check that storage, and copy again."
            ) from None
        return copy


def _decode(data: bytes, path: str) -> list[FileRecord]:
    return table.decode(data, Part(0, len(data), digest(data), 0), path).files


def _table_of(records: Sequence[FileRecord], per_rank: bytes) -> bytes:
    files = [
        table.encode_file(
            each.spec(), each.name, each.size, each.chunk, bytes.fromhex(each.sums), each.frames
        )
        for each in records
    ]
    return table.encode(files, per_rank)
