"""What trainers tell each other about a save in flight, through their store, for as long as that lasts.

No commit depends on this. It carries what files cannot: the failure of a rank that is unable to write any,
and the progress of nodes that share no folder.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from engines.catalog.control import Abandoned, Control, Failure
from engines.catalog.liveness import polls
from engines.ranks.team import StoreTeam, Team

_PATIENCE_SECONDS = 10.0


class Notices:
    def __init__(self, team: Team, save: str) -> None:
        self._team, self._save = team, save
        self._store = team.store if isinstance(team, StoreTeam) else None

    def post(self, failure: Failure) -> None:
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                self._store.compare_set(self._key(failure.inferred), "", failure.encode().decode())

    def failure(self, *, inferred: bool = True) -> Failure | None:
        """A failure that any rank has posted. First-hand ones come first."""
        for key in (self._key(False), self._key(True))[: 1 + inferred] if self._store is not None else ():
            try:
                if self._store is not None and self._store.check([key]):
                    return Failure.decode(self._store.get(key))
            except RuntimeError:
                self._store = None
        return None

    def _key(self, inferred: bool) -> str:
        return f"{self._save}/{'suspected' if inferred else 'failed'}"

    def note_progress(self) -> None:
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                self._store.add(f"{self._save}/progress", 1)

    def confirm(self, control: Control, path: str, closing: Callable[[], bool]) -> bool:
        """After this node's commit: wait for every node's. `False` if the job is ending and cannot know."""
        store, team, progress, quiet_since = self._store, self._team, 0, 0.0
        try:
            if store is None:
                raise RuntimeError("the store has gone")
            store.add(f"{self._save}/committed", 1)
            for waited in polls(0.001):
                if store.add(f"{self._save}/committed", 0) == team.size:
                    break
                if failure := control.failure or self.failure():
                    raise Abandoned(failure)
                if (now := store.add(f"{self._save}/progress", 0)) != progress:
                    progress, quiet_since = now, waited
                    control.progress += 1
                if closing() and waited - quiet_since > _PATIENCE_SECONDS:
                    return False
        except RuntimeError as error:
            cause = "this node committed its part, but the job ended before the others said that they had"
            raise Abandoned(Failure(team.rank, cause, path)) from error
        with contextlib.suppress(RuntimeError):
            self._leave()
        return True

    def _leave(self) -> None:
        """Rank 0 may host the store, so it goes last, and clears up."""
        if self._store is not None:
            self._store.add(f"{self._save}/left", 1)
            for waited in polls(0.001) if self._team.rank == 0 else ():
                if self._store.add(f"{self._save}/left", 0) == self._team.size:
                    for name in ("committed", "progress", "left"):
                        self._store.delete_key(f"{self._save}/{name}")
                    return
                if waited > _PATIENCE_SECONDS:
                    return
