"""What the machine can do with no format, no checksum and no commit."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

import torch

from engines.bench.contenders.contender import Contender
from engines.bench.harness.disk import fsync
from engines.bench.harness.settings import BenchError
from engines.bench.harness.states import Workload
from engines.storage import memory

T = TypeVar("T")
_SECTOR, _COPY_STEP = 4096, 32 << 20
_THREADS = (4, 1, 2, 8, 16)


class _Limit(Contender):
    """Holds one warm buffer of huge pages, as large as the rank's share."""

    kind = "limit"
    tries = 2

    def __init__(self, work: Workload, folder: str, options: dict[str, Any]) -> None:
        super().__init__(work, folder, options)
        size = sum(tensor.nbytes for tensor in work.tensors.values())
        self._buffer = memory.allocate(memory.round_up(size, _SECTOR))
        self._blank()
        self._pool = ThreadPoolExecutor(256)
        self._spans, self._target_spans = self._cut(work.tensors), self._cut(work.targets)

    def check(self) -> None:
        for buffer, target, count in self._target_spans:
            ctypes.memmove(target, buffer, count)
        super().check()

    def close(self) -> None:
        self._pool.shutdown()

    def _blank(self) -> None:
        ctypes.memset(memory.address_of(self._buffer), 0, len(self._buffer))

    def _cut(self, tensors: Mapping[str, torch.Tensor]) -> list[tuple[int, int, int]]:
        """Runs of bytes, each as its address in the buffer, its address in a tensor and its length."""
        sizes = (tensor.nbytes for tensor in tensors.values())
        starts = itertools.accumulate(sizes, initial=memory.address_of(self._buffer))
        return [
            (start + at, tensor.data_ptr() + at, min(_COPY_STEP, tensor.nbytes - at))
            for start, tensor in zip(starts, tensors.values(), strict=False)
            for at in range(0, tensor.nbytes, _COPY_STEP)
        ]

    def _fill(self, threads: int) -> None:
        self._each(lambda span: memory.copy_bytes(*span), self._spans, threads)

    def _each(self, call: Callable[[T], None], items: Sequence[T], threads: int) -> None:
        queue = iter(items)

        def drain() -> None:
            for item in queue:
                call(item)

        for future in [self._pool.submit(drain) for _ in range(threads)]:
            future.result()


class MemoryCopy(_Limit):
    save_choices: ClassVar = {"threads": _THREADS}
    stores = False

    def save(self) -> None:
        self._fill(self.options["threads"])

    def load(self) -> None:
        """The copy is only checked."""


class DirectIo(_Limit):
    save_choices: ClassVar = {"threads": _THREADS, "block": (4 << 20, 16 << 20)}
    load_choices: ClassVar = {"read_threads": _THREADS, "read_block": (4 << 20, 16 << 20)}

    def before_save(self) -> None:
        super().before_save()
        self._fill(2)

    def save(self) -> None:
        os.makedirs(self.step_folder, exist_ok=True)
        descriptor = os.open(self.rank_file, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, len(self._buffer))
            self._move(os.pwritev, descriptor, self.options["threads"], self.options["block"])
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        fsync(self.step_folder, self.folder)

    def before_load(self) -> None:
        self._blank()

    def load(self) -> None:
        descriptor = os.open(self.rank_file, os.O_RDONLY | os.O_DIRECT)
        try:
            self._move(os.preadv, descriptor, self.options["read_threads"], self.options["read_block"])
        finally:
            os.close(descriptor)

    def _move(self, call: Callable[[int, Any, int], int], descriptor: int, threads: int, block: int) -> None:
        def move(offset: int) -> None:
            view = self._buffer[offset : offset + block]
            if call(descriptor, [view], offset) != len(view):
                raise BenchError("the disk took or gave only a part of a block; it may be full")

        self._each(move, range(0, len(self._buffer), block), threads)
