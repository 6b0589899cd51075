"""Writing a data file as frames."""

from __future__ import annotations

import threading
import time
from typing import NamedTuple

from engines.compression.codec import Codec, Workspace
from engines.compression.registry import Installed
from engines.compression.widths import Widths
from engines.errors import SaveFailed
from engines.format.checksums import MAX_CHUNK, digest
from engines.format.table import FileSpec, Frames
from engines.runtime.memory import address_of, allocate, copy_bytes
from engines.storage.location import FileWriter

SMALLEST_FRAME = 256 << 10
"""Below this, the calls cost as much as the coding."""


class Tally:
    """What coding has cost and gained in one save."""

    def __init__(self) -> None:
        self.plain = self.stored = 0
        self.cpu_seconds = 0.0
        self._lock = threading.Lock()

    def add(self, *, plain: int, stored: int, cpu_seconds: float) -> None:
        with self._lock:
            self.plain += plain
            self.stored += stored
            self.cpu_seconds += cpu_seconds


class _Frame(NamedTuple):
    start: int
    length: int
    checksum: str


class FrameWriter(FileWriter):
    """Takes plain blocks, codes them on the calling thread, and appends them to `target`."""

    def __init__(
        self,
        target: FileWriter,
        spec: FileSpec,
        compressor: Installed,
        *,
        frame_size: int,
        planned: bool,
        workspace: Workspace,
        tally: Tally,
    ) -> None:
        """A file that is `planned` has exactly the size in `spec`."""
        self.alignment = frame_size
        self._target, self._compressor, self._workspace, self._tally = target, compressor, workspace, tally
        self._log, self._widths = _Log(target, workspace), Widths(spec)
        self._frames: dict[int, _Frame] = {}
        self._frame_count = -(-spec.size // frame_size) if planned else None
        self._proven = False

    def write(self, offset: int, data: memoryview) -> None:
        codec, started = self._workspace.codec(self._compressor), time.thread_time()
        out, used, coded = self._workspace.buffer("frames", len(data)), 0, {}
        for at in range(0, len(data), self.alignment):
            plain, low = data[at : at + self.alignment], offset + at
            length = codec.encode(plain, self._widths.of_most(low, low + len(plain)), out[used:])
            if not self._proven and length < len(plain):
                self._prove(codec, plain, out[used : used + length])
            coded[low] = _Frame(used, length, digest(out[used : used + length]))
            used += length
        self._tally.add(plain=len(data), stored=used, cpu_seconds=time.thread_time() - started)
        start = self._log.append(out[:used])
        self._frames.update({low: frame._replace(start=start + frame.start) for low, frame in coded.items()})
        if len(self._frames) == self._frame_count:
            self._log.flush()  # Files are finished only at the commit, and many tails would add up.

    def _prove(self, codec: Codec, plain: memoryview, frame: memoryview) -> None:
        """A compressor that loses data should fail the save, and not a load that comes weeks later."""
        decoded = self._workspace.buffer("one frame", MAX_CHUNK)[: len(plain)]
        codec.decode(frame, decoded)
        if digest(decoded) != digest(plain):
            name, package, _ = self._compressor
            raise SaveFailed(f'the compressor "{name}" from {package} does not give back what it was given')
        self._proven = True

    def finish(self, size: int) -> None:
        self._log.flush()
        self._target.finish(self._log.size)

    def discard(self) -> None:
        self._target.discard()

    def frames(self, extension: str) -> Frames:
        """For the piece table, once the file is finished. `extension` is that of the plain file."""
        frames = [frame for _, frame in sorted(self._frames.items())]
        return Frames(
            compressor=self._compressor.name,
            package=self._compressor.package,
            extension=extension,
            size=self.alignment,
            starts=[frame.start for frame in frames],
            lengths=[frame.length for frame in frames],
            sums="".join(frame.checksum for frame in frames),
        )


class _Log:
    """Appends runs of any length with no gaps, to a file that takes only aligned writes.

    The bytes after the last aligned offset are held back, and go out at the head of a later run. Only that
    hand-over is under the lock, so threads write at the same time.
    """

    def __init__(self, target: FileWriter, workspace: Workspace) -> None:
        self._target, self._workspace = target, workspace
        self._lock = threading.Lock()
        self._tail: memoryview | None = None
        self.size = 0

    def append(self, data: memoryview) -> int:
        """Returns the offset at which `data` is stored."""
        unit = self._target.alignment
        with self._lock:
            tail = self._tail = self._tail or allocate(unit)
            start, held = self.size, self.size % unit
            self.size += len(data)
            aligned = (held + len(data)) // unit * unit
            if not aligned:
                _copy(tail[held:], data)
                return start
            out = self._workspace.buffer("aligned", aligned)
            _copy(out, tail[:held])
            _copy(tail, data[aligned - held :])
        _copy(out[held:], data[: aligned - held])
        self._target.write(start - held, out)
        return start

    def flush(self) -> None:
        """Write the tail, after the last `append`."""
        with self._lock:
            tail, self._tail = self._tail, None
        if tail is not None and (held := self.size % self._target.alignment):
            self._target.write(self.size - held, tail[:held])


def _copy(target: memoryview, source: memoryview) -> None:
    if source:
        copy_bytes(address_of(target), address_of(source), len(source))
