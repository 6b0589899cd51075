"""One rank of the job that `--goodput` kills: FSDP2 training that saves with an engine or with DCP."""

from __future__ import annotations

import contextlib
import ctypes
import io
import json
import os
import shutil
import signal
import statistics
import threading
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from engines.bench.contenders.contender import Setup
from engines.bench.contenders.dcp import DcpThread
from engines.bench.harness import nodes
from engines.bench.harness.job import gather
from engines.bench.harness.model import POSITIONS, Gpt, batch_shape
from engines.bench.harness.settings import Settings
from engines.bench.harness.slow_disk import Link, link_of, slowed
from engines.bench.harness.states import State
from engines.checkpointer.front import Checkpointer
from engines.saving.handle import SaveHandle

_KEPT = 2
_DCP_TRIALS = 2
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Entry:
    label: str
    engine: str = ""
    every: int = 0
    """For DCP, in place of an engine: the steps between its saves."""


class Attempt(NamedTuple):
    """The job's life from one start to the next."""

    seconds: float
    ending: str
    """`kill`, `node` for the loss of `node`, or `finish`."""
    node: int = 0


class Progress(NamedTuple):
    """What rank 0 notes of an attempt after each step."""

    resumed: int | None = None
    resume_seconds: float = 0.0
    step: int = 0
    saves: int = 0
    quiet_step: float | None = None
    """The seconds of the last step, if no save was at work beside it."""
    seconds: float = 0.0
    digests: tuple[int, ...] = ()
    """Of each rank's weights, at the finish."""


class _Training:
    """Each step's batch follows from its number. Step 0 is a part of the start, and fills torch's caches."""

    def __init__(self, settings: Settings) -> None:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // settings.nodes))
        _keep_freed_memory()
        torch.manual_seed(0)
        self._model, self._batch = Gpt.of_size(settings.size, "cpu"), batch_shape(settings.tokens, POSITIONS)
        fully_shard(self._model, mesh=init_device_mesh("cpu", (settings.nodes,)))
        self._weights = dict(self._model.named_parameters())
        self._optimizer = torch.optim.AdamW(self._weights.values(), lr=1e-4, fused=True)
        self.step(0)
        # Built once, which spares DCP a state dict at each save.
        flat: dict[str, Any] = {name: weight.detach() for name, weight in self._weights.items()}
        for name, weight in self._weights.items():
            flat |= {f"{name}.{key}": value for key, value in self._optimizer.state[weight].items()}
        self.state = State({}, flat, {"model": self._model, "optimizer": self._optimizer})

    def step(self, number: int) -> None:
        generator = torch.Generator().manual_seed(number * dist.get_world_size() + dist.get_rank())
        self._model(torch.randint(self._model.vocabulary, self._batch, generator=generator)).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def digests(self) -> tuple[int, ...]:
        digest = 0
        for weight in self._weights.values():
            local = weight.to_local() if isinstance(weight, DTensor) else weight
            digest = zlib.crc32(local.detach().numpy().data, digest)
        return tuple(gather(digest))


class _Engine:
    def __init__(self, settings: Settings, entry: Entry, state: State) -> None:
        writer = nodes.writer_on(dist.get_rank(), settings, entry.engine, entry.label)
        with slowed(settings.rate // settings.nodes):
            self._checkpointer = Checkpointer(
                store_of(settings, entry), writer=writer, max_overhead=settings.share, keep_last=_KEPT
            )
        self._objects = state.objects
        self._last: SaveHandle | None = None

    @property
    def busy(self) -> bool:
        return self._last is not None and (not self._last.done() or self._last.replicating)

    def resume(self) -> int:
        step = self._checkpointer.resume(self._objects)
        self._checkpointer.prepare(self._objects)
        return step

    def maybe_save(self, step: int) -> bool:
        handle = self._checkpointer.maybe_save(step, self._objects)
        self._last = handle or self._last
        return handle is not None


class _Dcp:
    def __init__(self, settings: Settings, entry: Entry, state: State) -> None:
        setup = Setup(store_of(settings, entry), "cpu", {"keep_last": _KEPT})
        self.saver, self._state, self._every = (
            DcpThread(setup, DcpThread.with_defaults({})),
            state,
            entry.every,
        )

    @property
    def busy(self) -> bool:
        return self.saver.writing

    def resume(self) -> int:
        folders = list(Path(self.saver.setup.folder).glob("*"))
        whole = [int(folder.name) for folder in folders if (folder / ".metadata").exists()]
        self.saver.step = step = max(whole, default=0)
        if step:
            self.saver.load(self._state)
        return step

    def maybe_save(self, step: int) -> bool:
        if due := step % self._every == 0:
            self.saver.step = step
            self.saver.write(self._state)
        return due


def store_of(settings: Settings, entry: Entry) -> str:
    return os.path.join(settings.disk, entry.label)


def run_attempt(settings: Settings, entry: Entry, attempt: Attempt, notes: Path) -> None:
    """It always ends in SIGKILL. The clock starts with the training ready, just before the resume."""
    os.environ["GROUP_RANK"] = str(dist.get_rank())
    training = _Training(settings)
    began = max(gather(time.monotonic()))
    deadline, finishes = began + attempt.seconds, attempt.ending == "finish"
    if not finishes:
        lost = attempt.ending == "node" and attempt.node == dist.get_rank()
        timer = threading.Timer(deadline - time.monotonic(), _die, kwargs={"with_children": lost})
        timer.daemon = True
        timer.start()
    try:
        with _slow_dcp(settings):
            saver = (_Engine if entry.engine else _Dcp)(settings, entry, training.state)
            step = saver.resume()
            progress = Progress(step, time.monotonic() - began, step)
            _note(notes, progress)
            while not _on_any_rank(finishes and time.monotonic() > deadline):
                busy, started = saver.busy, time.monotonic()
                training.step(step := step + 1)
                quiet_step = None if busy else time.monotonic() - started
                saves = progress.saves + saver.maybe_save(step)
                progress = progress._replace(step=step, saves=saves, quiet_step=quiet_step)
                _note(notes, progress)
    except BaseException:  # DCP's errors are no Exceptions.
        if finishes or time.monotonic() < deadline:
            raise
        timer.join()  # Another rank was killed a moment before this one.
    seconds = time.monotonic() - began
    _note(notes, progress._replace(quiet_step=None, seconds=seconds, digests=training.digests()))
    with contextlib.suppress(RuntimeError):  # A rank that has passed it is gone at once.
        dist.barrier()
    _die(with_children=True)


def read_progress(notes: Path) -> list[Progress]:
    """Also removes the notes, for the next attempt."""
    lines = notes.read_text().split("\n")[:-1] if notes.exists() else []
    notes.unlink(missing_ok=True)
    return [Progress(), *(Progress(*json.loads(line)) for line in lines)]


def run_uninterrupted(settings: Settings, steps: set[int]) -> dict[int, tuple[int, ...]]:
    """The digests after those steps, of the same training with no saves and no failures."""
    training = _Training(settings)
    digests = {0: training.digests()}
    for step in range(1, max(steps, default=0) + 1):
        training.step(step)
        if step in steps:
            digests[step] = training.digests()
    return digests


def try_dcp(settings: Settings) -> tuple[float, float, float]:
    """The seconds of a step, of one of DCP's saves beside the steps, and of the training that this costs."""
    training, entry = _Training(settings), Entry("trial", every=1)
    plain = statistics.median(_timed_step(training, step) for step in range(5))
    with _slow_dcp(settings):
        dcp = _Dcp(settings, entry, training.state)
        for number in range(1, _DCP_TRIALS + 1):  # The last counts, since the first also plans.
            began, steps = time.monotonic(), 0
            dcp.maybe_save(number)
            while _on_any_rank(dcp.busy):
                training.step(steps := steps + 1)
            duration = time.monotonic() - began
        dcp.saver.close()
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(store_of(settings, entry))
    return plain, duration, max(0.0, duration - steps * plain)


def _keep_freed_memory() -> None:
    """As a GPU's allocator does. Page faults would otherwise make every step's time uneven."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def _timed_step(training: _Training, number: int) -> float:
    began = time.monotonic()
    training.step(number)
    return time.monotonic() - began


def _on_any_rank(condition: bool) -> bool:
    count = torch.tensor(int(condition))
    dist.all_reduce(count)
    return bool(count)


def _note(notes: Path, progress: Progress) -> None:
    if dist.get_rank() == 0:
        with notes.open("a") as file:
            file.write(json.dumps(progress) + "\n")


def _die(*, with_children: bool) -> NoReturn:
    """A writer process outlives its trainer, but not its node."""
    if with_children:
        for status in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                if int(status.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                    os.kill(int(status.parent.name), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)
    raise SystemExit


class _SlowFile(io.FileIO):
    link: Link

    def write(self, data: Any) -> int:
        with self.link.carrying(memoryview(data).nbytes):
            return super().write(data)

    def read(self, size: int | None = -1) -> bytes:
        with self.link.carrying(len(data := super().read(size))):
            return data

    def readinto(self, buffer: Any) -> int:
        with self.link.carrying(memoryview(buffer).nbytes):
            return super().readinto(buffer)


def _slow_dcp(settings: Settings) -> contextlib.AbstractContextManager[Any]:
    """DCP's tensor files go through the same link as an engine's."""
    plain = FileSystem.create_stream

    @contextlib.contextmanager
    def create_stream(self: FileSystem, path: Any, mode: str) -> Iterator[io.IOBase]:
        if not str(path).endswith(".distcp"):
            with plain(self, path, mode) as stream:
                yield stream
            return
        with _SlowFile(path, mode) as file:
            file.link = link_of(settings.rate // settings.nodes)
            yield file

    return mock.patch.object(FileSystem, "create_stream", create_stream)
