"""The width of the elements at each place in a data file."""

from __future__ import annotations

import bisect
import collections
import json

from engines.format.table import FileSpec


class Widths:
    """From the plan, so only roughly right for a file that an engine lays out by itself."""

    def __init__(self, spec: FileSpec) -> None:
        self._starts, self._widths = [0], [1]
        ends = [*spec.offsets[1:], spec.size]
        for (_, start, stop, _), low, high in zip(json.loads(spec.pieces), spec.offsets, ends, strict=False):
            if start < stop and low < high:
                width = next((w for w in (8, 4, 2) if w * (stop - start) <= high - low), 1)
                if width != self._widths[-1]:
                    self._starts.append(low)
                    self._widths.append(width)

    def of_most(self, low: int, high: int) -> int:
        """The width that most of the bytes from `low` to `high` belong to."""
        first, last = bisect.bisect_right(self._starts, low) - 1, bisect.bisect_left(self._starts, high)
        if last - first == 1:
            return self._widths[first]
        edges, shares = [low, *self._starts[first + 1 : last], high], collections.Counter[int]()
        for width, start, stop in zip(self._widths[first:last], edges, edges[1:], strict=False):
            shares[width] += stop - start
        return shares.most_common(1)[0][0]
