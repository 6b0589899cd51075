"""Learning that every node has committed its part of a save, which no one folder can show."""

from __future__ import annotations

import time
from collections.abc import Callable

from engines.ranks.status import SaveStatus
from engines.runtime.control import Abandoned, Control, Failure
from engines.runtime.waiting import polls

_PATIENCE_SECONDS = 10.0


class Confirmation:
    def __init__(self, status: SaveStatus, rank: int, timeout: float) -> None:
        self._status, self._rank = status, rank
        self._note_seconds, self._noted_at = min(1, timeout / 4), 0.0

    def note_progress(self) -> None:
        """While this node still writes, so that those that are done go on waiting."""
        if time.monotonic() - self._noted_at > self._note_seconds:
            self._noted_at = time.monotonic()
            self._status.count("progress", 1)

    def wait(self, control: Control, path: str, job_is_ending: Callable[[], bool]) -> bool:
        """After this node's commit: wait for every node's. `False` if the job is ending and cannot know."""
        status, quiet_since = self._status, 0.0
        progress: int | None = 0
        status.count("committed", 1)
        for waited in polls(0.001):
            if (committed := status.count("committed")) is None:
                cause = "this node committed its part, but the job ended before the others said that they had"
                raise Abandoned(Failure(self._rank, cause, path))
            if committed == status.ranks:
                break
            if failure := control.failure or status.failure():
                raise Abandoned(failure)
            if (now := status.count("progress")) != progress:
                progress, quiet_since = now, waited
                control.progress += 1
            if job_is_ending() and waited - quiet_since > _PATIENCE_SECONDS:
                return False
        status.count("left", 1)
        if self._rank == 0:
            self._leave_last()
        return True

    def _leave_last(self) -> None:
        """Rank 0 may host the store, so it goes after the others, and clears up."""
        for waited in polls(0.001):
            if (left := self._status.count("left")) == self._status.ranks:
                self._status.clear("committed", "progress", "left")
            if left in (None, self._status.ranks) or waited > _PATIENCE_SECONDS:
                return
