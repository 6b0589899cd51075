"""A run's history as it is shown: the events, and what saving and restarting have cost."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from engines.catalog import history as history_file
from engines.catalog.history import HistoryEvent
from engines.catalog.index import Index
from engines.catalog.recorded import recorded_in
from engines.errors import CheckpointNotFound
from engines.storage.resolve import resolve


@dataclass(frozen=True)
class History:
    """What `read_history` found. Times are in seconds, and cover the jobs among `events`."""

    directory: str
    events: tuple[HistoryEvent, ...]
    """Oldest first. A save has its recorded metrics too."""
    kept: tuple[str, ...]
    """The ids of the saves that are still in the directory."""
    running: float
    """From each job's start to its last sign of life. The time between jobs does not count."""
    stalled: float
    """Training waited this long for saves."""
    resuming: float
    redone: float
    """Training that is known to have been done again, since a job resumed from before it."""
    perhaps_redone: float
    """At most this much more was lost after the jobs' last signs of life."""
    lost_share: float | None
    """`stalled`, `resuming` and `redone` as a share of `running`. `None` if no job was recorded."""
    lost_share_at_most: float | None
    """The same with `perhaps_redone`."""


def read_history(
    directory: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    follow_links: bool = False,
) -> History:
    """Each save and resume of a `Checkpointer`'s directory, pruned saves included, and the time lost."""
    place = resolve(directory, storage_options, follow_links=follow_links, timeout=None)
    events, recorded = history_file.read(place), recorded_in(place)
    entries = Index(place).entries()
    summaries = {e.id: replace(e.summary, step=e.step) for e in entries if e.id and e.summary}
    if not events and not summaries:
        raise CheckpointNotFound(
            f"{place.path()} has no history and no steps. Give a Checkpointer's directory."
        )
    known = {event.id for event in events}
    # A job may be killed between a commit and its line, and version 0.1 wrote none.
    events += [
        HistoryEvent(
            "save", s.created, s.step, s.id, nbytes=s.tensor_bytes, world_size=s.world_size, metrics=s.metrics
        )
        for s in summaries.values()
        if s.id not in known
    ]
    events = [
        replace(event, metrics=event.metrics | recorded.get(event.id or "", {}))
        if event.kind == "save"
        else event
        for event in sorted(events, key=lambda event: event.time)
    ]
    costs = _Costs()
    for event in events:
        costs.add(event)
    lost, at_most = costs.stalled + costs.resuming + costs.redone, costs.running + costs.unseen
    return History(
        directory=place.path(),
        events=tuple(events),
        kept=tuple(summaries),
        running=costs.running,
        stalled=costs.stalled,
        resuming=costs.resuming,
        redone=costs.redone,
        perhaps_redone=costs.perhaps_redone,
        lost_share=min(1, lost / costs.running) if costs.running else None,
        lost_share_at_most=min(1, (lost + costs.perhaps_redone) / at_most) if costs.running else None,
    )


class _Costs:
    """Goes through the events with a clock of *work*: the training time that the live state has behind it.

    A resume sets that clock back to what it showed at that step's save, and the difference is redone.
    """

    def __init__(self) -> None:
        self.running = self.stalled = self.resuming = self.redone = self.perhaps_redone = 0.0
        self.unseen = 0.0
        """The part of `perhaps_redone` that lies after the last signs of life, and so outside `running`."""
        self._work = 0.0
        self._work_at: dict[int | None, float] = {}
        self._step: int | None = None
        self._since: float | None = None
        """When training last got going. `None` outside of a job."""
        self._alive: float | None = None
        self._longest = 0.0
        """Of this job's stretches without a save. It would have left another sign of life within that."""
        self._tail = self._unseen_tail = 0.0

    def add(self, event: HistoryEvent) -> None:
        if event.kind == "start":
            self._start(event.time)
        elif event.kind != "persist" and (self._since is not None or event.stall is not None):
            if self._since is None:  # The job's start has been dropped from the record.
                self._start(event.time)
            {"resume": self._resume, "save": self._save, "end": self._end}[event.kind](event)

    def _start(self, at: float) -> None:
        if self._since is not None and self._alive is not None:  # The job before was killed.
            limit = self._since + self._longest if self._longest else at
            self._tail = max(0.0, min(at, limit) - self._since)
            self._unseen_tail = max(0.0, min(at, limit) - self._alive)
        self._since = self._alive = at
        self._longest = 0.0

    def _resume(self, event: HistoryEvent) -> None:
        then = self._work_at.setdefault(event.step, self._work)
        self.redone += max(0.0, self._work - then)
        self.perhaps_redone += self._tail
        self.unseen += self._unseen_tail
        self.resuming += event.duration or 0
        self._work, self._step, self._tail, self._unseen_tail = then, event.step, 0.0, 0.0
        self._since = event.time + (event.duration or 0)
        self._lives_until(self._since)

    def _save(self, event: HistoryEvent) -> None:
        self._trained_until(event)
        if event.failure is None:
            self._work_at[event.step] = self._work
        self.stalled += event.stall or 0
        self._since, self._tail, self._unseen_tail = event.time + (event.stall or 0), 0.0, 0.0
        self._lives_until(event.time + max(event.stall or 0, event.duration or 0))

    def _end(self, event: HistoryEvent) -> None:
        if event.step is None:  # Without `maybe_save`, nothing tells whether it trained after its last save.
            self._tail = max(0.0, event.time - (self._since or event.time))
        elif event.step != self._step:
            self._trained_until(replace(event, time=event.time - (event.duration or 0)))
        self._lives_until(event.time)
        self._since = None

    def _trained_until(self, event: HistoryEvent) -> None:
        stretch = max(0.0, event.time - (self._since or event.time))
        self._work, self._step, self._longest = self._work + stretch, event.step, max(self._longest, stretch)

    def _lives_until(self, at: float) -> None:
        if self._alive is not None and at > self._alive:
            self.running, self._alive = self.running + at - self._alive, at
