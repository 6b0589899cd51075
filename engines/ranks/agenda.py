"""Agreeing on which call of `maybe_save` saves, with no rank waiting for another.

The ranks share one record in their store, and change it only by compare-and-set. **The first rank to reach
a call decides it,** and the others read what it decided. So a save is never put at a call that some rank has
passed, and a rank needs nobody's answer to go on. A rank that is behind can leave a wish in the record, which
is met at the first call that is still open.

A *round* lasts from one save to the next. Its calls are counted from 1, so steps may be any numbers.
"""

from __future__ import annotations

import enum
import json
import logging
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from engines.errors import RankMismatch
from engines.ranks.team import Team

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]

log = logging.getLogger("engines")


class Wish(enum.IntEnum):
    NONE = 0
    SAVE_IF_CONVENIENT = 1
    """The rank that decides a call may put it off."""
    SAVE = 2


class _Record(NamedTuple):
    round: int = 0
    decided: int = 0
    """No call before this one saves, and later ones are open."""
    saves: bool = False
    """Whether that call does."""
    wish: int = Wish.NONE
    last_call: int = 0
    last_step: int = 0
    """The call at which a rank last decided, and the step that it was given."""


class Agenda:
    """One rank's end of the record. Not for two threads at once. A rank alone has no store."""

    def __init__(self, store: Store | None, name: str, *, ranks: int, timeout: float) -> None:
        self.ranks = ranks
        self._store, self._name, self._timeout = store, name, timeout
        self._round = self._call = self._votes = 0
        self._seen, self._seen_text = _Record(), ""
        self._lost_at: float | None = None

    @classmethod
    def of(cls, team: Team) -> Agenda:
        """Every rank opens its agendas in the same order."""
        transport = team.transport
        if transport is None or transport.store is None:
            return cls(None, "", ranks=1, timeout=team.timeout)
        # torchrun's store outlives a restart, and only an exchange tells this attempt's keys from older ones.
        outlives = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if outlives and transport.attempt is None:
            team.gather("the first maybe_save", None)
        folder = f"{transport.attempt}/agenda" if outlives else "agenda"
        try:
            number = transport.store.add(f"{folder}/opened/{team.rank}", 1)
        except RuntimeError:
            agenda = cls(transport.store, folder, ranks=team.size, timeout=team.timeout)
            agenda._lose_store()
            return agenda
        return cls(transport.background_store, f"{folder}/{number}", ranks=team.size, timeout=team.timeout)

    def reach(self, step: int, wish: Wish, *, convenient: bool = True, ahead: int = 0) -> bool:
        """Whether the next call saves. If this rank decides that it does not, nor do `ahead` more."""
        self._call += 1
        call = self._call

        def decide(record: _Record) -> _Record:
            if record.saves or call <= record.decided:
                return _with_wish(record, wish)
            wanted = max(wish, record.wish)
            saves = wanted == Wish.SAVE or (wanted == Wish.SAVE_IF_CONVENIENT and convenient)
            return _Record(record.round, call if saves else call + ahead, saves, wanted, call, step)

        record = self._change(decide)
        if record is None:
            self._check_store(step)
            return False
        if record.round != self._round or (record.last_call == call and record.last_step != step):
            raise RankMismatch(
                f"The ranks disagree: this one called maybe_save(step={step}), and another "
                f"maybe_save(step={record.last_step}). All must make the same calls of save and maybe_save."
            )
        return record.saves and record.decided == call

    def post(self, wish: Wish) -> None:
        """Between calls. It costs nothing once the record is known to have the wish."""
        self._change(lambda record: _with_wish(record, wish))

    def vote(self) -> None:
        """This rank is ready for a save. The last to say so in a round wishes for one."""
        # One counter serves all rounds, so a rank also makes up for the rounds in which it did not vote.
        owed, self._votes = self._round + 1 - self._votes, self._round + 1
        if not owed or self._lost_at is not None:
            return
        try:
            total = self._votes if self._store is None else self._store.add(f"{self._name}/votes", owed)
        except RuntimeError:
            self._lose_store()
            return
        if total == self._votes * self.ranks:
            self.post(Wish.SAVE_IF_CONVENIENT)

    def next_round(self) -> None:
        """After a save, which all ranks have taken part in. It has met every wish."""
        self._round, self._call = self._round + 1, 0

    def _change(self, change: Callable[[_Record], _Record]) -> _Record | None:
        """The record once `change` has nothing to add to it, or `None` if the store has gone."""
        while self._lost_at is None:
            record = self._seen if self._seen.round >= self._round else _Record(self._round)
            if record.round > self._round or (changed := change(record)) == record:
                return record
            if self._store is None:
                self._seen = changed
                continue
            try:
                found = self._store.compare_set(self._name, self._seen_text, json.dumps(changed)).decode()
            except RuntimeError:
                self._lose_store()
            else:
                if found == self._seen_text:  # A store answers so for a key that is not there.
                    self._lose_store()
                self._seen, self._seen_text = _Record(*json.loads(found)), found
        return None

    def _lose_store(self) -> None:
        """Rank 0 may have ended its loop ahead of this rank. It would have waited here for any save."""
        self._lost_at = time.monotonic()
        log.warning("The ranks' store went away, so rank 0 has probably exited. maybe_save saves no more.")

    def _check_store(self, step: int) -> None:
        if self._lost_at is not None and time.monotonic() - self._lost_at > self._timeout:
            raise RankMismatch(
                f"maybe_save(step={step}) cannot save: the ranks' store went away over {self._timeout:g} s "
                "ago (checkpoint.timeout), so rank 0 has probably exited. Every rank must make this call."
            )


def _with_wish(record: _Record, wish: Wish) -> _Record:
    return record if record.saves or record.wish >= wish else record._replace(wish=wish)
