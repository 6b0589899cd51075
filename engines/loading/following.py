"""Loading each new checkpoint of a job that is still saving and pruning. It only ever reads.

Saves are told apart by their ids and ordered by their sequence, so a step that is saved again is new, and so
is one that follows a restart from an earlier step. All ranks hold the same candidates and decide alike, but
for the clock, on which they agree.
"""

from __future__ import annotations

import collections
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from engines.catalog.entries import Entry, list_entries
from engines.catalog.index import Index
from engines.errors import CheckpointError, ConfigError, CorruptCheckpoint, warn
from engines.loading import fresh_start
from engines.loading.candidates import Candidate, find_candidates
from engines.loading.loader import LoadResult, StateLoader
from engines.loading.recovery import PARTLY_OVERWRITTEN, first_valid
from engines.runtime.waiting import polls
from engines.storage.location import Location

log = logging.getLogger("engines")

# The shortest and the longest pause between two looks, in seconds.
_LOCAL_PAUSES, _REMOTE_PAUSES = (0.1, 2.0), (1.0, 10.0)
# The oldest checkpoint is the next to be pruned, so a slow reader could lose every race for it.
_RACES_TO_LOSE = 2
_ATTEMPTS = 3


@dataclass(frozen=True, kw_only=True)
class FollowRules:
    """As in `Checkpointer.follow`."""

    timeout: float | None
    start: int | None
    latest_only: bool

    def __post_init__(self) -> None:
        seconds = self.timeout
        is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
        if seconds is not None and not (is_number and seconds >= 0):
            raise ConfigError(
                f"timeout is {seconds!r}, but it must be 0 or more seconds, or None to wait for ever."
            )


class Follower:
    """One loop over a run's checkpoints. Each step of it is collective."""

    def __init__(
        self,
        loading: Callable[[], AbstractContextManager[StateLoader]],
        locations: Callable[[], Sequence[Location]],
        rules: FollowRules,
    ) -> None:
        self._loading, self._locations, self._rules = loading, locations, rules
        self._purpose = f"follow(start={rules.start}, latest_only={rules.latest_only})"
        self._listed: list[Candidate] | None = None
        """Oldest first, as of the last look."""
        self._passed: set[str] = set()
        """The saves that were loaded, or never will be."""
        self._earlier: set[str] = set()
        """Those from before the loop, of which only the newest valid one is loaded."""
        self._overtaken: collections.Counter[str] = collections.Counter()
        """Since the last step, how often each save was pruned or replaced under a load."""
        self._last: Candidate | None = None
        self._misfits: tuple[list[str], ...] = ([], [], [])

    def steps(self) -> Iterator[int]:
        while True:
            with self._loading() as loader:
                try:
                    result = self._load_next(loader)
                except CheckpointError as error:
                    if loader.overwritten:
                        error.args = (f"{error} {PARTLY_OVERWRITTEN}",)
                    raise
            if result is None:
                return
            if (misfits := (result.missing, result.unexpected, result.mismatched)) != self._misfits:
                self._misfits = misfits
                if any(misfits) and not loader.strict:
                    warn(f"Only a part of the state was loaded: {result}")
            yield result.step

    def _load_next(self, loader: StateLoader) -> LoadResult | None:
        """One loader makes all the attempts, since it knows which tensors a failed one has overwritten."""
        self._overtaken.clear()
        while candidate := self._await_next(loader):
            if result := self._try(loader, candidate):
                self._pass_up_to(candidate)
                return result
        self._finish(loader)
        return None

    def _await_next(self, loader: StateLoader) -> Candidate | None:
        team, timeout = loader.team, self._rules.timeout
        for waited in polls(*_REMOTE_PAUSES if self._locations()[-1].remote else _LOCAL_PAUSES):
            self._look(loader)
            # One that looks damaged stays pending: on node-local disks, other nodes may be yet to commit.
            if due := [save for save in self._pending() if not isinstance(save.problem, CorruptCheckpoint)]:
                if self._rules.latest_only or self._overtaken.total() >= _RACES_TO_LOSE:
                    return due[-1]
                return next((save for save in reversed(due) if _key(save) in self._earlier), due[0])
            if team.agree(self._purpose, timeout is not None and waited >= timeout, any, bool):
                break
        return None

    def _look(self, loader: StateLoader) -> None:
        def list_saves(location: Location) -> list[Entry]:
            # A save that was not as listed may be the index's fault.
            return list_entries(location) if self._overtaken else Index(location).entries()

        team, locations, first = loader.team, self._locations(), self._listed is None
        before = [save for save in self._pending() if _key(save) not in self._earlier]
        self._listed = find_candidates(team, self._purpose, locations, list_saves)[::-1]
        if first and not self._listed:
            with team.exchange(self._purpose):
                fresh_start.check(locations[-1])
        if first and self._rules.start is None:
            self._earlier = set(map(_key, self._listed))
        steps = {save.step for save in self._listed}
        gone = [save.step for save in before if save.step not in steps]
        if gone and team.rank == 0 and not self._rules.latest_only:
            log.warning("follow() has fallen behind. These steps were pruned before it loaded them: %s", gone)

    def _pending(self) -> list[Candidate]:
        start = self._rules.start or 0
        return [save for save in self._listed or () if _key(save) not in self._passed and save.step >= start]

    def _try(self, loader: StateLoader, candidate: Candidate) -> LoadResult | None:
        key = _key(candidate)
        try:
            if result := first_valid(loader, [candidate], fall_back=False):
                return result
        except CorruptCheckpoint as error:
            self._skip(candidate, error)
            return None
        # Those from before the loop are no longer the newest. This one may have left only its tier.
        self._passed |= self._earlier - {key}
        self._overtaken[key] += 1
        if self._overtaken[key] >= _ATTEMPTS:
            self._skip(candidate, f"{candidate.path} does not hold the save that it is listed with.")
        return None

    def _pass_up_to(self, loaded: Candidate) -> None:
        for save in self._pending():
            if save.problem is not None and _key(save) not in self._earlier:
                self._skip(save, save.problem)
            self._passed.add(_key(save))
            if save is loaded:
                break
        self._last, self._earlier = loaded, set()

    def _skip(self, candidate: Candidate, reason: object) -> None:
        self._passed.add(_key(candidate))
        warn(f"follow() skips step {candidate.step}. {reason}")

    def _finish(self, loader: StateLoader) -> None:
        for save in self._pending():
            self._skip(save, save.problem)
        # Code after the loop may go on to use the state, which a failed load has left a mix of two steps.
        last = [save for save in self._listed or () if self._last and _key(save) == _key(self._last)]
        if loader.overwritten and not (last and self._try(loader, last[0])):
            warn(f"follow() has ended after a load that failed halfway. {PARTLY_OVERWRITTEN}")
        elif self._last is None:
            start = f" from step {self._rules.start} on" if self._rules.start else ""
            warn(
                f"follow() has found no checkpoint{start} in {self._locations()[-1].path()} within "
                f"{self._rules.timeout} s. Check the directory, or give it a longer timeout."
            )


def _key(candidate: Candidate) -> str:
    return candidate.id or candidate.path
