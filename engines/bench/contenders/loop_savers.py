"""What a training loop calls to save: nothing, an engine, or DCP."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from engines.bench.contenders import dcp
from engines.bench.contenders.ours import copies, finish_background
from engines.bench.harness.disk import remove
from engines.bench.harness.states import check_equal
from engines.bench.harness.trainer import Pieces, Trainer, check_checkpoint
from engines.checkpointer.front import Checkpointer
from engines.saving.handle import SaveHandle
from engines.workers import Workers

_KEPT = 2


class LoopSaver:
    """Never saves."""

    def save(self) -> None:
        pass

    def before_update(self) -> None:
        pass

    def finish(self) -> list[float]:
        """Wait for the saves since the last `clear`, and give each one's stall."""
        return []

    def check(self, expected: Pieces) -> None:
        """Compare the last save with the values of its moment."""

    def clear(self) -> None:
        pass

    def close(self) -> None:
        pass


class EngineSaver(LoopSaver):
    def __init__(self, trainer: Trainer, folder: str, writer: dict[str, Any], snapshot: str) -> None:
        self._state, self._step = trainer.state, 0
        self._checkpointer = Checkpointer(folder, writer=writer, snapshot=snapshot, keep_last=_KEPT)
        self._handles: list[SaveHandle] = []

    def save(self) -> None:
        self._step += 1
        self._handles.append(self._checkpointer.save(self._step, self._state))

    def finish(self) -> list[float]:
        finish_background(self._checkpointer)
        return [handle.stall for handle in self._handles]

    def check(self, expected: Pieces) -> None:
        check_checkpoint(self._handles[-1].path, expected)

    def clear(self) -> None:
        while self._handles:
            for folder in copies(self._checkpointer, self._handles.pop()):
                remove(folder)

    def close(self) -> None:
        self._checkpointer.close()


class DcpSaver(LoopSaver):
    """Gets the same tensors as the engines, as a flat dict that it does not have to build anew."""

    def __init__(self, trainer: Trainer, folder: str, name: str, threads: Callable[[], int]) -> None:
        self._state, self._folder, self._threads = _flat(trainer.pieces()), folder, threads
        writer: Any = "thread" if name == "dcp-thread" else "process"
        self._saver = dcp.AsyncSaver(writer, trainer.device, background_staging=name == "dcp-overlap")
        self._stalls: list[float] = []
        self._remover = Workers(1, "remove")
        self._removals: list[Any] = []

    def save(self) -> None:
        started, number = time.perf_counter(), len(self._stalls)
        self._saver.save(self._state, self._path(number), self._threads())
        # DCP has no retention. This gives it the engines', off the trainer's thread.
        if number > _KEPT and dist.get_rank() == 0:
            self._removals.append(self._remover.submit(shutil.rmtree, self._path(number - _KEPT - 1)))
        self._stalls.append(time.perf_counter() - started)

    def before_update(self) -> None:
        started = time.perf_counter()
        self._saver.wait_staged()
        self._stalls[-1] += time.perf_counter() - started

    def finish(self) -> list[float]:
        self._saver.wait()
        while self._removals:
            self._removals.pop().result()
        return self._stalls

    def check(self, expected: Pieces) -> None:
        loaded = {name: torch.zeros_like(tensor, device="cpu") for name, tensor in self._state.items()}
        dcp.load_into(loaded, self._path(len(self._stalls) - 1))
        check_equal(_flat(expected), loaded)

    def clear(self) -> None:
        remove(self._folder)
        self._stalls = []

    def close(self) -> None:
        self._remover.shutdown()
        self._saver.close()

    def _path(self, number: int) -> str:
        return os.path.join(self._folder, str(number))


def _flat(pieces: Pieces) -> dict[str, torch.Tensor]:
    return {f"{name}@{start}": piece for (name, start), piece in pieces.items()}
