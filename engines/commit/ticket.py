"""What an engine is given with each snapshot."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from engines.commit.read_guard import ReadGuard
from engines.commit.replica import Replica
from engines.commit.spec import SaveSpec
from engines.commit.transaction import Transaction


@dataclass
class Ticket(SaveSpec):
    """One rank's share of one save. It can be pickled, and so be used in another process."""

    agreed: Any = None
    """What `Engine.decide` returned for this save."""
    onward: Ticket | None = None
    """If this ticket is for a tier: the same save in `checkpoint.directory`."""
    replica: Replica | None = None
    """If this ticket is for a tier: what `Engine.ended` will be given once the save is committed."""
    _guard: ReadGuard | None = None

    def begin(self) -> Transaction:
        """Use the result in a `with` block, and call its `commit()` there. Call this before any slow work."""
        return Transaction(self)

    def __getstate__(self) -> dict[str, Any]:
        local = ("control", "await_turn", "onward", "replica")
        return {name: value for name, value in vars(self).items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Ticket(**state)))
        self.await_turn = None if self._guard is None else self._guard.check
