"""Placing the pieces that a rank writes in its data files."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engines.format.dtypes import DTYPES
from engines.format.header import piece_label, safetensors_header
from engines.format.regions import Region
from engines.format.table import FileSpec, encode_pieces

# safetensors refuses a header of over 100 MB.
_MAX_NAME_BYTES = 20_000_000
_SMALLEST_OWN_FILE, _MOST_OWN_FILES = 64 << 10, 128


class FileEntry(NamedTuple):
    """A piece to write: `region` of tensor `name`, which starts `skip` elements into its piece `source`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    region: Region
    source: int
    skip: int
    deferred: bool
    frozen: bool

    @property
    def size(self) -> int:
        return (self.region.stop - self.region.start) * DTYPES[self.dtype].size

    def label(self) -> tuple[str, tuple[int, ...]]:
        """The name and shape that the piece has inside a data file."""
        start, stop, box = self.region
        if box is None and stop - start == math.prod(self.shape):
            return self.name, self.shape
        whole_box = box is not None and stop - start == math.prod(box.sizes)
        return piece_label(self.name, self.region), box.sizes if box and whole_box else (stop - start,)


@dataclass(frozen=True)
class FileLayout:
    spec: FileSpec
    header: bytes
    entries: Sequence[FileEntry]
    deferred: bool


def lay_out(entries: Sequence[FileEntry], *, incremental: bool) -> list[FileLayout]:
    """Files that must be copied before `save()` returns come first."""
    groups: dict[Hashable, list[FileEntry]] = {}
    large = (
        max(_SMALLEST_OWN_FILE, sum(entry.size for entry in entries) // _MOST_OWN_FILES) if incremental else 0
    )
    name_bytes = 0
    for index, entry in enumerate(entries):
        name_bytes += len(entry.name) + 60
        key: Hashable = (entry.deferred, name_bytes // _MAX_NAME_BYTES)
        if incremental:
            # A file is linked only if all of it is unchanged, so what may change apart is kept apart.
            section = entry.name.partition("/")[0] if "/" in entry.name else ""
            key = index if entry.size >= large else (key, section, entry.frozen)
        groups.setdefault(key, []).append(entry)
    ordered = sorted(groups.values(), key=lambda group: group[0].deferred)
    # The file with the plain name should be the one with the weights.
    main = max(ordered, key=lambda group: sum(e.size for e in group)) if len(ordered) > 1 else None
    slots = itertools.count(main is not None)
    return [_file(0 if group is main else next(slots), group) for group in ordered]


def _file(slot: int, entries: list[FileEntry]) -> FileLayout:
    # Wider elements first, so that each piece is aligned with no gaps, which safetensors forbids.
    entries.sort(key=lambda entry: -DTYPES[entry.dtype].size)
    sizes, labels = [entry.size for entry in entries], [entry.label() for entry in entries]
    header = safetensors_header(
        (label, entry.dtype, shape, size)
        for entry, (label, shape), size in zip(entries, labels, sizes, strict=True)
    )
    *offsets, size = itertools.accumulate(sizes, initial=len(header))
    pieces = encode_pieces((entry.name, entry.region) for entry in entries)
    return FileLayout(FileSpec(slot, size, offsets, pieces), header, entries, entries[0].deferred)
