"""What the ranks tell each other about one save, through the trainers' key-value store.

The *verdict* is the one value that makes all ranks agree: the first that any of them proposes stands. Only a
rank that has seen the manifest in place proposes a commit, so nothing on the board can commit a save.
"""

from __future__ import annotations

import json
import threading
from typing import Any, Literal, NamedTuple

from engines.format.documents import dump
from engines.format.manifest import Part
from engines.runtime.control import Failure

Operation = Literal["get", "first", "append", "add"]
GROUP_KEYS = ("begun", "moved", "receipts", "verdict", "departed", "tidied")
"""Each folder group has these to itself. The others are the whole job's."""
_COMMITTED = "committed"


class Verdict(NamedTuple):
    failure: Failure | None
    """`None` for a commit."""


class Board:
    """This one keeps its values itself, for a job of one rank."""

    attached = True
    """Whether the other ranks can be reached through it. If not, writers fall back on files."""
    lost = False
    """Whether they once could, so that a trainer or the store has gone."""

    def __init__(self, *, whole_job: bool = True) -> None:
        self.whole_job = whole_job
        self._values: dict[str, str] = {}
        self._lock = threading.Lock()
        self._verdict: Verdict | None = None

    def ask(self, operation: Operation, key: str, value: str = "") -> str | None:
        """The key's value after `get`, `first` or `add`. `None` if it has none, or the store has gone."""
        with self._lock:
            if operation == "first":
                self._values.setdefault(key, value)
            elif operation == "append":
                self._values[key] = self._values.get(key, "") + value
            elif operation == "add":
                self._values[key] = str(int(self._values.get(key, 0)) + int(value))
            return self._values.get(key)

    def close(self) -> None:
        """The writer has no more use for it."""

    def verdict(self) -> Verdict | None:
        if self._verdict is None and (text := self.ask("get", "verdict")):
            self._verdict = _decode(text)
        return self._verdict

    def decide(self, failure: Failure | None) -> Verdict:
        """Propose a failure, or with `None` the commit. Returns the verdict that stands."""
        text = _COMMITTED if failure is None else failure.encode().decode()
        if self._verdict is None:
            self._verdict = _decode(self.ask("first", "verdict", text) or text)
        # On node-local disks the save fails even where this node's part is committed.
        if failure is not None and (self._verdict.failure is not None or not self.whole_job):
            self.ask("first", "suspected" if failure.inferred else "failed", text)
        return self._verdict

    def failure(self, *, inferred: bool = True) -> Failure | None:
        """A failure in any folder group. First-hand ones come first."""
        text = self.ask("get", "failed") or (inferred and self.ask("get", "suspected"))
        return Failure.decode(text.encode()) if text else None

    def post_receipt(self, part: Part) -> None:
        self.ask("append", "receipts", f"{dump(part).decode()},")

    def receipts(self) -> list[Part]:
        return [Part(*fields) for fields in self._items("receipts")]

    def post_departure(self, rank: int) -> None:
        """This rank knows of the failure, and will touch the folder no more."""
        self.ask("append", "departed", f"{rank},")

    def departures(self) -> set[int]:
        return set(self._items("departed"))

    def note(self, event: Literal["begun", "moved", "tidied"]) -> None:
        self.ask("add", event, "1")

    def noted(self, event: Literal["begun", "moved", "tidied"]) -> int:
        """How often the ranks have noted it."""
        return int(self.ask("get", event) or 0)

    def _items(self, key: str) -> list[Any]:
        return list(json.loads(f"[{(self.ask('get', key) or '').removesuffix(',')}]"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Board, ()


def _decode(text: str) -> Verdict:
    return Verdict(None if text == _COMMITTED else Failure(*json.loads(text)))
