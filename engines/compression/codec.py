"""The bytes of one frame, as docs/format.md lays them out."""

from __future__ import annotations

import struct
import threading

from engines.compression.registry import Installed
from engines.runtime.memory import HUGE_PAGE, allocate, round_up

_PLANE_WIDTHS = {1: (1,), 2: (1, 1), 4: (2, 1, 1), 8: (4, 2, 1, 1)}
_HEADERS = {width: struct.Struct(f"<B{len(planes)}I") for width, planes in _PLANE_WIDTHS.items()}
_WORTHWHILE = 0.95
"""The size to which a sample of a plane must shrink for the whole plane to be tried."""


class Codec:
    """One thread's coder of frames."""

    def __init__(self, compressor: Installed) -> None:
        from engines.compression.planes import Planes  # Not before it is needed, since it imports numpy.

        self._compressor, self._planes = compressor.make(), Planes()

    def encode(self, plain: memoryview, width: int, out: memoryview) -> int:
        """Put the frame at the start of `out`, and return its length, which is never more than `plain`'s.

        `width` is that of most of its elements. A wrong one costs only space.
        """
        whole = len(plain) // width * width
        *lower, top = self._planes.split(plain[:whole], width)
        coded = [self._shorter(plane) if self._promising(plane) else plane for plane in lower]
        coded.append(self._shorter(top))
        parts = [_HEADERS[width].pack(width, *map(len, coded)), *coded, plain[whole:]]
        at = 0
        for part in parts if sum(map(len, parts)) < len(plain) else [plain]:
            out[at : at + len(part)] = part
            at += len(part)
        return at

    def decode(self, frame: memoryview, out: memoryview) -> None:
        """Fill `out`, which has the frame's plain size. A frame that does not fit raises."""
        if len(frame) == len(out):
            out[:] = frame
            return
        if (header := _HEADERS.get(frame[0])) is None or len(frame) < header.size:
            raise ValueError("it has no valid header")
        width, *lengths = header.unpack_from(frame)
        count, rest = divmod(len(out), width)
        if header.size + sum(lengths) + rest != len(frame):
            raise ValueError("its planes do not make up its length")
        at, planes = header.size, []
        for length, plane_width in zip(lengths, _PLANE_WIDTHS[width], strict=True):
            data, size = frame[at : at + length], count * plane_width
            planes.append(data if length == size else self._compressor.decompress(data, size))
            if len(planes[-1]) != size:
                raise ValueError(f"a plane has {len(planes[-1]):,} bytes, and should have {size:,}")
            at += length
        self._planes.join(planes, out[: count * width])
        out[count * width :] = frame[at:]

    def _promising(self, plane: memoryview) -> bool:
        """Low bits are noise, unless the values are sparse, small integers or were rounded."""
        sample = self._planes.sample(plane)
        return len(self._shorter(sample)) < _WORTHWHILE * len(sample)

    def _shorter(self, plane: memoryview) -> bytes | memoryview:
        coded = self._compressor.compress(plane) if plane else b""
        return coded if len(coded) < len(plane) else plane


class Workspace(threading.local):
    """The codecs and buffers of each thread that works on one save or load, whatever the file."""

    def __init__(self) -> None:
        self._codecs: dict[str, Codec] = {}
        self._buffers: dict[str, memoryview] = {}

    def codec(self, compressor: Installed) -> Codec:
        if compressor.name not in self._codecs:
            self._codecs[compressor.name] = Codec(compressor)
        return self._codecs[compressor.name]

    def buffer(self, purpose: str, size: int) -> memoryview:
        """Page-aligned memory, good until this thread's next call for that purpose."""
        if purpose not in self._buffers or len(self._buffers[purpose]) < size:
            self._buffers[purpose] = allocate(size if size < HUGE_PAGE // 2 else round_up(size, HUGE_PAGE))
        return self._buffers[purpose][:size]
