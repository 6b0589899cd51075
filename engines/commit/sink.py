"""A data file being written. Every byte passes through here, and is checksummed on its way."""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from engines.commit.incremental import EarlierFile
from engines.compression.policy import Policy
from engines.compression.writing import FrameWriter
from engines.errors import SaveFailed
from engines.format import names, table
from engines.format.checksums import chunk_size_for, chunk_sums
from engines.format.table import FileSpec, Frames
from engines.runtime.control import Control
from engines.runtime.memory import round_up
from engines.storage.location import FileWriter, Location

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_STREAM_STEP = 8 << 20


class Sink:
    """Takes the bytes of one file in blocks, in any order and from any thread."""

    def __init__(
        self,
        folder: Location,
        name: str,
        spec: FileSpec,
        control: Control,
        *,
        direct: bool,
        planned: bool,
        earlier: EarlierFile | None,
        policy: Policy,
    ) -> None:
        """`name` is that of the plain file."""
        self.name, self.spec = names.with_extension(name, names.FRAMES) if policy.compresses else name, spec
        self._extension, self._policy = names.extension_of(name), policy
        self._folder, self._control, self._direct, self._earlier = folder, control, direct, earlier
        self._planned = planned
        self._chunk = chunk_size_for(spec.size)
        self._sums: dict[int, tuple[int, bytes]] = {}
        self._same: list[tuple[int, int]] = []
        self._lock = threading.Lock()
        self._writer: FileWriter | None = None
        self._closed = False
        self.record: bytes | None = None
        self.frames: Frames | None = None
        self.size = self.bytes_written = 0
        # A local file that may turn out unchanged is not created until it differs.
        unit = self._open().alignment if earlier is None or folder.remote else 1
        self.alignment = max(policy.alignment(self._chunk), unit)
        """Each block starts at a multiple of this, and ends at one or at the end of the file."""

    def blocks(self, size: int) -> Iterator[tuple[int, int]]:
        """The offset and length of each block of about `size` bytes."""
        size = round_up(size, self.alignment)
        return ((at, min(size, self.spec.size - at)) for at in range(0, self.spec.size, size))

    def write(self, offset: int, block: ReadableBuffer) -> None:
        """The caller may reuse the memory once this returns. Page-aligned memory allows direct I/O."""
        data = memoryview(block).cast("B")
        if offset % self.alignment or offset in self._sums:
            raise SaveFailed(
                f"the engine wrote twice at offset {offset}, or that is no multiple of {self.alignment}",
                path=self._folder.path(self.name),
            )
        self._control.advance()
        if not data:
            return
        sums = chunk_sums(data, self._chunk)
        if self._earlier and not self.bytes_written and self._earlier.holds(offset, len(data), sums):
            self._same.append((offset, len(data)))
        else:
            self._store(offset, data)
        self._sums[offset] = (len(data), sums)

    def stream(self, offset: int = 0) -> SinkStream:
        """A file object that takes writes of any size from `offset` on. Close it to write its last block."""
        return SinkStream(self, offset)

    def finish(self, offsets: Sequence[int] | None = None) -> None:
        """Make the file durable. One in a format of the engine's own says where it put each piece."""
        if self.record is not None:
            return
        path, sums = self._folder.path(self.name), []
        for offset, (length, block_sums) in sorted(self._sums.items()):
            if offset != self.size:
                raise SaveFailed(f"the engine's blocks do not meet at byte {self.size}", path=path)
            self.size += length
            sums.append(block_sums)
        if self._planned and self.size != self.spec.size:
            raise SaveFailed(f"the engine wrote {self.size} bytes of {self.spec.size}", path=path)
        if not self._planned and (offsets is None or len(offsets) != len(self.spec.offsets)):
            raise SaveFailed("the engine did not give finish() the offset of each piece", path=path)
        if not self._link():
            if self._earlier is not None:
                for offset, length in self._same:
                    self._store(offset, self._earlier.read(offset, length))
                    self._control.advance()
            writer = self._open()
            writer.finish(self.size)
            self._writer = None
            if isinstance(writer, FrameWriter):
                self.frames = writer.frames(self._extension)
                self.bytes_written = sum(self.frames.lengths)
        self.close()
        spec = self.spec if offsets is None else self.spec._replace(offsets=offsets)
        self.record = table.encode_file(spec, self.name, self.size, self._chunk, b"".join(sums), self.frames)

    def close(self) -> None:
        with self._lock:
            writer, self._writer, self._closed = self._writer, None, True
        if writer is not None:
            writer.discard()
        if self._earlier is not None:
            self._earlier.close()

    def _store(self, offset: int, data: memoryview) -> None:
        with self._lock:
            self.bytes_written += len(data)
        self._open().write(offset, data)

    def _open(self) -> FileWriter:
        with self._lock:
            if self._closed:
                raise SaveFailed("the engine wrote to a finished file", path=self._folder.path(self.name))
            if self._writer is None:
                with contextlib.ExitStack() as undo:
                    file = self._folder.create(self.name, self.spec.size, direct=self._direct)
                    undo.callback(file.discard)
                    self._writer = self._policy.wrap(
                        file, self.spec, chunk=self._chunk, planned=self._planned
                    )
                    undo.pop_all()
            return self._writer

    def _link(self) -> bool:
        if self._earlier is None or self.bytes_written or self._earlier.size != self.size:
            return False
        if self._writer is not None:
            self._writer.discard()
            self._writer = None
        # Under `auto` the earlier file may have another form than this one would get.
        frames = self._earlier.record.frames
        name = names.with_extension(self.name, self._extension if frames is None else names.FRAMES)
        if linked := self._earlier.link_as(self._folder, name):
            self.name, self.frames = name, frames
        return linked


class SinkStream(io.RawIOBase):
    """Gathers small writes into blocks, and passes whole blocks on without a copy."""

    def __init__(self, sink: Sink, offset: int) -> None:
        self._sink, self._offset = sink, offset
        self._partial = bytearray()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset + len(self._partial)

    def write(self, data: ReadableBuffer, /) -> int:
        view = rest = memoryview(data).cast("B")
        unit = self._sink.alignment
        if self._partial:
            room = unit - len(self._partial)
            self._partial += rest[:room]
            rest = rest[room:]
            if len(self._partial) == unit:
                self._pass_partial()
        while len(rest) >= unit:
            count = min(len(rest) // unit * unit, round_up(_STREAM_STEP, unit))
            self._pass(rest[:count])
            rest = rest[count:]
        self._partial += rest
        return len(view)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._pass_partial()

    def __del__(self) -> None:
        """A stream that is dropped unclosed belongs to a failed save, and must not write any more."""

    def _pass_partial(self) -> None:
        partial, self._partial = self._partial, bytearray()
        if partial:
            self._pass(memoryview(partial))

    def _pass(self, block: memoryview) -> None:
        self._sink.write(self._offset, block)
        self._offset += len(block)
