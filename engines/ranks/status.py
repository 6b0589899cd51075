"""A save's board in the trainers' key-value store."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any

from engines.commit.board import GROUP_KEYS, Board, Operation
from engines.commit.relay import Relay, RelayedBoard

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]


class SaveStatus(Board):
    """`members` of the job's `ranks` write to one folder under `coordinator`. A rank alone has no store."""

    def __init__(
        self, store: Store | None, ranks: int, name: str, *, coordinator: int = 0, members: int | None = None
    ) -> None:
        super().__init__(whole_job=members in (None, ranks))
        self._store, self.ranks, self._name = store, ranks, name
        self._group, self._members = f"{name}/{coordinator}", members or ranks
        self._relay: Relay | None = None
        self._pid, self._left = os.getpid(), False

    def ask(self, operation: Operation, key: str, value: str = "") -> str | None:
        if (store := self._store) is None:
            return super().ask(operation, key, value)
        if os.getpid() != self._pid:  # A forked writer would garble its trainer's connection.
            self.attached = False
        if not self.attached:  # Also before the lock, which a call that was given up may still hold.
            return None
        with self._lock:
            if not self.attached or (self._left and key in GROUP_KEYS):
                return None
            try:
                return _run(
                    store, operation, f"{self._group if key in GROUP_KEYS else self._name}/{key}", value
                )
            except RuntimeError:
                self.give_up()
                return None

    def give_up(self) -> None:
        """The store has gone, or has stopped answering. No later call waits for it."""
        self.attached, self.lost = False, True

    def count(self, counter: str, add: int = 0) -> int | None:
        """The value of a counter that all ranks share, or `None` if the store has gone."""
        value = self.ask("add", counter, str(add))
        return None if value is None else int(value)

    def clear(self, *counters: str) -> None:
        if (store := self._store) is not None and self.attached:
            with contextlib.suppress(RuntimeError):
                for counter in counters:
                    store.delete_key(f"{self._name}/{counter}")

    def leave(self) -> None:
        """This rank has its verdict. The last of the group to leave takes its keys out of the store."""
        if self._relay is not None:
            self._relay.close()
        if (store := self._store) is None or not self.attached:
            return
        with self._lock, contextlib.suppress(RuntimeError):
            left, self._left = self._left, True
            if not left and self.attached and store.add(f"{self._group}/leavers", 1) == self._members:
                for key in (*GROUP_KEYS, "leavers"):
                    store.delete_key(f"{self._group}/{key}")

    def in_use(self) -> bool:
        """Whether this rank has left, and another that is not known to have failed silently has yet to."""
        failure = self._verdict and self._verdict.failure
        if self._store is not None and self._left and self.attached and not (failure and failure.inferred):
            with contextlib.suppress(RuntimeError):
                return self._store.check([f"{self._group}/leavers"])
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        if self._store is None:
            return Board, ()
        self._relay = self._relay or Relay(self)
        return RelayedBoard, (self._relay.address, self._relay.secret, self.whole_job)


def _run(store: Store, operation: Operation, key: str, value: str) -> str | None:
    if operation == "get":
        return store.get(key).decode() if store.check([key]) else None
    if operation == "first":
        return store.compare_set(key, "", value).decode()
    if operation == "add":
        return str(store.add(key, int(value)))
    store.append(key, value)  # type: ignore[attr-defined]
    return None
