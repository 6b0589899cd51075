"""A script that was written for DCP, with only its import changed."""

from __future__ import annotations

from typing import Any

from engines.bench.contenders.contender import Contender
from engines.bench.harness.states import State
from engines.hosts import dcp


class StandIn(Contender):
    """`async_save` with no settings, and no argument but the folder."""

    kind = "engine"
    _committed: Any = None

    def write(self, state: State) -> None:
        self._committed = dcp.async_save(state.whole, checkpoint_id=self.step_folder)

    def wait(self) -> None:
        self._committed.result()

    def load(self, state: State) -> None:
        dcp.load(state.whole, checkpoint_id=self.step_folder)

    def close(self) -> None:
        dcp.close()
