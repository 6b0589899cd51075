"""Choosing which saves to persist, so that all ranks copy the same ones.

Only the newest committed save, or the last finite one, can be started, and only while no later one is under
way. Rank 0 starts it when it is due, and any rank does when it exits. The others join when they see that in
the directory, or when the next save's agreement names it, which is also what keeps it from being evicted.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Collection

from engines.sdk import CheckpointConfig, Replica, Ticket


class Persister:
    def __init__(self, interval: float, versions: int, config: CheckpointConfig) -> None:
        self._interval, self._versions, self._config = interval, versions, config
        self._waiting: Replica | None = None
        self._running: list[Replica] = []
        self.last: Replica | None = None
        """The one that was started last."""
        self._saving = self._closed = False
        self._started_at = -math.inf
        self._best: list[float] = []
        self._changed = threading.Condition()
        self._watcher = threading.Thread(target=self._watch, name="zero-ckpt-nebula", daemon=True)
        self._watcher.start()

    def pause(self) -> list[str]:
        """A save begins: start nothing unasked until `offer`. Returns the saves that are being copied."""
        with self._changed:
            self._saving = True
            return [replica.id for replica in self._unfinished()]

    def join_in(self, saves: Collection[str]) -> None:
        with self._changed:
            if self._waiting is not None and self._waiting.id in saves:
                self._start()

    def make_room(self, ticket: Ticket) -> None:
        """Before a commit: wait for the copies whose files it would replace, or leave no room for."""
        with self._changed:
            running = self._unfinished()
        for place, replica in enumerate(running):
            if len(running) - place >= self._versions or replica.step == ticket.summary.step:
                replica.join(ticket.control)
        ticket.spare = set(ticket.spare) - {replica.id for replica in running if replica.done()}

    def offer(self, replica: Replica | None) -> None:
        """The save has ended, and has a replica if it is committed."""
        with self._changed:
            self._saving = False
            if replica is not None:
                if self._waiting is not None and not self._closed and replica.diverged_since(self._waiting):
                    self._start()  # The last finite save must reach the directory. All ranks judge alike.
                self._skip()
                self._waiting = replica
                if self._closed:
                    self._skip()
                elif replica.inherited or (replica.rank == 0 and self._asked_for(replica)):
                    self._start()
            # Here, since the watcher may find no gap between saves that follow each other closely.
            self._start_if_due()
            self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._start()
            running = self._unfinished()
        for replica in running:
            replica.join()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._skip()
            self._changed.notify_all()
        self._watcher.join(1)  # It may be in a call to storage that no longer answers.

    def _asked_for(self, replica: Replica) -> bool:
        """Whether `keep_every` or `keep_best` promises to keep it, which they can only in the directory."""
        every, best = self._config.keep_every, self._config.keep_best
        score = replica.metrics.get(best.metric) if best else None
        if best is not None and score is not None:
            score = score if best.mode == "min" else -score
            if len(self._best) < best.count or score < self._best[-1]:
                self._best = sorted([*self._best, score])[: best.count]
                return True
        return every is not None and replica.step % every == 0

    def _unfinished(self) -> list[Replica]:
        self._running = [replica for replica in self._running if not replica.done()]
        return list(self._running)

    def _start_if_due(self) -> None:
        leads = self._waiting is not None and self._waiting.rank == 0
        due = time.monotonic() - self._started_at >= self._interval
        if leads and due and not self._saving and not self._unfinished():
            self._start()

    def _start(self) -> None:
        replica, self._waiting = self._waiting, None
        if replica is not None:
            replica.start(after=self.last, incremental=self._config.incremental)
            self._running.append(replica)
            self.last, self._started_at = replica, time.monotonic()

    def _skip(self) -> None:
        replica, self._waiting = self._waiting, None
        if replica is not None:
            replica.skip()

    def _watch(self) -> None:
        while True:
            with self._changed:
                self._changed.wait(self._waiting.look_seconds if self._waiting else 0)
                self._changed.wait_for(lambda: self._closed or self._waiting is not None)
                if self._closed:
                    return
                self._start_if_due()
                replica = self._waiting
            if replica is not None and replica.begun_elsewhere():
                self.join_in([replica.id])
