"""`compression: auto`: whether a rank's save would end sooner if it were compressed.

Each save measures the storage, the idle CPU and the data, and the next save to that directory goes by them.
The first has only a short probe of the storage to go by, and takes the data to be typical.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import random
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from engines.compression.codec import Workspace
from engines.compression.idle import IdleCores, all_cores
from engines.compression.registry import Installed
from engines.compression.widths import Widths
from engines.compression.writing import SMALLEST_FRAME, Tally
from engines.format import names
from engines.format.table import FileSpec
from engines.runtime.memory import allocate, round_up
from engines.storage.direct import BLOCK
from engines.storage.location import FileWriter, Location

log = logging.getLogger("engines")

_MIB = 1 << 20
SMALLEST_SAVE = 8 * _MIB
"""The time of a smaller one is mostly latency, which compression does not shorten."""
_SAMPLE_EVERY = 32 * _MIB
_LEAST_GAIN = 0.05
_CPU_HEADROOM = 1.5
"""Coding keeps the storage busy only if it has CPU to spare."""
_MOST_DIRECTORIES = 64


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """What one rank has at its disposal. The defaults are typical of fp32 training state and of a server."""

    storage_rate: float
    """Bytes a second, until they are durable."""
    free_cores: float
    threads: int = 4
    """Those of the engine that write, and so would code."""
    queued: bool = False
    """Whether the storage sends in the background, so that a thread need not wait for its own write."""
    ratio: float = 0.85
    coding_rate: float = 0.8e9
    """Plain bytes for a second of CPU."""

    def pay(self) -> bool:
        """Whether compression would make the save end sooner."""
        storing, coding = self.ratio / self.storage_rate, 1 / self.coding_rate
        seconds = max(
            storing,
            coding * _CPU_HEADROOM / max(self.free_cores, 1e-3),
            (coding if self.queued else coding + storing) / self.threads,
        )
        return seconds < (1 - _LEAST_GAIN) / self.storage_rate


_last_seen: dict[str, Conditions] = {}


class Trial:
    """One save under `auto`: its decision, and the measurements for the next."""

    def __init__(
        self, folder: Location, probe: str, size: int, compressor: Installed, workspace: Workspace
    ) -> None:
        """`probe` names a file that may be made in the save's `folder`. `size` is that of all its data."""
        self._key, self._compressor, self._workspace = _directory_of(folder), compressor, workspace
        self._before = _last_seen.get(self._key) or _probe(folder, probe, size)
        self.compresses = self._before.pay()
        self.tally = Tally()
        # On storage so fast that no data could pay, even a sample is wasted.
        self._samples = not self.compresses and replace(self._before, ratio=0, free_cores=all_cores()).pay()
        self._lock, self._idle = threading.Lock(), IdleCores()
        self._threads: set[int] = set()
        self._bytes = self._calls = 0
        self._busy_seconds = self._busy_since = 0.0
        log.debug("Compression %s under %s", "pays" if self.compresses else "does not pay", self._before)

    def watch(self, writer: FileWriter, spec: FileSpec) -> FileWriter:
        return _Watched(writer, self, Widths(spec) if self._samples else None)

    @contextlib.contextmanager
    def storing(self, count: int) -> Iterator[None]:
        """The storage counts as busy while any thread waits for it."""
        with self._lock:
            if not self._calls:
                self._busy_since = time.perf_counter()
            self._calls += 1
            self._bytes += count
            if count:
                self._threads.add(threading.get_ident())
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    self._busy_seconds += time.perf_counter() - self._busy_since

    def sample(self, offset: int, data: memoryview, widths: Widths) -> None:
        """Code a frame here and there of a save that is not compressed, only to see how it would fare."""
        codec, out = self._workspace.codec(self._compressor), self._workspace.buffer("frames", SMALLEST_FRAME)
        # Past the header, and at the same rate in small files as in large ones.
        for at in range((_MIB - offset) % _SAMPLE_EVERY, len(data), _SAMPLE_EVERY):
            plain, started = data[at : at + SMALLEST_FRAME], time.thread_time()
            length = codec.encode(plain, widths.of_most(offset + at, offset + at + len(plain)), out)
            self.tally.add(plain=len(plain), stored=length, cpu_seconds=time.thread_time() - started)

    def conclude(self) -> None:
        """Once the files are durable."""
        seen, tally = self._before, self.tally
        if self._bytes >= SMALLEST_SAVE // 2:
            rate = self._bytes / self._busy_seconds
            if self.compresses and seen.queued:  # A queue that never fills hides the time of its writes.
                rate = min(rate, 1.25 * seen.storage_rate)
            cores = self._idle.count(own_seconds=tally.cpu_seconds)
            seen = replace(seen, storage_rate=rate, free_cores=cores, threads=len(self._threads))
        if tally.cpu_seconds:
            seen = replace(
                seen, ratio=tally.stored / tally.plain, coding_rate=tally.plain / tally.cpu_seconds
            )
        if len(_last_seen) >= _MOST_DIRECTORIES and self._key not in _last_seen:
            _last_seen.clear()
        _last_seen[self._key] = seen


class _Watched(FileWriter):
    def __init__(self, target: FileWriter, trial: Trial, widths: Widths | None) -> None:
        self.alignment, self._target, self._trial, self._widths = target.alignment, target, trial, widths

    def write(self, offset: int, data: memoryview) -> None:
        if self._widths is not None:
            self._trial.sample(offset, data, self._widths)
        with self._trial.storing(len(data)):
            self._target.write(offset, data)

    def finish(self, size: int) -> None:
        with self._trial.storing(0):
            self._target.finish(size)

    def discard(self) -> None:
        self._target.discard()


def _directory_of(folder: Location) -> str:
    """What a job's saves have in common. Hosts number their folders, as in `checkpoint-100/model`."""
    directory, name = os.path.split(folder.path())
    return directory if names.folder_step(name) is not None else re.sub(r"[0-9]+(?=[^/]*$)", "", directory)


def _probe(folder: Location, name: str, save_size: int) -> Conditions:
    """Writes about a hundredth of the save. The time of a tiny file is latency, and is taken off."""
    size = min(round_up(save_size // 128, _MIB), 64 * _MIB)
    data, idle = allocate(size), IdleCores()
    noise = random.Random(0).randbytes(_MIB // 8) * 8  # Some filesystems would compress zeros.
    for at in range(0, size, _MIB):
        data[at : at + _MIB] = noise
    latency, seconds = (_time_to_store(folder, name, part) for part in (data[:BLOCK], data))
    rate = size / (seconds - latency) if seconds > latency else math.inf
    return Conditions(storage_rate=rate, free_cores=idle.count(), queued=folder.remote)


def _time_to_store(folder: Location, name: str, data: memoryview) -> float:
    started, writer = time.perf_counter(), folder.create(name, len(data))
    try:
        writer.write(0, data)
        writer.finish(len(data))
        return time.perf_counter() - started
    finally:
        writer.discard()
        folder.delete(name)
