"""Reading blocks, verifying them, and only then copying them into their tensors."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch

from engines.catalog.entries import reading
from engines.compression.codec import Workspace
from engines.compression.reading import open_plain_bytes
from engines.errors import ConfigError, CorruptCheckpoint
from engines.format.checksums import MAX_CHUNK, SUM_SIZE, chunk_sums
from engines.format.documents import damaged
from engines.format.regions import Box, Region, boxes
from engines.format.table import FileRecord
from engines.reader.plan import Block, Move
from engines.reader.source import SavedFiles, passed_over
from engines.runtime.memory import address_of, copy_bytes, round_up
from engines.runtime.workers import Workers
from engines.staging.devices import Copies, HostBuffer, SideStreams
from engines.state.sharded import box_views
from engines.state.tensors import box_view, copy_elements
from engines.storage.direct import BLOCK
from engines.storage.location import FileReader, Location
from engines.tuning import choose, storage_kind, this_machine

T = TypeVar("T")
_MOST_IDLE_FILES = 32


class ReadOptions(NamedTuple):
    """What is `None` follows the machine and the storage."""

    threads: int | None = None
    block_size: int | None = None

    def check(self) -> None:
        """For values that did not come through a config."""
        limits = (("read_threads", self.threads, 256), ("read_block_size", self.block_size, 1 << 30))
        for key, value, most in limits:
            if value is not None and not (type(value) is int and 1 <= value <= most):
                raise ConfigError(f"{key} is {value!r}, but it must be a whole number from 1 to {most:,}.")


@dataclass
class _Slot:
    """A buffer, and the copies out of it."""

    buffer: HostBuffer = field(default_factory=lambda: HostBuffer(0))
    copies: Copies = field(default_factory=Copies)


class Transfer:
    """The threads, buffers and open files of a load. Its memory does not grow with the checkpoint."""

    def __init__(self, source: SavedFiles, options: ReadOptions) -> None:
        self._source = source
        path = source.folders[0].path() if source.folders else None
        tuning = choose(this_machine(), storage := "object" if source.remote else storage_kind(path))
        self.threads = options.threads or tuning.read_threads
        self.block_size = round_up(options.block_size or tuning.read_block_size, MAX_CHUNK)
        self.bytes_read = 0
        self._workers = Workers(self.threads, "read")
        # Two for each thread, which reads into one while a device copies from the other.
        self._slots = [[_Slot(), _Slot()] for _ in range(self.threads)]
        # Reads that start together tend to end together, and the disk would then idle while every thread
        # verifies. So only half of them read at once, and the others take over. A network is the slower side.
        self._disk = threading.Semaphore(-(-self.threads // 2) if storage == "local" else self.threads)
        self._streams = SideStreams(())
        self._lock = threading.Lock()
        self._open: dict[str, FileReader] = {}
        self._users: collections.Counter[str] = collections.Counter()
        self._bad: set[str] = set()
        self._workspace = Workspace()

    def close(self) -> None:
        self._workers.shutdown()
        for slot in itertools.chain(*self._slots):
            slot.copies.wait()
            slot.buffer.close()
        while self._open:
            self._open.popitem()[1].close()

    def each(self, function: Callable[[T], object], items: Iterable[T]) -> None:
        self._workers.each(lambda item, lane: function(item), items)

    def aim(self, blocks: Sequence[Block]) -> None:
        """On the caller's thread, before any copy: order ours after its work on the targets' devices."""
        moves = (move for block in blocks for move in block.moves)
        self._streams = SideStreams(move.target.data.device for move in moves)

    def pin(self, buffer: HostBuffer) -> None:
        """Pin a buffer that blocks will be placed from, if any goes to a GPU."""
        self._streams.pin(buffer)

    def check_files(self, blocks: Sequence[Block]) -> None:
        """Find missing and truncated files before anything live has been overwritten."""
        first = {(block.rank, block.file): block for block in blocks if self._source.copies_of(block.rank)}
        self.each(lambda block: self._from_any_copy(block, lambda file, path: None), first.values())

    def run(self, blocks: Sequence[Block], progress: Callable[[int], object] | None = None) -> None:
        def load(block: Block, lane: int) -> None:
            slots, size = self._slots[lane], round_up(block.high - block.low, BLOCK)
            if slots[0].copies.in_flight:
                slots.reverse()
            slot = slots[0]
            slot.copies.wait()
            if len(slot.buffer) < size:
                # A pinned buffer is made once, since releasing it waits for the whole device.
                small = size < self.block_size // 4 and not self._streams.cuda
                slot.buffer = HostBuffer(size if small else max(size, self.block_size))
            self.pin(slot.buffer)
            slot.copies = self.place(block, self.read(block, slot.buffer.view))
            if progress is not None:
                with self._lock:
                    progress(block.high - block.low)

        try:
            self._workers.each(load, blocks)
        finally:
            for slot in itertools.chain(*self._slots):
                slot.copies.wait()

    def read(self, block: Block, buffer: memoryview) -> memoryview:
        """The block's verified bytes, at the start of `buffer`."""
        size = block.high - block.low

        def attempt(file: FileReader, path: str) -> None:
            # A read of compressed data also decodes it, which needs no turn at the disk.
            with self._disk if block.record.frames is None else contextlib.nullcontext():
                count = file.read_into(block.low, buffer[: min(round_up(size, BLOCK), len(buffer))])
            with self._lock:
                self.bytes_read += block.record.stored_size_of(block.low, count)
            if count < size:
                raise damaged(path, "it is truncated")
            verify(block, buffer[:size], path)

        self._from_any_copy(block, attempt)
        return buffer[:size]

    def place(self, block: Block, data: memoryview) -> Copies:
        """`data` must stay as it is until the copies have ended."""
        origin = address_of(data) - block.low
        for low, high, address in block.runs:
            copy_bytes(address, origin + low, high - low)
        if not block.moves:
            return Copies()
        with self._streams.queue() as copies:
            for move in block.moves:
                start, stop = max(move.low, block.low), min(move.high, block.high)
                _scatter(move, start, data[start - block.low : stop - block.low])
        return copies

    def _from_any_copy(self, block: Block, action: Callable[[FileReader, str], None]) -> None:
        copies, problems = self._source.copies_of(block.rank), []
        for folder, part in copies:
            copy = folder.path(block.record.name)
            if copy in self._bad and folder is not copies[-1][0]:
                continue
            try:
                record = self._source.record_in(folder, part, block.file)
                with reading(path := folder.path(record.name)), self._file(folder, record) as file:
                    if file.size != block.record.size:
                        raise damaged(
                            path, f"it has {file.size:,} bytes, and should have {block.record.size:,}"
                        )
                    action(file, path)
            except CorruptCheckpoint as error:
                self._bad.add(copy)
                problems.append(error)
                continue
            passed_over(problems)
            return
        raise problems[0]

    @contextlib.contextmanager
    def _file(self, folder: Location, record: FileRecord) -> Iterator[FileReader]:
        """Files stay open, which keeps them readable if they are pruned, but never very many."""
        path = folder.path(record.name)
        with self._lock:
            self._users[path] += 1
            file = self._open.get(path)
        try:
            if file is None:
                opened = open_plain_bytes(folder, record, self._workspace)
                if (file := self._open.setdefault(path, opened)) is not opened:
                    opened.close()
            yield file
        finally:
            with self._lock:
                self._users[path] -= 1
                idle = [key for key in tuple(self._open) if not self._users[key]]
                for key in idle[: max(len(idle) - _MOST_IDLE_FILES, 0)]:
                    self._open.pop(key).close()


def verify(block: Block, data: memoryview, path: str) -> None:
    found, expected = chunk_sums(data, block.record.chunk), block.record.sums_of(block.low, len(data))
    if found != expected:
        chunk = next(at for at in range(len(found)) if found[at] != expected[at]) // SUM_SIZE
        raise damaged(
            path, f"the chunk at byte {block.low + chunk * block.record.chunk:,} fails its checksum"
        )


def _scatter(move: Move, start: int, data: memoryview) -> None:
    """Copy where shapes, strides, dtypes or devices differ. `data` is the file's bytes from `start` on."""
    stored, (region, _, offset) = move.stored, move.placed
    values = torch.frombuffer(data, dtype=stored.dtype)
    first = region.start + (start - offset) // stored.dtype.itemsize
    targets = list(box_views(move.target, stored.shape))
    for box, before in boxes(stored.shape, Region(first, first + len(values), region.box)):
        source = values[before : before + math.prod(box.sizes)].view(box.sizes)
        for target_box, view in targets:
            if (shared := box.intersect(target_box)) is not None:
                if view.is_cuda and not _within(source, box, shared).is_contiguous():
                    # torch would first gather the part on the host, in memory that is not pinned.
                    source = source.to(view.device, non_blocking=True)
                copy_elements(_within(view, target_box, shared), _within(source, box, shared))


def _within(tensor: torch.Tensor, box: Box, part: Box) -> torch.Tensor:
    offsets = tuple(at - origin for at, origin in zip(part.offsets, box.offsets, strict=True))
    return box_view(tensor, Box(offsets, part.sizes))
