"""Saving live objects to named folders and loading them in place, on all ranks together."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Collection
from typing import Any

from engines.config import CheckpointConfig
from engines.errors import CheckpointNotFound, CorruptCheckpoint
from engines.hosts.reading import settled
from engines.loading.candidates import Candidate
from engines.loading.loader import Loader
from engines.ranks.team import team_of
from engines.saving.handle import SaveHandle
from engines.saving.request import Request
from engines.saving.saver import Saver, await_all_copies
from engines.storage.resolve import resolve


class RankedFolders:
    """As a `Checkpointer`, each rank writes its share, and any number of ranks can load."""

    def __init__(self, config: CheckpointConfig) -> None:
        self._config, self._saver = config, Saver(config, None, team_of)
        self.damaged: set[str] = set()
        """The saves that loads have found damaged."""
        self.started: set[str] = set()
        """The paths saved to so far, which need not exist yet."""

    def on_rank_zero(self, purpose: str, work: Callable[[], Any]) -> Any:
        """Every rank gets the JSON value, or the error."""
        return self._saver.team.agree(purpose, 2 * self._config.timeout, lambda: None, lambda _: work())

    def save(
        self, state: dict[str, Any], path: str, metrics: Any, on_commit: Callable[[SaveHandle], object]
    ) -> SaveHandle:
        started = time.perf_counter()
        request = Request(state, started, folder=resolve(path), metrics=metrics, on_commit=on_commit)
        handle = self._saver.save(request)
        self.started.add(path)
        return handle

    def load(self, state: dict[str, Any], path: str, optional: Collection[str] = ()) -> None:
        saver, folder, team = self._saver, resolve(path), self._saver.team
        await_all_copies()

        def look() -> str | None:
            entry = settled(folder, self._config.timeout)
            if entry is None:
                raise CheckpointNotFound(f"There is no checkpoint at {folder.path()}.")
            if entry.problem is not None:
                raise entry.problem
            return entry.id

        self.wait()
        save = self.on_rank_zero("a load", look)
        hosts = team.agree("a load", self._config.timeout, socket.gethostname, lambda names: len(set(names)))
        loader = Loader(team, self._config, state, True, optional)
        try:
            loader.load(Candidate(save, 0, folder.path(), None, [folder], hosts))
        except CorruptCheckpoint:
            self.damaged.add(save)
            raise
        if saver.frozen is not None:
            saver.frozen.loaded(loader.loaded)
            saver.frozen.observe_state(state, team.rank)

    def wait(self) -> None:
        """Returns once every rank is done, rank 0's `on_commit` included. A failure is raised on all."""
        self._saver.drain()
        self._saver.team.agree("wait()", self._config.timeout, self._saver.wait)

    def close(self, error: BaseException | None) -> None:
        """`error` is the exception on its way out, which a failed save must not hide."""
        self._saver.close_during(error)
