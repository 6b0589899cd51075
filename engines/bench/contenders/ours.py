"""An installed engine as a contender."""

from __future__ import annotations

import os
from typing import Any

from engines.bench.contenders.contender import Contender
from engines.bench.harness.disk import evict, remove
from engines.bench.harness.states import Workload
from engines.checkpointer.front import Checkpointer
from engines.saving.handle import SaveHandle


def finish_background(checkpointer: Checkpointer) -> None:
    """An engine with tiers goes on copying after the commit, which would slow the next contender."""
    checkpointer.wait()
    checkpointer._saver.choice.engine.flush()


def has_tiers(checkpointer: Checkpointer) -> bool:
    return len(checkpointer._saver.places()) > 1


def copies(checkpointer: Checkpointer, handle: SaveHandle) -> list[str]:
    """A save's folder in each tier, and last in the directory."""
    return [place.path(os.path.basename(handle.path)) for place, _ in checkpointer._saver.places()]


class Ours(Contender):
    kind = "engine"

    def __init__(self, work: Workload, folder: str, options: dict[str, Any]) -> None:
        super().__init__(work, folder, options)
        self._checkpointer = Checkpointer(folder, writer=options, snapshot="eager")

    @classmethod
    def with_defaults(cls, options: dict[str, Any]) -> dict[str, Any]:
        return dict(options)

    def save(self) -> None:
        self._handle = self._checkpointer.save(self.step, {"state": self.work.whole})

    def wait(self) -> None:
        self._handle.wait()

    def before_load(self) -> None:
        finish_background(self._checkpointer)
        self.work.blank_targets()
        for folder in copies(self._checkpointer, self._handle):
            evict(folder)

    def load(self) -> None:
        self._checkpointer.load({"state": self.work.whole_targets}, self.step)

    def clear(self) -> None:
        finish_background(self._checkpointer)
        for folder in copies(self._checkpointer, self._handle):
            remove(folder)

    def close(self) -> None:
        self._checkpointer.close()
