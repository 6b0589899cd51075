"""What trainers tell each other about a save in flight, through their store, for as long as that lasts.

No commit depends on this. It carries what files cannot: the failure of a rank that is unable to write any,
and counts from nodes that share no folder.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from engines.runtime.control import Failure

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]


class SaveStatus:
    """Without a store, as for a rank alone or once the job has ended, it has nothing to tell."""

    def __init__(self, store: Store | None, ranks: int, name: str) -> None:
        self._store, self.ranks, self._name = store, ranks, name

    def post(self, failure: Failure) -> None:
        if (store := self._store) is not None:
            key = f"{self._name}/{'suspected' if failure.inferred else 'failed'}"
            with contextlib.suppress(RuntimeError):
                store.compare_set(key, "", failure.encode().decode())

    def failure(self, *, inferred: bool = True) -> Failure | None:
        """A failure that any rank has posted. First-hand ones come first."""
        return self._posted("failed") or (self._posted("suspected") if inferred else None)

    def _posted(self, kind: str) -> Failure | None:
        store, key = self._store, f"{self._name}/{kind}"
        try:
            if store is not None and store.check([key]):
                return Failure.decode(store.get(key))
        except RuntimeError:
            self._store = None
        return None

    def count(self, counter: str, add: int = 0) -> int | None:
        """The value of a counter that all ranks share, or `None` if the store has gone."""
        with contextlib.suppress(RuntimeError):
            if (store := self._store) is not None:
                return store.add(f"{self._name}/{counter}", add)
        return None

    def clear(self, *counters: str) -> None:
        if (store := self._store) is not None:
            with contextlib.suppress(RuntimeError):
                for counter in counters:
                    store.delete_key(f"{self._name}/{counter}")
