"""One save, as its trainer sees it."""

from __future__ import annotations

import threading
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from engines.errors import SaveFailed
from engines.runtime.outcome import Outcome
from engines.saving.run import SaveRun


@dataclass
class Unstarted:
    """In the place of a `SaveRun`, for a save that failed before it could be handed to the engine."""

    step: int | None
    path: str
    stall: float
    outcome: Outcome = field(default_factory=lambda: Outcome("Saving"))
    shared_by_all, on_own_thread = True, False
    duration, copy, replication, bytes_written = None, None, None, 0

    @property
    def staged(self) -> threading.Event:
        return self.outcome.ended


class SaveHandle:
    """Tells when a save is staged and when it is committed. It can also be awaited."""

    def __init__(self, run: SaveRun | Unstarted) -> None:
        self._run = run
        self.step = run.step
        self.shared_by_all = run.shared_by_all
        """Whether all ranks write to one folder. On node-local disks each node has only its own part."""

    @property
    def path(self) -> str:
        """The checkpoint's folder. If the engine has a tier, that is the one there until it is persisted."""
        return self._run.path

    @property
    def stall(self) -> float:
        """Seconds that training has waited for this save, in `save()` and in the next optimizer step."""
        return self._run.stall

    @property
    def duration(self) -> float | None:
        """Seconds from the call of `save()` to the commit."""
        return self._run.duration

    @property
    def bytes_written(self) -> int:
        """By this rank, once committed. Files that an incremental save linked do not count."""
        return self._run.bytes_written

    @property
    def error(self) -> SaveFailed | None:
        """Why the save failed, or its copy from a tier did. `None` until then. Looking raises nothing."""
        copy = self._run.copy
        return self._run.outcome.error or (copy.outcome.error if copy else None)

    def __repr__(self) -> str:
        state = "failed" if self._run.outcome.error else "committed" if self.done() else "in flight"
        return f"<SaveHandle {self.path}: {state}>"

    def done(self) -> bool:
        """Whether the save has ended, well or badly. `wait()` tells which."""
        return self._run.outcome.ended.is_set()

    def wait(self, timeout: float | None = None) -> None:
        """Block until the checkpoint is committed and durable. Raises `SaveFailed`, or `TimeoutError`."""
        if not self._run.on_own_thread:
            self._run.outcome.wait(timeout)

    def wait_staged(self, timeout: float | None = None) -> None:
        """Block until the engine has its own copy of everything, so that any tensor may be changed."""
        self._run.outcome.wait(timeout, until=self._run.staged)

    def persisted(self) -> bool:
        """Whether the checkpoint is in `checkpoint.directory`. Only tiers make that differ from committed."""
        copy = self._run.copy
        return copy.persisted if copy else self.done() and self._run.outcome.error is None

    def wait_persisted(self, timeout: float | None = None) -> bool:
        """Block until it is, or until that is ruled out since a newer one will be persisted in its place."""
        left = self._left_after_commit(timeout)
        if self._run.copy is None:
            return True
        self._run.copy.outcome.wait(left)
        return self._run.copy.persisted

    @property
    def replicating(self) -> bool:
        """Whether the save is committed, and is still being copied to other nodes or waiting for that."""
        replication = self._run.replication
        return replication is not None and bool(replication.committed) and not replication.ended.is_set()

    def replicated(self) -> bool:
        """Whether `wait_replicated()` has its answer, and that is yes."""
        replication = self._run.replication
        if replication is not None and replication.enough:
            return replication.replicated
        return self.persisted() and (self._run.copy is not None or self.shared_by_all)

    def wait_replicated(self, timeout: float | None = None) -> bool:
        """Block until the checkpoint would survive the loss of as many nodes as the tier has `replicas`.

        Returns `False` if its copies were skipped for a newer save's, or have failed. Without replicas, or
        with too few nodes for them, it waits as `wait_persisted()` does. A checkpoint directory that the
        nodes do not share survives no loss, and gives `False`. Raises `SaveFailed`, or `TimeoutError`.
        """
        replication = self._run.replication
        if replication is not None and replication.enough:
            replication.wait(self._left_after_commit(timeout))
        else:
            self.wait_persisted(timeout)
        return self.replicated()

    def _left_after_commit(self, timeout: float | None) -> float | None:
        began = time.monotonic()
        self.wait(timeout)
        return None if timeout is None else max(0.0, timeout - (time.monotonic() - began))

    def __await__(self) -> Generator[Any, None, SaveHandle]:
        yield from self._run.outcome.__await__()
        return self
