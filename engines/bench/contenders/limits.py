"""What the machine can do with no format, no checksum and no commit."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch

from engines.bench.contenders.contender import Contender, Setup
from engines.bench.harness.disk import fsync
from engines.bench.harness.settings import BenchError
from engines.bench.harness.slow_disk import link_of
from engines.bench.harness.states import State, Tensors
from engines.runtime import memory
from engines.runtime.workers import Workers

T = TypeVar("T")
_SECTOR, _COPY_STEP = 4096, 32 << 20
_THREADS = (4, 1, 2, 8, 16)


class _Limit(Contender):
    """Holds one warm buffer as large as the rank's share, with a view of it for each tensor."""

    kind = "limit"
    tries = 2

    def __init__(self, setup: Setup, options: dict[str, Any]) -> None:
        super().__init__(setup, options)
        self._pools: dict[int, Workers] = {}
        self._views: Tensors = {}

    def before_save(self, state: State) -> None:
        if self._views:
            return
        *starts, size = itertools.accumulate((tensor.nbytes for tensor in state.shares.values()), initial=0)
        self._buffer = self._allocate(memory.round_up(size, _SECTOR))
        self._blank()
        for start, (name, tensor) in zip(starts, state.shares.items(), strict=True):
            flat = torch.frombuffer(self._buffer, dtype=tensor.dtype, count=tensor.numel(), offset=start)
            self._views[name] = flat.view(tensor.shape)

    def load(self, state: State) -> None:
        """A copy is only checked."""

    def after_load(self, state: State) -> None:
        for name, tensor in state.shares.items():
            tensor.copy_(self._views[name])

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown()

    def _allocate(self, size: int) -> memoryview:
        return memory.allocate(size)

    def _blank(self) -> None:
        ctypes.memset(memory.address_of(self._buffer), 0, len(self._buffer))

    def _each(self, call: Callable[[T], None], items: Sequence[T], threads: int) -> None:
        if threads not in self._pools:
            self._pools[threads] = Workers(threads, "limit")
        self._pools[threads].each(lambda item, lane: call(item), items)


class MemoryCopy(_Limit):
    save_choices: ClassVar = {"threads": _THREADS}
    stores = False

    def before_save(self, state: State) -> None:
        super().before_save(state)
        self._copies = [
            (self._views[name].data_ptr() + at, tensor.data_ptr() + at, min(_COPY_STEP, tensor.nbytes - at))
            for name, tensor in state.shares.items()
            for at in range(0, tensor.nbytes, _COPY_STEP)
        ]

    def write(self, state: State) -> None:
        self._each(lambda copy: memory.copy_bytes(*copy), self._copies, self.options["threads"])


class PinnedCopy(_Limit):
    """From the GPU into memory that torch has pinned, with one wait for all the copies."""

    stores = False

    def write(self, state: State) -> None:
        for name, tensor in state.shares.items():
            self._views[name].copy_(tensor, non_blocking=True)
        torch.cuda.current_stream().synchronize()

    def _allocate(self, size: int) -> memoryview:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy().data


class DirectIo(_Limit):
    save_choices: ClassVar = {"threads": _THREADS, "block": (4 << 20, 16 << 20)}
    load_choices: ClassVar = {"read_threads": _THREADS, "read_block": (4 << 20, 16 << 20)}

    def before_save(self, state: State) -> None:
        super().before_save(state)
        for name, tensor in state.shares.items():
            self._views[name].copy_(tensor)

    def write(self, state: State) -> None:
        os.makedirs(self.step_folder, exist_ok=True)
        descriptor = os.open(self.rank_file, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, len(self._buffer))
            self._move(os.pwritev, descriptor, self.options["threads"], self.options["block"])
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        fsync(self.step_folder, self.setup.folder)

    def before_load(self) -> None:
        self._blank()

    def load(self, state: State) -> None:
        descriptor = os.open(self.rank_file, os.O_RDONLY | os.O_DIRECT)
        try:
            self._move(os.preadv, descriptor, self.options["read_threads"], self.options["read_block"])
        finally:
            os.close(descriptor)

    def _move(self, call: Callable[[int, Any, int], int], descriptor: int, threads: int, block: int) -> None:
        def move(offset: int) -> None:
            view = self._buffer[offset : offset + block]
            with link_of(self.setup.rate).carrying(len(view)):
                moved = call(descriptor, [view], offset)
            if moved != len(view):
                raise BenchError("the disk took or gave only a part of a block; it may be full")

        self._each(move, range(0, len(self._buffer), block), threads)
