"""A few bytes of each of many tensors, taken at little cost, and the same on every kind of device.

A tensor's sample is some *runs* of bytes, evenly spaced. They move on at each turn, so that in time they
pass over all of it. A small tensor is its own sample.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import operator
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from engines.staging.devices import HostBuffer, SideStreams
from engines.state.tensors import byte_view, packed_range

RUN = 256
_RUNS_IN_ALL = 1024
# A prime, so that the runs come to every place before they come to one again.
_LEAP = 2_147_483_647
# All of memory, from address 1. To index it once costs far less than a call into torch for each tensor.
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(1)).cast("B")
_is_cpu = operator.attrgetter("is_cpu")


class Sampled(NamedTuple):
    """How to sample one tensor."""

    name: str
    dtype: torch.dtype
    size: int
    runs: int
    moves: bool = True


def runs_for_each(tensors: int) -> int:
    return max(1, _RUNS_IN_ALL // max(tensors, 1))


class Sampler:
    def __init__(self) -> None:
        self._host, self._lock = HostBuffer(0), threading.Lock()
        self.aim([])

    def aim(self, sampled: Sequence[Sampled]) -> None:
        """A shallow copy that was made before keeps its aim, and shares the host memory."""
        self._sampled = sampled
        runs: list[tuple[int, int, int, int, int]] = []
        self.ends: list[int] = []
        """Where each tensor's sample ends, in what `take` gives."""
        for index, (_, _, size, count, moves) in enumerate(sampled):
            whole, space = size <= count * RUN, -(-size // (count * RUN)) * RUN
            if whole:
                runs.append((index, 0, 1, 0, size))
            else:
                places = space // RUN if moves else 1
                runs += [(index, run * space, places, size - RUN, RUN) for run in range(count)]
            self.ends.append((self.ends[-1] if index else 0) + (size if whole else count * RUN))
        columns = np.array(runs, np.int64).reshape(-1, 5).T.copy()
        self._tensor, self._first, self._places, self._last, self._width = columns
        self._at = np.cumsum(self._width) - self._width
        self._by_width = [(n, np.flatnonzero(self._width == n)) for n in np.unique(self._width).tolist()]
        self._floats = []
        for dtype, group in itertools.groupby(enumerate(sampled), lambda item: item[1].dtype):
            indices = [index for index, _ in group]
            if (dtype.is_floating_point or dtype.is_complex) and dtype != torch.float4_e2m1fn_x2:
                self._floats.append((dtype, self.start(indices[0]), self.ends[indices[-1]]))

    def start(self, index: int) -> int:
        return self.ends[index - 1] if index else 0

    def take(
        self, tensors: Sequence[torch.Tensor], turn: int, streams: SideStreams | None = None
    ) -> bytearray:
        """The samples, end to end. The host waits once for each device that has any.

        Without `streams`, they follow what this thread has queued.
        """
        offsets = np.minimum(self._first + turn * _LEAP % self._places * RUN, self._last)
        if all(map(_is_cpu, tensors)) and all(map(torch.Tensor.is_contiguous, tensors)):
            found = list(map(torch.Tensor.data_ptr, tensors))
        else:
            found = [each.data_ptr() if each.is_cpu and each.is_contiguous() else 0 for each in tensors]
        addresses = np.array(found, np.int64)[self._tensor]
        samples, starts = bytearray(self.start(len(self.ends))), addresses + offsets
        with self._lock:
            if len(awkward := np.flatnonzero(addresses == 0)):
                self._to_host(tensors, awkward, offsets, starts, streams=streams)
            for width, runs in self._by_width:
                _copy_runs(samples, self._at[runs], starts[runs] - 1, width)
        return samples

    def _to_host(
        self,
        tensors: Sequence[torch.Tensor],
        runs: Any,
        offsets: Any,
        starts: Any,
        *,
        streams: SideStreams | None,
    ) -> None:
        """Copy the `runs` that cannot be read where they are, and point their `starts` at the copies."""
        batches: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        holders, firsts, widths = self._tensor.tolist(), offsets.tolist(), self._width.tolist()
        for run in runs.tolist():
            tensor = tensors[holders[run]]
            batches.setdefault((tensor.device, tensor.dtype), []).append(run)
        if (size := int(self._width[runs].sum())) > len(self._host):
            self._host = HostBuffer(2 * size)
        keeping: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if streams is None:
            streams = SideStreams(device for device, _ in batches)
            if streams.cuda:  # Side streams choose the thread's device, and this thread is the user's.
                keeping = torch.cuda.device(torch.cuda.current_device())
        streams.pin(self._host)
        at = 0
        with keeping, streams.use():
            for batch in batches.values():
                parts = [_run_of(tensors[holders[run]], firsts[run], widths[run]) for run in batch]
                joined = byte_view(torch.cat(parts) if parts[1:] else parts[0].resolve_conj().resolve_neg())
                target = torch.frombuffer(self._host.view, dtype=torch.uint8, offset=at, count=len(joined))
                target.copy_(joined, non_blocking=joined.is_cuda)
                starts[batch] = target.data_ptr() + np.cumsum(self._width[batch]) - self._width[batch]
                at += len(joined)

    def not_finite(self, samples: bytearray) -> tuple[list[str], list[str]]:
        """The tensors whose samples have a NaN, and those with several elements that have an infinity."""
        nan, infinite = set[int](), set[int]()
        for dtype, start, end in self._floats:
            numbers = _numbers(memoryview(samples)[start:end], dtype)
            if not np.isfinite(numbers).all():
                for found, test in ((nan, np.isnan), (infinite, np.isinf)):
                    offsets = start + np.flatnonzero(test(numbers)) * dtype.itemsize
                    found.update(np.unique(np.searchsorted(self.ends, offsets, side="right")).tolist())
        sampled = self._sampled
        return (
            [sampled[index].name for index in sorted(nan)],
            [sampled[i].name for i in sorted(infinite) if sampled[i].size > sampled[i].dtype.itemsize],
        )


def _copy_runs(target: bytearray, places: Any, starts: Any, width: int) -> None:
    """From `_MEMORY`. The places and the starts are arrays, so that numpy does the looping."""
    if width > RUN:
        for at, start in zip(places.tolist(), starts.tolist(), strict=True):
            target[at : at + width] = _MEMORY[start : start + width]
        return

    def runs_in(memory: Any, last: int) -> Any:
        return np.ndarray(last + 1, f"V{width}", memory, strides=(1,))

    runs_in(target, places[-1])[places] = runs_in(_MEMORY, starts.max())[starts]


def _numbers(data: memoryview, dtype: torch.dtype) -> np.ndarray[Any, Any]:
    if dtype in (torch.float32, torch.float64):
        return np.frombuffer(data, f"f{dtype.itemsize}")
    values = torch.frombuffer(bytearray(data), dtype=dtype)  # The copy is aligned, as torch needs.
    return values.to(torch.complex128 if dtype.is_complex else torch.float32).numpy()


def _run_of(tensor: torch.Tensor, offset: int, width: int) -> torch.Tensor:
    size = tensor.itemsize
    if tensor.is_contiguous():
        run = tensor.as_strided((width // size,), (1,), tensor.storage_offset() + offset // size)
    else:
        # A transposed or channels-last tensor is packed in the order of its memory, and needs no copy then.
        ordered = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        run = packed_range(ordered, offset // size, (offset + width) // size)
    return run.view(torch.uint8) if size == 1 else run  # Not every small dtype has a kernel for `cat`.
