"""Sorting the bytes of numbers by significance, since only the sign and the exponent of a float compress.

Elements are cut into a low and a high half, and the high halves are cut again until they are single bytes.
Each cut leaves a *plane*, so float32 has three: of its low 16 bits, its third byte and its top byte. Halves
are taken by casts, which numpy vectorizes. It copies strided bytes one at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from engines.format.checksums import MAX_CHUNK

Vector = np.ndarray[Any, Any]
_UNSIGNED = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}
_SAMPLE_RUNS, _RUN = 32, 64


class Planes:
    """For one thread. `data` and `out` hold whole elements, and at most `MAX_CHUNK` bytes."""

    def __init__(self) -> None:
        self._wide, self._planes = np.empty(2 * MAX_CHUNK, np.uint8), np.empty(2 * MAX_CHUNK, np.uint8)

    def split(self, data: memoryview, width: int) -> list[memoryview]:
        """The planes, lowest first. They are good until the next call."""
        values: Vector = np.frombuffer(data, _UNSIGNED[width])
        count, planes, used = len(values), [], 0
        while width > 1:
            width //= 2
            low, high = np.ndarray((2, count), _UNSIGNED[width], self._planes, used)
            shifted = np.ndarray(count, values.dtype, self._wide)
            np.copyto(low, values, "unsafe")
            np.copyto(high, np.right_shift(values, 8 * width, out=shifted), "unsafe")
            planes.append(low.data.cast("B"))
            values, used = high, used + 2 * count * width
        return [*planes, values.data]

    def join(self, planes: Sequence[bytes | memoryview], out: memoryview) -> None:
        *lower, top = planes
        if not lower:
            out[:] = top
            return
        values: Vector = np.frombuffer(top, np.uint8)
        count, width, used = len(values), 1, 0
        for plane in reversed(lower):
            kind = _UNSIGNED[2 * width]
            last = count * kind.itemsize == len(out)
            joined = np.frombuffer(out, kind) if last else np.ndarray(count, kind, self._planes, used)
            shifted = np.ndarray(count, kind, self._wide)
            np.copyto(shifted, values)
            np.left_shift(shifted, 8 * width, out=shifted)
            np.copyto(joined, np.frombuffer(plane, _UNSIGNED[width]))
            np.bitwise_or(joined, shifted, out=joined)
            values, width, used = joined, 2 * width, used + round(joined.nbytes / 8 + 1) * 8

    @staticmethod
    def sample(plane: memoryview) -> memoryview:
        """Short runs from all over a plane, or all of a small one."""
        step = len(plane) // _SAMPLE_RUNS // 8 * 8
        if step <= _RUN:
            return plane
        return memoryview(np.ndarray((_SAMPLE_RUNS, _RUN), np.uint8, plane, strides=(step, 1)).tobytes())
