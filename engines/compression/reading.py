"""Reading the plain bytes of a data file, however it is stored."""

from __future__ import annotations

from collections.abc import Iterator

from engines.compression.codec import Workspace
from engines.compression.registry import needed_for
from engines.errors import CompressorError, printable
from engines.format.checksums import MAX_CHUNK, chunk_sums, digest
from engines.format.documents import damaged
from engines.format.table import FileRecord, Frames
from engines.runtime.memory import round_up
from engines.storage.direct import BLOCK
from engines.storage.location import FileReader, Location


def open_plain_bytes(folder: Location, record: FileRecord, workspace: Workspace) -> FileReader:
    """A compressed file raises `CorruptCheckpoint` or `CompressorError` for what it cannot decode."""
    if record.frames is None:
        return folder.open(record.name)
    return _FrameReader(folder, record, record.frames, workspace)


class _FrameReader(FileReader):
    def __init__(self, folder: Location, record: FileRecord, frames: Frames, workspace: Workspace) -> None:
        self.size, self._path = record.size, folder.path(record.name)
        self._record, self._frames, self._workspace = record, frames, workspace
        self._compressor = needed_for(frames, self._path)
        self._proven = False
        self._file = folder.open(record.name)
        if (found := self._file.size) != record.stored_size:
            self.close()
            raise damaged(self._path, f"it has {found:,} bytes, and should have {record.stored_size:,}")

    def read_into(self, offset: int, buffer: memoryview) -> int:
        step, end = self._frames.size, min(offset + len(buffer), self.size)
        if end <= offset:
            return 0
        for index, frame in self._stored(range(offset // step, -(-end // step))):
            low, high = index * step, min((index + 1) * step, self.size)
            if offset <= low and high <= end:
                self._decode(index, frame, buffer[low - offset : high - offset])
                continue
            plain = self._workspace.buffer("one frame", MAX_CHUNK)[: high - low]
            self._decode(index, frame, plain)
            start, stop = max(low, offset), min(high, end)
            buffer[start - offset : stop - offset] = plain[start - low : stop - low]
        return end - offset

    def close(self) -> None:
        self._file.close()

    def _stored(self, wanted: range) -> Iterator[tuple[int, memoryview]]:
        """Those frames as they are stored, with one read for each run of neighbours."""
        starts, lengths = self._frames.starts, self._frames.lengths
        runs: list[list[int]] = []
        for index in sorted(wanted, key=starts.__getitem__):
            if runs and starts[index] == starts[runs[-1][-1]] + lengths[runs[-1][-1]]:
                runs[-1].append(index)
            else:
                runs.append([index])
        for run in runs:
            # Whole pages, for direct I/O.
            low, high = starts[run[0]] // BLOCK * BLOCK, starts[run[-1]] + lengths[run[-1]]
            data = self._workspace.buffer("frames", round_up(high - low, BLOCK))
            if self._file.read_into(low, data) < high - low:
                raise damaged(self._path, "it is truncated")
            for index in run:
                yield index, data[starts[index] - low :][: lengths[index]]

    def _decode(self, index: int, frame: memoryview, out: memoryview) -> None:
        record, where = self._record, f"the frame at byte {self._frames.starts[index]:,}"
        if digest(frame) != self._frames.sum_of(index):
            raise damaged(self._path, f"{where} fails its checksum")
        try:
            self._workspace.codec(self._compressor).decode(frame, out)
            # Callers verify all plain bytes, but would take a faulty compressor for damage, and fall back.
            if not self._proven and len(frame) < len(out):
                if chunk_sums(out, record.chunk) != record.sums_of(index * self._frames.size, len(out)):
                    raise ValueError("it gives other bytes than were saved")
                self._proven = True
        except Exception as error:
            name, package, _ = self._compressor
            raise CompressorError(
                f'In {self._path}, {where} is as it was written, but the compressor "{name}" from {package} '
                f"cannot decode it: {printable(error)}. Install the version that wrote it."
            ) from error
