"""One rank's side of replication: following the rounds, and telling each save's handle how it ended."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from engines.commit.spec import FolderGroup
from engines.errors import ConfigError, warn
from engines.format import names
from engines.ranks.team import Team
from engines.runtime.control import Control
from engines.runtime.waiting import polls
from engines.tiers.replicas.folders import list_replicas
from engines.tiers.replicas.node import Node
from engines.tiers.replicas.rounds import Leader, Status, read_status

log = logging.getLogger("engines")
_PURPOSE = "a first save (the replicas)"
_STALL_SECONDS = 60.0
_EXIT_SECONDS = 10.0
_LINGER_SECONDS = 5.0
_WAKE_SECONDS = 0.05
_LOOKS_A_SECOND = 500
"""Of all ranks together, since each look is a request to their store."""


class _Arrival(NamedTuple):
    node: int
    replicas: int
    found: list[str]
    """The saves that its tier has replicas of."""


class _Layout(NamedTuple):
    nodes: list[int]
    found: list[str]


class Replication:
    """One save's way to the other nodes, as one rank sees it."""

    def __init__(self, save: str, step: int, folder: str | None, replicator: Replicator) -> None:
        self.id, self.step, self.folder = save, step, folder
        self.enough = replicator.enough
        """Whether the job has the nodes for as many replicas as were asked for."""
        self.committed: bool | None = None
        """`None` while the save is being written."""
        self.replicated = False
        self.ended = threading.Event()
        self._replicator = replicator

    def offer(self, *, committed: bool, spare: Collection[str]) -> None:
        """The save has ended. `spare` are those that its engine wanted kept."""
        self._replicator.offer(self, committed=committed, spare=spare)

    def wait(
        self, timeout: float | None = None, *, patience: float | None = None, control: Control | None = None
    ) -> bool:
        """Whether it is replicated. After `patience` seconds with no news from rank 0, that is a no."""
        started, quiet, news = time.monotonic(), 0.0, self._replicator.news
        patience = patience or 2 * self._replicator.patience + _EXIT_SECONDS
        while not self.ended.wait(_WAKE_SECONDS if timeout is None else min(timeout, _WAKE_SECONDS)):
            if timeout is not None and time.monotonic() - started >= timeout:
                raise TimeoutError(f"Replicating step {self.step} is still under way after {timeout:g} s.")
            if control is not None:
                control.advance()
            # By turns, so that time in which this process was suspended does not count.
            quiet, news = (
                quiet + _WAKE_SECONDS if news == self._replicator.news else 0.0,
                self._replicator.news,
            )
            if quiet > patience:
                log.warning(
                    "Step %d has no replicas: the other nodes are silent for %g s.", self.step, patience
                )
                self.ended.set()
        return self.replicated


class Replicator:
    """Its thread alone talks to the store, and only while a save that has ended is undecided."""

    def __init__(self, team: Team, tier: FolderGroup, layout: _Layout, replicas: int) -> None:
        store = team.transport.background_store if team.transport else None
        assert store is not None
        self._store, self._rank, self._size = PrefixStore(f"replicas-{tier.job}", store), team.rank, team.size
        copies = min(replicas, len(layout.nodes) - 1)
        self.enough, self.patience = copies == replicas, min(team.timeout, _STALL_SECONDS)
        self.news = 0
        self._status = Status(layout.found)
        self._pending: dict[str, Replication] = {}
        self._spare: set[str] = set()
        """An earlier job's save, for as long as it is being persisted, perhaps from its replicas."""
        self._wake = threading.Event()
        self._stopped = self._unseen = False
        self._leader = self._node = None
        if team.rank == 0:
            self._leader = Leader(self._store, layout.nodes, layout.found, self.patience)
        if team.rank == tier.coordinator:
            self._node = Node(
                self._store, tier, layout.nodes, copies=copies, timeout=team.timeout, on_done=self._wake.set
            )
        self._thread = threading.Thread(target=self._run, name="zero-ckpt-replicas", daemon=True)
        self._thread.start()

    @classmethod
    def start(cls, team: Team, tier: FolderGroup, replicas: int) -> Replicator | None:
        """Collective. `None` on a single node."""

        def lay_out(arrivals: list[_Arrival]) -> _Layout:
            if len(counts := {arrival.replicas for arrival in arrivals}) > 1:
                raise ConfigError(f"The ranks ask for {sorted(counts)} replicas. Give all the same number.")
            found = {save for arrival in arrivals for save in arrival.found}
            return _Layout(sorted({arrival.node for arrival in arrivals}), sorted(found))

        with team.exchange(_PURPOSE) as exchange:
            entries = list_replicas(tier.directory) if team.rank == tier.coordinator else []
            own = _Arrival(tier.coordinator, replicas, [entry.id for entry in entries if entry.id])
            layout = exchange.agree(own, lay_out, _Layout)
        if (nodes := len(layout.nodes)) <= replicas and team.rank == 0:
            warn(
                f"replicas: {replicas} needs {replicas + 1} nodes, each with a tier of its own, and this job "
                f"has {nodes}. Saves have fewer replicas than that, so wait_replicated() waits until the "
                "save is persisted."
            )
        return cls(team, tier, layout, replicas) if nodes > 1 else None

    @property
    def needed(self) -> Sequence[str]:
        """The saves that the tiers must keep. Only rank 0 is sure to be up to date."""
        return (self._leader.status if self._leader else self._status).needed

    def expect(self, save: str, step: int, folder: str | None) -> Replication:
        """`folder` will have this node's part. It is `None` for a save that an earlier job has left."""
        replication = Replication(save, step, folder, self)
        self._pending[save] = replication
        if self._stopped:
            self._end_all()
        return replication

    def offer(self, replication: Replication, *, committed: bool, spare: Collection[str]) -> None:
        if committed:
            self._spare = set(spare) if replication.folder is None else self._spare.intersection(spare)
        if self._leader is not None and not self._stopped:
            self._leader.offer(replication.id, replication.step, committed=committed)
        replication.committed = committed
        self._unseen |= committed
        self._wake.set()

    def flush(self) -> None:
        """Finish the copies for as long as they get on. Rank 0 may host the store, so it goes last."""
        committed = [each for each in tuple(self._pending.values()) if each.committed]
        if committed:  # The earlier ones are decided before it.
            committed[-1].wait(patience=min(self.patience, _EXIT_SECONDS))
        unseen, self._unseen = self._unseen, False
        if self._leader is not None and unseen and not self._pending:
            waiter = threading.Thread(target=self._linger, name="zero-ckpt-replicas", daemon=True)
            waiter.start()
            waiter.join(_LINGER_SECONDS + 1)

    def close(self) -> None:
        self._stopped = True
        self._wake.set()
        self._thread.join(1)  # It may be in a call to a store that no longer answers.
        self._end_all()
        if self._node is not None:
            self._node.close()

    def _run(self) -> None:
        shortest, since = self._size / _LOOKS_A_SECOND, time.monotonic()
        try:
            while not self._stopped:
                busy = any(each.committed is not None for each in tuple(self._pending.values()))
                pause = max(min((time.monotonic() - since) / 16, _WAKE_SECONDS), shortest)
                if self._wake.wait(pause if busy else None):
                    self._wake.clear()
                    since = time.monotonic()
                if status := self._leader.advance() if self._leader else read_status(self._store):
                    self._follow(status)
        except RuntimeError as error:
            if any(each.committed for each in tuple(self._pending.values())):
                log.warning("No more replicas are made, since the ranks' store has gone: %s", error)
        finally:
            self._stopped = True
            self._end_all()

    def _follow(self, status: Status) -> None:
        before, self._status = self._status, status
        self.news += status != before
        if (node := self._node) is not None:
            keep = [*status.needed, *self._spare]
            node.follow(status)
            if status.round > node.round and (begun := self._pending.get(status.copying or "")):
                node.join(status, begun.folder, keep)
            elif before.copying is not None and status.copying is None:
                node.prune(keep)
        decided = [save for save in tuple(self._pending) if status.has_decided(save)]
        for save in decided:
            if (replication := self._pending.pop(save, None)) and not replication.ended.is_set():
                replication.replicated = save in status.replicated
                replication.ended.set()
        if decided and self._rank:
            self._store.set(f"seen/{self._rank}", str(max(map(names.sequence_of, decided))))

    def _linger(self) -> None:
        keys = [f"seen/{rank}" for rank in range(1, self._size)]
        with contextlib.suppress(RuntimeError):
            for waited in polls(0.002):
                seen = self._store.check(keys) and min(map(int, self._store.multi_get(keys)))
                if seen >= self._status.ended or waited > _LINGER_SECONDS:
                    return

    def _end_all(self) -> None:
        for save in tuple(self._pending):
            if replication := self._pending.pop(save, None):
                replication.ended.set()
