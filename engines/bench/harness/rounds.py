"""Time contenders in interleaved rounds, then weigh each in a pass of its own."""

from __future__ import annotations

import contextlib
import gc
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from engines.bench.contenders.contender import Contender
from engines.bench.contenders.limits import DirectIo, MemoryCopy, PinnedCopy
from engines.bench.contenders.ours import Ours
from engines.bench.contenders.peers import Dcp, DcpProcess, DcpThread, Safetensors, TorchSave
from engines.bench.harness import devices, memory
from engines.bench.harness.disk import remove
from engines.bench.harness.job import gather, progress, together
from engines.bench.harness.report import Row
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.states import Workload


class _HasRow(Protocol):
    row: Row


T = TypeVar("T")
E = TypeVar("E", bound=_HasRow)
PEERS: dict[str, type[Contender]] = {
    "torch.save": TorchSave,
    "safetensors": Safetensors,
    "dcp": Dcp,
    "dcp-process": DcpProcess,
    "dcp-thread": DcpThread,
    "memcpy": MemoryCopy,
    "direct-io": DirectIo,
}


def shuffled(items: Sequence[T], round_number: int) -> list[T]:
    """A new order each round and the same on each rank, so that nobody always follows the same neighbour."""
    return random.Random(round_number).sample(list(items), len(items))


@contextlib.contextmanager
def noting_failure(row: Row) -> Iterator[None]:
    try:
        yield
    except BenchError as error:
        row.error = row.error or str(error)


class Entry:
    """A contender on a workload, and its row of results."""

    def __init__(self, settings: Settings, name: str, work: Workload, label: str | None = None) -> None:
        self.work = work
        self._class = Ours if name in settings.engines else PEERS[name]
        if self._class is MemoryCopy and work.device == "cuda":
            self._class = PinnedCopy
        self.row = Row(label or name, self._class.kind, {"bytes": work.nbytes, "tensors": len(work.tensors)})
        self._folder = os.path.join(settings.disk, self.row.name)
        self._given = settings.options_of(name, self.row.name)
        self.row.options = {"type": name, **self._given} if self._class is Ours else dict(self._given)
        self._open: list[Contender] = []

    def warm_up(self) -> None:
        """The first save is kept apart. Then each option that was not given gets its fastest value."""
        self._start()
        self.row.values |= {f"first_{key}": value for key, value in self._round().items()}
        contender = self._open[0]
        saving = "durable" if contender.stores else "stall"

        def save_again() -> float:
            together(contender.clear)
            return self._save()[saving]

        self._tune(contender.save_choices, save_again)
        self._tune(contender.load_choices, self._load)
        self.row.options = dict(contender.options)
        together(contender.clear)
        if self._class is Ours:
            self._round()
            together(contender.clear)

    def measure(self) -> None:
        self.row.add(self._round())
        together(self._open[0].clear)

    def weigh(self, meter: memory.Meter) -> None:
        """A new instance, so that what it keeps between saves counts too."""
        gpu = devices.GpuMeter() if self.work.device == "cuda" else None
        before, on_gpu = meter.restart(), gpu.restart() if gpu else 0
        self._start()
        contender = self._open[0]
        self._save()
        together(contender.clear)
        self._save()
        self.row.values["save_memory"] = max(gather(max(0, meter.peak() - before)))
        if gpu:
            self.row.values["save_gpu_memory"] = max(gather(max(0, gpu.peak() - on_gpu)))
        together(contender.before_load)
        before = meter.restart()
        together(contender.load)
        self.row.values["load_memory"] = max(gather(max(0, meter.peak() - before)))
        together(contender.check)
        together(contender.clear)

    def close(self) -> None:
        with noting_failure(self.row):
            together(lambda: self._open.pop().close() if self._open else None)
        together(lambda: remove(self._folder))

    def _start(self) -> None:
        together(lambda: self._open.append(self._class(self.work, self._folder, self.row.options)))

    def _save(self) -> dict[str, float]:
        contender = self._open[0]

        def save() -> tuple[float, float]:
            started = devices.clock(self.work.device)
            contender.save()
            stall = devices.clock(self.work.device) - started
            contender.wait()
            return stall, time.perf_counter() - started

        together(contender.before_save)
        stall, durable = map(max, zip(*together(save), strict=True))
        return {"stall": stall, "durable": durable} if contender.stores else {"stall": stall}

    def _load(self) -> float:
        contender = self._open[0]

        together(contender.before_load)
        return max(together(lambda: devices.seconds(self.work.device, contender.load)))

    def _round(self) -> dict[str, float]:
        # Nobody is to pay for collecting another's garbage.
        gc.collect()
        times, seconds = self._save(), self._load()
        together(self._open[0].check)
        return times | {"load": seconds} if self._class.stores else times

    def _tune(self, choices: Mapping[str, Sequence[Any]], trial: Callable[[], float]) -> None:
        options = self._open[0].options
        for key, values in choices.items():
            if key not in self._given and len(values) > 1:
                times = []
                for value in [*values] * self._class.tries:
                    options[key] = value
                    times.append((trial(), value))
                options[key] = min(times)[1]


def each(title: str, call: Callable[[E], None], entries: Iterable[E]) -> None:
    """An entry that fails drops out, and the others go on."""
    for entry in entries:
        if entry.row.error is None:
            progress(f"{title}: {entry.row.name}")
            with noting_failure(entry.row):
                call(entry)


@contextlib.contextmanager
def old_objects_frozen() -> Iterator[None]:
    """Leaves what exists by now out of every collection, which keeps those between rounds short."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def compete(entries: Sequence[Entry], settings: Settings) -> list[Row]:
    def weigh(entry: Entry) -> None:
        try:
            entry.weigh(meter)
        finally:
            entry.close()

    with old_objects_frozen():
        try:
            each("warm-up", Entry.warm_up, entries)
            for number in range(1, settings.rounds + 1):
                for work in dict.fromkeys(entry.work for entry in entries):
                    work.advance()
                each(f"round {number} of {settings.rounds}", Entry.measure, shuffled(entries, number))
        finally:
            for entry in entries:
                entry.close()
        if settings.memory:
            with memory.metered() as meter:
                each("memory", weigh, [entry for entry in entries if entry.row.kind != "limit"])
    return [entry.row for entry in entries]
