"""Tensors that are read when their turn comes, so that a conversion holds only one or a few at a time."""

from __future__ import annotations

import io
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from engines.errors import CorruptCheckpoint
from engines.format.regions import strides
from engines.state.sharded import Computed
from engines.trees import map_leaves, walk

Progress = Callable[[int, int], object]
_PART_BYTES = 16 << 20


@dataclass(eq=False)
class Lazy(Computed):
    """A `Computed` tensor that may also be read in parts. One object under two keys is a tie."""

    read_range: Callable[[int, torch.Tensor], None] | None = None
    """Fills a flat tensor with the elements from an index on, without reading the rest."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def is_plain_float(self) -> bool:
        """One-byte floats are quantized, and mean nothing without their scales."""
        return self.dtype.is_floating_point and self.dtype.itemsize > 1

    def fill(self, start: int, out: torch.Tensor) -> None:
        if self.read_range is not None and out.dtype == self.dtype:
            self.read_range(start, out)
        else:
            out.copy_(self.compute().reshape(-1)[start : start + len(out)])

    def __setstate__(self, state: object) -> None:
        # Unpicklers hand these out, and a pickle may set attributes of whatever it is given.
        raise TypeError("a tensor takes no pickled state")


@dataclass
class Extent:
    """Bytes of a file. They are read and never mapped, since mapped pages count as resident memory."""

    path: Path
    offset: int
    nbytes: int
    data: bytes | None = None
    """What stands for the file's contents, where they had to be fetched or decompressed."""

    def read_into(self, at: int, out: torch.Tensor) -> None:
        buffer = raw_bytes(out)
        with open(self.path, "rb", buffering=0) if self.data is None else io.BytesIO(self.data) as file:
            file.seek(self.offset + at)
            while len(buffer):
                count = file.readinto(buffer)
                if not count:
                    raise CorruptCheckpoint(f"{self.path} is cut short. Copy it again.", str(self.path))
                buffer = buffer[count:]


def fresh(count: int, dtype: torch.dtype) -> torch.Tensor:
    """An empty vector. NumPy asks for huge pages, whose first touch is several times cheaper than torch's."""
    if not count:
        return torch.empty(0, dtype=dtype)
    return torch.from_numpy(np.empty(count * dtype.itemsize, np.uint8)).view(dtype)


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The elements in row-major order. Of a contiguous tensor this is a view."""
    if tensor.numel() == 0:
        return memoryview(b"")
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def in_file(
    extent: Extent,
    dtype: torch.dtype,
    shape: Sequence[int],
    stride: Sequence[int] | None = None,
    first: int = 0,
) -> Lazy:
    """A view of the elements in `extent`, described as torch describes a view of a storage."""
    shape, dense = tuple(shape), strides(shape)
    steps = dense if stride is None else tuple(stride)
    span = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    if min(first, 0, *shape, *steps) < 0 or (span and (first + span) * dtype.itemsize > extent.nbytes):
        raise ValueError(f"a tensor of shape {shape} does not fit the {extent.nbytes} bytes stored for it")

    def read_range(start: int, out: torch.Tensor) -> None:
        extent.read_into((first + start) * dtype.itemsize, out)

    def read() -> torch.Tensor:
        flat = fresh(span, dtype)
        read_range(0, flat)
        return flat.as_strided(shape, steps).contiguous()

    contiguous = all(size == 1 or a == b for size, a, b in zip(shape, steps, dense, strict=True))
    return Lazy(shape, dtype, read, read_range if contiguous else None)


class Run(NamedTuple):
    """Consecutive elements of a tensor."""

    tensor: Lazy
    start: int
    length: int


def joined(shape: Sequence[int], runs: Sequence[Run]) -> Lazy:
    """A tensor made of runs that are laid end to end."""
    shape, dtype = tuple(shape), runs[0].tensor.dtype
    if sum(run.length for run in runs) != math.prod(shape) or any(
        run.length and run.start + run.length > run.tensor.numel for run in runs
    ):
        raise ValueError(f"the ranks' partitions are too short for a tensor of shape {shape}")

    def read_range(first: int, out: torch.Tensor) -> None:
        at = -first
        for run in runs:
            low, high = max(at, 0), min(at + run.length, len(out))
            if low < high:
                run.tensor.fill(run.start + low - at, out[low:high])
            at += run.length

    return from_ranges(shape, dtype, read_range, in_parts=all(run.tensor.read_range for run in runs))


def from_ranges(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    read_range: Callable[[int, torch.Tensor], None],
    *,
    in_parts: bool,
) -> Lazy:
    """`in_parts` is false where `read_range` reads its source whole each time."""

    def read() -> torch.Tensor:
        flat = fresh(math.prod(shape), dtype)
        read_range(0, flat)
        return flat.view(shape)

    return Lazy(shape, dtype, read, read_range if in_parts else None)


def held(tensor: torch.Tensor | Computed) -> Lazy:
    if isinstance(tensor, Computed):
        return tensor if isinstance(tensor, Lazy) else Lazy(tuple(tensor.shape), tensor.dtype, tensor.compute)
    return Lazy(tuple(tensor.shape), tensor.dtype, tensor.detach)


def replaced(tree: Any, kind: type | UnionType, replace: Callable[[Any], Any]) -> Any:
    """A copy of `tree` with `replace(leaf)` for each leaf of type `kind`. Ties stay ties."""
    done: dict[int, Any] = {}

    def once(leaf: Any) -> Any:
        if isinstance(leaf, kind) and id(leaf) not in done:
            done[id(leaf)] = replace(leaf)
        return done.get(id(leaf), leaf)

    return map_leaves(tree, once)


def leaves(tree: Any) -> Iterator[Lazy]:
    """Each tensor in order, once for each place that it has."""
    return (leaf for _, leaf in walk(tree) if isinstance(leaf, Lazy))


class Meter:
    """Reports bytes done and bytes in all, one call at a time whichever threads count them."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._lock = threading.Lock()
        self._done = self._total = 0

    def expect(self, total: int) -> None:
        self._total = total
        self._add(0)

    def read(self, tensor: Lazy) -> torch.Tensor:
        value = tensor.compute()
        self._add(tensor.nbytes)
        return value

    def copy(self, tensor: Lazy, file: IO[bytes]) -> None:
        """Write a tensor's bytes, through one small buffer if it can be read in parts."""
        if tensor.read_range is None or tensor.nbytes <= _PART_BYTES:
            file.write(raw_bytes(self.read(tensor)))
            return
        buffer = fresh(_PART_BYTES // tensor.dtype.itemsize, tensor.dtype)
        for start in range(0, tensor.numel, len(buffer)):
            part = buffer[: tensor.numel - start]
            tensor.read_range(start, part)
            file.write(raw_bytes(part))
            self._add(part.nbytes)

    def finish(self) -> None:
        """Count what turned out to need no reading, such as a tie's second name."""
        if self._done < self._total:
            self._add(self._total)

    def _add(self, count: int) -> None:
        with self._lock:
            self._done = min(self._done + count, self._total)
            if self._progress is not None:
                self._progress(self._done, self._total)
