"""Which event comes next in a training step, going by the steps before."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

_Event = TypeVar("_Event", bound=Hashable)

# Evaluation and generation repeat a pass without ever ending a step, and must not fill the table.
_MOST_REPEATS = 256


class Forecast(Generic[_Event]):
    """Expects what followed the last two events before. Equal histories give equal forecasts.

    A pair may come several times in a step and be followed by different events, as with a block that is
    looped or with micro-batches, so each of its turns is remembered apart.
    """

    def __init__(self) -> None:
        self._pair: tuple[_Event | None, _Event | None] = None, None
        self._turns: Counter[Hashable] = Counter()
        self._by_turn: dict[Hashable, _Event] = {}
        self._latest: dict[Hashable, _Event] = {}

    @property
    def expected(self) -> _Event | None:
        return self._by_turn.get((self._pair, self._turns[self._pair]), self._latest.get(self._pair))

    def record(self, event: _Event) -> None:
        pair, turn = self._pair, self._turns[self._pair]
        self._by_turn[pair, turn] = self._latest[pair] = event
        self._turns[pair] = min(turn + 1, _MOST_REPEATS)
        self._pair = pair[1], event

    def end_step(self) -> None:
        self._pair = None, None
        self._turns.clear()
