"""An installed engine as a contender."""

from __future__ import annotations

import os
from typing import Any

from engines.bench.contenders.contender import Contender, Setup
from engines.bench.harness.disk import evict, remove
from engines.bench.harness.slow_disk import slowed
from engines.bench.harness.states import State
from engines.checkpointer.front import Checkpointer
from engines.saving.handle import SaveHandle


class _Checkpointer(Checkpointer):
    """With the two things that a benchmark needs and a training job does not."""

    def flush(self) -> None:
        """An engine with tiers goes on copying after the commit."""
        self.wait()
        self._saver.choice.engine.flush()

    def folders(self) -> list[str]:
        """That of each tier, and last the directory."""
        return [location.path() for location in self._saver.places.locations()]


class Ours(Contender):
    kind = "engine"

    def __init__(self, setup: Setup, options: dict[str, Any]) -> None:
        super().__init__(setup, options)
        with slowed(setup.rate):
            self.checkpointer = _Checkpointer(setup.folder, writer=options, **setup.checkpoint)
        self.handles: list[SaveHandle] = []
        """Of the saves since `clear`."""

    @classmethod
    def with_defaults(cls, options: dict[str, Any]) -> dict[str, Any]:
        return options

    def write(self, state: State) -> None:
        self.handles.append(self.checkpointer.save(self.step, state.objects))

    def wait(self) -> None:
        self.handles[-1].wait()

    def settle(self) -> None:
        self.checkpointer.flush()

    def own_stalls(self) -> list[float]:
        return [handle.stall for handle in self.handles]

    def before_load(self) -> None:
        for folder in self.copies(self.checkpointer.folders()):
            evict(folder)

    def load(self, state: State) -> None:
        self.checkpointer.load(state.objects, self.step)

    def clear(self) -> None:
        self.settle()
        for folder in self.copies(self.checkpointer.folders()):
            remove(folder)
        self.handles = []

    def close(self) -> None:
        self.checkpointer.close()

    def copies(self, folders: list[str]) -> list[str]:
        """Where the saves are in those folders."""
        names = [os.path.basename(handle.path) for handle in self.handles]
        return [os.path.join(folder, name) for folder in folders for name in names]
