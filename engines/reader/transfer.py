"""Reading blocks, verifying them, and only then copying them into their tensors."""

from __future__ import annotations

import collections
import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from engines.catalog.entries import reading
from engines.errors import CorruptCheckpoint
from engines.format.checksums import SUM_SIZE, chunk_sums
from engines.format.documents import damaged
from engines.format.regions import Box, Region, boxes
from engines.reader.plan import Block, Move, fills_its_box
from engines.reader.source import Source, passed_over
from engines.staging.devices import HostBuffer, SideStreams
from engines.state.sharded import Piece
from engines.state.tensors import box_view, copy_elements
from engines.storage.direct import BLOCK
from engines.storage.location import FileReader, Location
from engines.storage.memory import address_of, copy_bytes, round_up
from engines.workers import Workers

T = TypeVar("T")
LOCAL_BLOCK, REMOTE_BLOCK = 4 << 20, 8 << 20
_THREADS = 4
_MOST_IDLE_FILES = 32


class Transfer:
    """The threads, buffers and open files of a load. Its memory does not grow with the checkpoint."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.block_size = REMOTE_BLOCK if source.remote else LOCAL_BLOCK
        self.bytes_read = 0
        self._workers = Workers(_THREADS, "read")
        self._ring = [HostBuffer(0) for _ in range(_THREADS)]
        self._streams = SideStreams(())
        self._lock = threading.Lock()
        self._open: dict[str, FileReader] = {}
        self._users: collections.Counter[str] = collections.Counter()
        self._bad: set[str] = set()

    def close(self) -> None:
        self._workers.shutdown()
        for buffer in self._ring:
            buffer.close()
        while self._open:
            self._open.popitem()[1].close()

    def each(self, function: Callable[[T], object], items: Iterable[T]) -> None:
        self._workers.each(lambda item, lane: function(item), items)

    def aim(self, blocks: Sequence[Block]) -> None:
        """On the caller's thread, before any copy: order ours after its work on the targets' devices."""
        moves = (move for block in blocks for move in block.moves if not move.address)
        self._streams = SideStreams(move.target.data.device for move in moves)

    def check_files(self, blocks: Sequence[Block]) -> None:
        """Find missing and truncated files before anything live has been overwritten."""
        first = {(block.rank, block.file): block for block in blocks if self._source.copies_of(block.rank)}
        self.each(lambda block: self._from_any_copy(block, lambda file, path: None), first.values())

    def run(self, blocks: Sequence[Block], progress: Callable[[int], object] | None = None) -> None:
        def load(block: Block, lane: int) -> None:
            size = round_up(block.high - block.low, BLOCK)
            if len(self._ring[lane]) < size:
                self._ring[lane] = HostBuffer(
                    size if size < self.block_size // 4 else max(size, self.block_size)
                )
            self._streams.pin(self._ring[lane])
            self.place(block, self.read(block, self._ring[lane].view))
            if progress is not None:
                with self._lock:
                    progress(block.high - block.low)

        self._workers.each(load, blocks)

    def read(self, block: Block, buffer: memoryview) -> memoryview:
        """The block's verified bytes, at the start of `buffer`."""
        size = block.high - block.low

        def attempt(file: FileReader, path: str) -> None:
            count = file.read_into(block.low, buffer[: min(round_up(size, BLOCK), len(buffer))])
            with self._lock:
                self.bytes_read += count
            if count < size:
                raise damaged(path, "it is truncated")
            verify(block, buffer[:size], path)

        self._from_any_copy(block, attempt)
        return buffer[:size]

    def place(self, block: Block, data: memoryview) -> None:
        address, low, high, awkward = address_of(data) - block.low, block.low, block.high, []
        for move in block.moves:
            start, stop = max(move.low, low), min(move.high, high)
            if move.address:
                copy_bytes(move.address + start - move.low, address + start, stop - start)
            else:
                awkward.append((move, start, data[start - low : stop - low]))
        if awkward:
            with self._streams.use():
                for move, start, part in awkward:
                    _scatter(move, start, part)

    def _from_any_copy(self, block: Block, action: Callable[[FileReader, str], None]) -> None:
        folders, problems = [folder for folder, _ in self._source.copies_of(block.rank)], []
        for folder in folders:
            path = folder.path(block.record.name)
            if path in self._bad and folder is not folders[-1]:
                continue
            try:
                with reading(path), self._file(folder, block.record.name) as file:
                    if file.size != block.record.size:
                        raise damaged(
                            path, f"it has {file.size:,} bytes, and should have {block.record.size:,}"
                        )
                    action(file, path)
            except CorruptCheckpoint as error:
                self._bad.add(path)
                problems.append(error)
                continue
            passed_over(problems)
            return
        raise problems[0]

    @contextlib.contextmanager
    def _file(self, folder: Location, name: str) -> Iterator[FileReader]:
        """Files stay open, which keeps them readable if they are pruned, but never very many."""
        path = folder.path(name)
        with self._lock:
            self._users[path] += 1
            file = self._open.get(path)
        try:
            if file is None:
                opened = folder.open(name)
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
    targets = list(_views(move.target, stored.shape))
    for box, before in boxes(stored.shape, Region(first, first + len(values), region.box)):
        source = values[before : before + math.prod(box.sizes)].view(box.sizes)
        for target_box, view in targets:
            if (shared := box.intersect(target_box)) is not None:
                copy_elements(_within(view, target_box, shared), _within(source, box, shared))


def _views(target: Piece, shape: tuple[int, ...]) -> Iterator[tuple[Box, torch.Tensor]]:
    data, box, start = target
    if fills_its_box(target, shape):
        yield box or Box((0,) * len(shape), shape), data
        return
    for part, before in boxes(shape, Region(start, start + data.numel(), box)):
        yield part, data.view(-1)[before : before + math.prod(part.sizes)].view(part.sizes)


def _within(tensor: torch.Tensor, box: Box, part: Box) -> torch.Tensor:
    offsets = tuple(at - origin for at, origin in zip(part.offsets, box.offsets, strict=True))
    return box_view(tensor, Box(offsets, part.sizes))
