"""What the machine can do with no format, no checksum and no commit."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

import torch

from engines.bench.contenders.contender import Contender
from engines.bench.harness.disk import fsync
from engines.bench.harness.settings import BenchError
from engines.bench.harness.states import Workload, check_equal
from engines.storage import memory

T = TypeVar("T")
_SECTOR, _COPY_STEP = 4096, 32 << 20
_THREADS = (4, 1, 2, 8, 16)


class _Limit(Contender):
    """Holds one warm buffer as large as the rank's share, with a view of it for each tensor."""

    kind = "limit"
    tries = 2

    def __init__(self, work: Workload, folder: str, options: dict[str, Any]) -> None:
        super().__init__(work, folder, options)
        *starts, size = itertools.accumulate((tensor.nbytes for tensor in work.tensors.values()), initial=0)
        self._buffer = self._allocate(memory.round_up(size, _SECTOR))
        self._blank()
        self._pool = ThreadPoolExecutor(256)
        self._views = {
            name: torch.frombuffer(self._buffer, dtype=like.dtype, count=like.numel(), offset=at).view_as(
                like
            )
            for at, (name, like) in zip(starts, work.tensors.items(), strict=True)
        }

    def load(self) -> None:
        """A copy is only checked."""

    def check(self) -> None:
        check_equal(self.work.tensors, self._views)

    def close(self) -> None:
        self._pool.shutdown()

    def _allocate(self, size: int) -> memoryview:
        return memory.allocate(size)

    def _blank(self) -> None:
        ctypes.memset(memory.address_of(self._buffer), 0, len(self._buffer))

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

    def __init__(self, work: Workload, folder: str, options: dict[str, Any]) -> None:
        super().__init__(work, folder, options)
        self._copies = [
            (self._views[name].data_ptr() + at, tensor.data_ptr() + at, min(_COPY_STEP, tensor.nbytes - at))
            for name, tensor in work.tensors.items()
            for at in range(0, tensor.nbytes, _COPY_STEP)
        ]

    def save(self) -> None:
        self._each(lambda copy: memory.copy_bytes(*copy), self._copies, self.options["threads"])


class PinnedCopy(_Limit):
    """From the GPU into memory that torch has pinned, with one wait for all the copies."""

    stores = False

    def save(self) -> None:
        for name, tensor in self.work.tensors.items():
            self._views[name].copy_(tensor, non_blocking=True)
        torch.cuda.current_stream().synchronize()

    def _allocate(self, size: int) -> memoryview:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy().data


class DirectIo(_Limit):
    save_choices: ClassVar = {"threads": _THREADS, "block": (4 << 20, 16 << 20)}
    load_choices: ClassVar = {"read_threads": _THREADS, "read_block": (4 << 20, 16 << 20)}

    def before_save(self) -> None:
        super().before_save()
        for name, tensor in self.work.tensors.items():
            self._views[name].copy_(tensor)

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
