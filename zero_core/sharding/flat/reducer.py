"""Averages the gradients of stages 0 to 2, on any path that each rank may take.

Ranks work in *rounds*. A round opens with an exchange of which parameters each rank's backward pass will
reach. The buckets that any rank named are then sent in one fixed order, each as soon as this rank has all
that it expects for it. The round closes with an exchange of which gradients were really there, since "no
gradient" is not a zero gradient, and of which came after their bucket had left; those go in another lap.

A rank that gets to `step()` first joins any rounds that the others still open, so ranks need not run the
same number of backward passes. All models on a topology share one reducer, so that a pass through two of
them has one order too.
"""

from __future__ import annotations

import weakref
from abc import abstractmethod
from collections import deque
from typing import NamedTuple

from zero_core.sharding.backward import after_backward
from zero_core.sharding.base import Sharding
from zero_core.sharding.buckets import Bucket
from zero_core.sharding.slot import Slot
from zero_core.sharding.transfer import BucketTransfer
from zero_core.topology import Topology

# By stage: how many buckets may be on their way at once, where that is not two.
_LANES = {1: 4}
_reducers: weakref.WeakKeyDictionary[Topology, Reducer] = weakref.WeakKeyDictionary()


class Bucketed(Sharding):
    """A model as its reducer sees it."""

    buckets: list[Bucket]

    @abstractmethod
    def expect(self) -> set[Slot]:
        """The slots for which the current backward pass should bring a gradient."""

    @abstractmethod
    def learn(self) -> None:
        """Remember which gradients came out of nested backward passes, to wait for them next time."""


class _Turn(NamedTuple):
    model: Bucketed
    bucket: Bucket
    awaited: set[Slot]


class Reducer:
    def __init__(self) -> None:
        self.rounds = 0
        # A model keeps its place in the exchanges for good: ranks collect garbage at different times.
        self._places: weakref.WeakKeyDictionary[Bucketed, int] = weakref.WeakKeyDictionary()
        self._size = 0
        self._models: list[Bucketed] = []
        self._in_round = False
        self._launched = 0
        self._queue: deque[_Turn] = deque()
        self._turns: dict[Slot, _Turn] = {}
        self._flying: deque[BucketTransfer] = deque()
        self._wanted: set[Slot] = set()
        self._had_none: set[Slot] = set()
        self._sent: set[Slot] = set()

    def join(self, model: Bucketed) -> None:
        self._places[model] = self._size
        self._size += len(model.slots)

    def before_gradient(self, model: Bucketed) -> None:
        if not self._models:
            self._begin()
            after_backward(self.end)
        if model.syncing and not self._in_round:
            awaited = {slot for other in self._models if other.syncing for slot in other.expect()}
            self._open(awaited, insist=True)

    def after_gradient(self, slot: Slot) -> None:
        if turn := self._turns.get(slot):
            turn.awaited.discard(slot)
        while (
            self._queue and not self._queue[0].awaited and self._queue[0].model.config.overlap_communication
        ):
            self._send_next()

    def end(self) -> None:
        """The backward pass is over, or an exception has cut it short."""
        try:
            if self._in_round:
                self._close()
        finally:
            models, self._models = self._models, []
            for model in models:
                model.show()
                model.learn()

    def run_round(self, insist: bool = False) -> bool:
        """Outside backward: join the next round, and say whether any rank had a reason to open one."""
        self.end()
        self._begin()
        try:
            return self._open(set(), insist, everything=not insist)
        finally:
            self.end()

    def _begin(self) -> None:
        models = sorted(self._places, key=self._places.__getitem__, reverse=True)
        for model in models:
            model.collect()
        self._models = models

    def _open(self, awaited: set[Slot], insist: bool, everything: bool = False) -> bool:
        held = {slot for model in self._models if everything or model.syncing for slot in _local(model)}
        opened, (wanted,) = self._exchange(insist or bool(held), awaited | held)
        if opened:
            self.rounds += 1
            self._in_round = True
            self._plan(wanted, awaited)
        return opened

    def _plan(self, wanted: set[Slot], awaited: set[Slot]) -> None:
        self._wanted, self._sent, self._launched = wanted, set(), 0
        self._had_none = {slot for slot in wanted if slot.grad is None}
        for model in self._models:
            for bucket in model.buckets:
                members = wanted.intersection(model.slots[index] for index in bucket.offsets)
                if members:
                    model.reductions += 1
                    self._queue.append(turn := _Turn(model, bucket, members & awaited))
                    self._turns.update(dict.fromkeys(turn.awaited, turn))

    def _send_next(self) -> None:
        model, bucket, _ = self._queue.popleft()
        # Waiting here is what bounds the whole gradients that a rank holds. At stage 0 it keeps them anyway.
        lanes = _LANES.get(model.config.stage, 2)
        while model.config.stage and len(self._flying) >= lanes:
            self._flying.popleft().finish()
        self._launched += 1
        self._flying.append(transfer := BucketTransfer(model, bucket, self._wanted, self._launched % lanes))
        self._sent.update(transfer.sent)

    def _close(self) -> None:
        self._in_round = False
        while True:
            self._turns.clear()
            while self._queue:
                self._send_next()
            while self._flying:
                self._flying.popleft().finish()
            late = {slot for model in self._models if model.syncing for slot in _local(model)}
            again, (sent, late) = self._exchange(bool(late), self._sent, late)
            for slot in self._had_none - sent:
                slot.grad = None
            self._plan(late, set())
            if not again:
                return

    def _exchange(self, flag: bool, *sets: set[Slot]) -> tuple[bool, list[set[Slot]]]:
        """Whether any rank raises `flag`, and the union over the ranks of each of `sets`."""
        places = [
            (place, slot)
            for model in self._models
            for place, slot in enumerate(model.slots, self._places[model])
        ]
        size = self._size
        flags = [0] * (size * len(sets)) + [int(flag)]
        for row, chosen in enumerate(sets):
            for place, slot in places:
                flags[row * size + place] = slot in chosen
        flags = self._models[0].topology.highest(flags)
        unions = [{slot for place, slot in places if flags[row * size + place]} for row in range(len(sets))]
        return bool(flags[-1]), unions


def reducer_of(topology: Topology) -> Reducer:
    return _reducers.setdefault(topology, Reducer())


def _local(model: Bucketed) -> list[Slot]:
    return [slot for slot in model.slots if slot.local is not None]
