"""When `maybe_save` saves.

Steps that the config names are known to all ranks. Every other reason is one rank's own, and reaches the
others through their `Agenda`. A thread passes reasons on as they arise, since the rank that is first at the
end of a slow step must know of them by then.
"""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence

from engines.checkpointer.pacing import Pacer
from engines.checkpointer.signals import SignalListener
from engines.config import CheckpointConfig
from engines.errors import ConfigError, SaveFailed
from engines.ranks.agenda import Agenda, Wish
from engines.runtime.waiting import Ticker
from engines.saving.handle import SaveHandle
from engines.saving.request import SaveRequest
from engines.saving.saver import Saver

log = logging.getLogger("engines")
_TICK_SECONDS = 0.02
_SMALL_JOB_RANKS = 64
_STORE_REQUESTS_A_SECOND = 1000
_MOST_SECONDS_AHEAD, _MOST_CALLS_AHEAD = 2.0, 64
_EXCHANGE_SECONDS, _EXCHANGE_SECONDS_A_RANK = 0.02, 0.001
_REPLICATION_SECONDS, _REPLICATION_FACTOR = 1.0, 10


def calls_ahead(ranks: int, steps: Sequence[float]) -> int:
    """How many further calls a large job decides at once, to spare its store, from recent steps' seconds."""
    if ranks <= _SMALL_JOB_RANKS or not steps:
        return 0
    seconds = min(ranks / _STORE_REQUESTS_A_SECOND, _MOST_SECONDS_AHEAD)
    # No more than have been timed, since a few quick calls say little about the next.
    return max(0, min(int(seconds / max(*steps, 1e-6)) - 1, len(steps)))


def _stop(ticker: Ticker, pid: int) -> None:
    if os.getpid() == pid:  # A forked child has no such thread.
        ticker.stop()


class Triggers:
    def __init__(
        self, config: CheckpointConfig, saver: Saver, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._config, self._saver, self._clock = config, saver, clock
        self._listener = SignalListener() if config.save_on_signal else None
        self._pacer = None if config.max_overhead is None else Pacer(config.max_overhead, clock)
        periods = (config.every_steps, config.keep_every if self._pacer else None)
        self._periods = [period for period in periods if period]
        self._agenda: Agenda | None = None
        self._stop_ticker: Callable[[], object] = lambda: None
        self._lock = threading.RLock()
        self._saved_at = clock()
        self._due = self._saving = False
        self.stopped = False
        """Whether a save was made for a signal."""
        self._last: SaveHandle | None = None
        self._counted_stall = 0.0
        """The part of the last save's stall that the pacer has been told of."""
        self._ready_since: float | None = None
        self._last_call: tuple[int, float] | None = None
        self._stride = 1
        self._step_seconds: deque[float] = deque(maxlen=_MOST_CALLS_AHEAD)

    @property
    def signalled(self) -> bool:
        return self._listener is not None and self._listener.signalled

    def due(self, step: int) -> bool:
        """The same on all ranks, none of which waits for another."""
        self._due = self._decide(step)
        return self._due

    def save(self, request: SaveRequest) -> SaveHandle:
        """Every save goes through here, since each costs time and meets the wishes for one.

        If it is due and any rank has had a signal, it returns staged.
        """
        team = self._saver.team
        due, self._due = self._due, False
        request.stopping = due and self.signalled
        with self._lock:
            self._watch_save()
            self._saving = True
        began, waited, handle = self._clock(), team.waited, None
        try:
            handle = self._saver.save(request)
            if request.stopping:
                self._meet_signal(handle)
            return handle
        finally:
            with self._lock:
                self._saving = False
                # A call of `save` that raised may have been one rank's alone.
                if self._agenda is not None and (due or handle is not None):
                    self._agenda.next_round()
                if handle is not None:
                    self._note_save(handle, began, waited=team.waited - waited, ranks=team.size)

    def close(self) -> None:
        self._stop_ticker()
        if self._listener is not None:
            self._listener.close()

    def _decide(self, step: int) -> bool:
        named = any(step % period == 0 for period in self._periods)
        if not (self._config.every_seconds or self._listener or self._pacer):
            if not self._periods:
                raise ConfigError(
                    "maybe_save would never save. "
                    "Set every_steps, every_seconds, max_overhead or save_on_signal."
                )
            return named
        team = self._saver.team
        with self._lock:
            agenda = self._agenda = self._agenda or self._start(Agenda.of(team))
            self._note_call(step)
            if named:
                return True
            self._vote(agenda)
            return agenda.reach(
                step,
                self._wish(),
                convenient=self._late() or self._ends_before_named_step(step),
                ahead=calls_ahead(agenda.ranks, self._step_seconds),
            )

    def _meet_signal(self, handle: SaveHandle) -> None:
        try:
            handle.wait_staged()
        except SaveFailed:
            if self._config.on_failure == "raise":
                raise
        if self._listener is not None:
            self._listener.signalled = False
        self.stopped = True

    def _start(self, agenda: Agenda) -> Agenda:
        config = self._config
        if self._pacer and not (config.keep_last or config.keep_every or config.keep_best):
            log.warning("max_overhead saves often, and all of those checkpoints are kept. Set keep_last.")
        if self._pacer or (self._listener and agenda.ranks > 1):
            own_tick = weakref.WeakMethod(self._tick)  # The thread must not keep a dropped Checkpointer.
            ticker = Ticker(lambda: tick() if (tick := own_tick()) else None, _TICK_SECONDS)
            self._stop_ticker = weakref.finalize(self, _stop, ticker, os.getpid())
        return agenda

    def _tick(self) -> None:
        with self._lock:
            if self._agenda is not None and not self._saving:
                self._watch_save()
                self._vote(self._agenda)
                if self.signalled:
                    self._agenda.post(Wish.SAVE)

    def _note_call(self, step: int) -> None:
        now = self._clock()
        if self._last_call is not None:
            last_step, called_at = self._last_call
            self._stride = step - last_step if step > last_step else self._stride
            self._step_seconds.append(now - max(called_at, self._saved_at))
        self._last_call = step, now
        if self._pacer is not None:
            self._watch_save()
            # Before the first save, work in the background is that of `prepare`.
            self._pacer.stepped(timed=self._last is not None or self._saver.queue.idle)

    def _note_save(self, handle: SaveHandle, began: float, *, waited: float, ranks: int) -> None:
        self._saved_at = self._clock()
        if self._pacer is None:
            return
        # A rank that is far ahead waits for the others here, but the job is only as fast as its last rank.
        exchange = max(self._pacer.usual_step, _EXCHANGE_SECONDS + ranks * _EXCHANGE_SECONDS_A_RANK)
        stall = self._saved_at - began - max(0.0, waited - exchange)
        self._last, self._counted_stall = handle, handle.stall
        self._pacer.saved(began, stall, over=self._is_over(handle))
        self._watch_save()

    def _watch_save(self) -> None:
        if self._pacer is None or (handle := self._last) is None:
            return
        stall = handle.stall
        self._pacer.stalled(stall - self._counted_stall)
        self._counted_stall = stall
        if handle.done():
            self._pacer.ended(failed=handle.error is not None)
        if self._is_over(handle):
            self._pacer.settled()

    def _is_over(self, handle: SaveHandle) -> bool:
        # Copies to a peer that has died must not keep every later step from counting as quiet.
        patience = _REPLICATION_SECONDS + _REPLICATION_FACTOR * (handle.duration or 0.0)
        return handle.done() and (not handle.replicating or self._clock() - self._saved_at > patience)

    def _vote(self, agenda: Agenda) -> None:
        if self._pacer is not None and self._saver.queue.idle and (self._late() or self._pacer.affordable()):
            self._ready_since = self._clock() if self._ready_since is None else self._ready_since
            agenda.vote()

    def _late(self) -> bool:
        seconds = self._config.every_seconds
        return seconds is not None and self._clock() - self._saved_at >= seconds

    def _wish(self) -> Wish:
        if self._pacer is None:
            return Wish.SAVE if self.signalled or self._late() else Wish.NONE
        # A rank that never calls `maybe_save` never votes. The exchange of a save will name it.
        never_saved = self._last is None and self._ready_since is not None
        alone = never_saved and self._clock() - (self._ready_since or 0.0) > self._config.timeout
        return Wish.SAVE if self.signalled or alone else Wish.NONE

    def _ends_before_named_step(self, step: int) -> bool:
        """Such a step saves in any case, and would have to wait for a save that is still in flight."""
        distances = [-step % period for period in self._periods]
        calls = [distance // self._stride for distance in distances if distance % self._stride == 0]
        return self._pacer is None or not calls or self._pacer.ends_within(min(calls))
