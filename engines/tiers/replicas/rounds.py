"""Choosing the saves to copy. Rank 0 does that for all, since a save counts only if every node copies it.

A *round* copies one save. The next round takes the newest that has been committed meanwhile. Rank 0 puts
its `Status` in the ranks' store, where the others look it up, and the nodes report there too.
"""

from __future__ import annotations

import json
import logging
import math
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from engines.format import names
from engines.format.documents import dump
from engines.ranks.errors import name_ranks
from engines.runtime.control import Failure

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]

log = logging.getLogger("engines")
_REMEMBERED = 64
_WARN_SECONDS = 60.0


class Status(NamedTuple):
    kept: Sequence[str] = ()
    """The last replicated save. Until this job has one, all that earlier jobs have left replicas of."""
    copying: str | None = None
    waiting: str | None = None
    ended: int = 0
    """The sequence of the last save that has ended. Up to it, all but those two are decided."""
    replicated: Sequence[str] = ()
    """The most recent ones."""
    round: int = 0
    failures: int = 0
    """How many rounds have failed. Links that one of them used are not used again."""
    moved: int = 0
    """Grows while a round makes progress."""

    @property
    def needed(self) -> list[str]:
        """The saves that every tier must keep."""
        return [*self.kept, *filter(None, [self.copying, self.waiting])]

    def has_decided(self, save: str) -> bool:
        return names.sequence_of(save) <= self.ended and save not in (self.copying, self.waiting)


def read_status(store: Store) -> Status | None:
    return Status(*json.loads(text)) if (text := _look(store, "status")) else None


class RoundReports:
    """What the nodes say about one round."""

    def __init__(self, store: Store, number: int) -> None:
        self._store, self._number = store, number

    def post(self, kind: str, item: object) -> None:
        self._store.append(f"{self._number}/{kind}", f"{dump(item).decode()},")  # type: ignore[attr-defined]

    def posted(self, kind: str) -> list[list[object]]:
        return list(json.loads(b"[%s]" % _look(self._store, f"{self._number}/{kind}").removesuffix(b",")))

    def post_end(self, node: int, failure: Failure | None) -> None:
        self.post("ends", [node, failure and f"{failure.cause} ({failure.path})"])

    def note_progress(self) -> None:
        self._store.add(f"{self._number}/moved", 1)

    def progress(self) -> int:
        return int(_look(self._store, f"{self._number}/moved") or 0)

    def clear(self) -> None:
        for kind in ("ends", "holdings", "moved"):
            self._store.delete_key(f"{self._number}/{kind}")


class Leader:
    """Gives a round up once nothing has moved for `patience` seconds."""

    def __init__(self, store: Store, nodes: Sequence[int], kept: Sequence[str], patience: float) -> None:
        self._store, self._nodes, self._patience = store, nodes, patience
        self.status = self._published = Status(kept)
        self._steps: dict[str | None, int] = {}
        self._lock = threading.Lock()
        self._quiet, self._looked = 0.0, time.monotonic()
        self._warned: dict[str, float] = {}

    def offer(self, save: str, step: int, *, committed: bool) -> None:
        """On the save's own thread, so it must not wait for the store."""
        with self._lock:
            status = self.status._replace(ended=max(self.status.ended, names.sequence_of(save)))
            if committed:
                if status.waiting is not None:
                    self._warn(
                        "Step %d gets no replicas, since step %d is still being copied to other nodes. "
                        "The copies skip to the newest save.",
                        *(self._steps.pop(status.waiting), self._steps[status.copying]),
                    )
                self._steps[save], status = step, status._replace(waiting=save)
            self.status = self._begin_next(status)

    def advance(self) -> Status:
        """End the round if its time has come, and publish what has changed."""
        if self.status.copying is not None:
            self._judge(RoundReports(self._store, self.status.round))
        if (status := self.status) != self._published:
            self._store.set("status", dump(status).decode())
            self._published = status
        return status

    def _begin_next(self, status: Status) -> Status:
        if status.copying is not None or status.waiting is None:
            return status
        self._quiet, self._looked = 0.0, time.monotonic()
        return status._replace(copying=status.waiting, waiting=None, round=status.round + 1, moved=0)

    def _judge(self, reports: RoundReports) -> None:
        ends, moved, now = reports.posted("ends"), reports.progress(), time.monotonic()
        # A long gap means that this process was suspended, and perhaps the others with it.
        passed, self._looked = min(now - self._looked, 1), now
        self._quiet = self._quiet + passed if moved == self.status.moved else 0.0
        cause = next((f"on rank {node}, {cause}" for node, cause in ends if cause), None)
        working = sorted(set(self._nodes).difference(node for node, _ in ends))
        if working and cause is None and self._quiet > self._patience:
            cause = f"{name_ranks(working)} made no progress for {self._patience:g} s"
        with self._lock:
            self.status = self.status._replace(moved=moved)
            if working and cause is None:
                return
            self.status = self._begin_next(self._end_round(self.status, cause))
        reports.clear()

    def _end_round(self, status: Status, cause: str | None) -> Status:
        save, step = str(status.copying), self._steps.pop(status.copying)
        if cause is None:
            log.info("Step %d is replicated.", step)
            replicated = [*status.replicated[-_REMEMBERED:], save]
            return status._replace(copying=None, kept=[save], replicated=replicated)
        self._warn(
            "Step %d is saved, but was not copied to other nodes: %s. The next save will be.", step, cause
        )
        return status._replace(copying=None, failures=status.failures + 1)

    def _warn(self, message: str, *values: object) -> None:
        """A job may save every second, so each kind is a warning only once a minute."""
        due = time.monotonic() - self._warned.get(message, -math.inf) > _WARN_SECONDS
        if due:
            self._warned[message] = time.monotonic()
        log.log(logging.WARNING if due else logging.INFO, message, *values)


def _look(store: Store, key: str) -> bytes:
    """`get` would block if rank 0 had just removed the key. A comparison that fails never waits."""
    return store.compare_set(key, "?", "?").removeprefix(b"?")
