"""`max_overhead`: what saves have cost one rank, and whether it can afford another. It only does sums.

A save costs its stall, and the time by which it slows the steps that run beside it. Those steps are *busy*,
the others are *quiet*, and the slowdown is what the busy ones took beyond the mean of the quiet ones. Wall
time pays the cost off at the rate of the share. What is not paid is carried over, but time that was not used
is not, so that no burst of saves follows a pause or an outage.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

_QUIET_STEPS_KEPT = 128
_QUIET_STEPS_AT_FIRST = 2
# Saves that follow each other with no gap would leave nothing to compare their steps with.
_QUIET_STEPS_A_BUSY_ONE, _MOST_QUIET_STEPS_OWED = 1 / 8, 32
# A step that is longer than the usual one by both of these holds a pause, such as an evaluation.
_PAUSE_FACTOR, _PAUSE_SECONDS = 4, 0.1
# Steps have changed their pace if this many quiet ones in a row differ so much from those before them.
_CHANGE_STEPS, _CHANGE_FACTOR = 6, 1.15
_SMOOTHING = 0.5
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 60.0
_DURATION_MARGIN = 1.25


@dataclass
class _Save:
    began: float
    returned: float
    stall: float
    quiet_before: float | None
    """The mean quiet step until then."""
    first: bool
    ended: float | None = None
    settled: float | None = None
    """When its work in the background was over. Copies to other nodes go on after it has ended."""
    busy_steps: int = 0
    busy_seconds: float = 0.0
    quiet_steps: int = 0
    quiet_seconds: float = 0.0

    @property
    def beside(self) -> float:
        """How long it ran beside the steps, which is the most that it can have taken from them."""
        return math.inf if self.settled is None else self.settled - self.returned


class Pacer:
    """Is told of one rank's steps and saves as they happen."""

    def __init__(self, share: float, clock: Callable[[], float]) -> None:
        self._share, self._clock = share, clock
        self._save: _Save | None = None
        self._debt = 0.0
        """Seconds that earlier saves had cost beyond the share when the last one began."""
        self._slowdown: float | None = None
        """Of earlier saves, smoothed."""
        self._recent: deque[float] = deque(maxlen=9)
        self._quiet: deque[float] = deque(maxlen=_QUIET_STEPS_KEPT)
        self._quiet_owed = float(_QUIET_STEPS_AT_FIRST)
        self._durations: deque[float] = deque(maxlen=3)
        self._step_began: float | None = None
        self._step_stalled = self._retry_seconds = 0.0

    @property
    def usual_step(self) -> float:
        return statistics.median_low(self._recent) if self._recent else 0.0

    def stepped(self, *, timed: bool = True) -> None:
        """A step has ended, and the next begins. One that other work has slowed is not `timed`."""
        now = self._clock()
        began, self._step_began = self._step_began, now
        stalled, self._step_stalled = self._step_stalled, 0.0
        if began is None or not timed:
            return
        seconds = max(0.0, now - began - stalled)
        self._recent.append(seconds)
        usual, save = self.usual_step, self._save
        seconds = min(seconds, max(usual * _PAUSE_FACTOR, usual + _PAUSE_SECONDS))
        if save is not None and (save.settled is None or save.settled > began):
            save.busy_steps += 1
            save.busy_seconds += seconds
            self._quiet_owed = min(self._quiet_owed + _QUIET_STEPS_A_BUSY_ONE, _MOST_QUIET_STEPS_OWED)
            return
        self._add_quiet(seconds)
        self._quiet_owed = max(self._quiet_owed - 1, 0.0)
        if save is not None:
            save.quiet_steps += 1
            save.quiet_seconds += seconds

    def saved(self, began: float, stall: float, *, over: bool) -> None:
        """A call of `save` has returned. With `over` it has left nothing to do in the background."""
        now = self._clock()
        if (earlier := self._save) is not None:
            self._debt = max(0.0, self._cost(earlier) - self._share * (began - earlier.began))
            # A job's first save also sets things up, and so says little about the next.
            self._slowdown = None if earlier.first else self._smoothed_slowdown(earlier)
        quiet = statistics.fmean(self._quiet) if self._quiet else None
        self._save = _Save(began, now, stall, quiet, first=earlier is None, settled=now if over else None)
        # What came before the call is no whole step.
        self._step_began, self._step_stalled = now, 0.0

    def stalled(self, seconds: float) -> None:
        """The current step has waited for the save, at a fence."""
        self._step_stalled += seconds
        if self._save is not None:
            self._save.stall += seconds

    def ended(self, *, failed: bool) -> None:
        """The save is committed or has failed. Only the first call for a save counts."""
        if (save := self._save) is None or save.ended is not None:
            return
        save.ended = self._clock()
        if failed:
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS) or _FIRST_RETRY_SECONDS
        else:
            self._retry_seconds = 0.0
            self._durations.append(save.ended - save.returned)

    def settled(self) -> None:
        """The save does no more in the background. Only the first call for a save counts."""
        if self._save is not None and self._save.settled is None:
            self._save.settled = self._clock()

    def affordable(self) -> bool:
        """Whether the last save has ended and is paid for."""
        if self._quiet_owed >= 1:
            return False
        if (save := self._save) is None:
            return True
        now = self._clock()
        if save.ended is None or now < save.ended + self._retry_seconds:
            return False
        if self._slowdown is None and save.busy_steps == 0 and save.beside > 0:
            return False  # There is no slowdown to go by yet.
        allowed = self._share * (now - save.began)
        return self._debt + save.stall <= allowed and self._cost(save) <= allowed

    def ends_within(self, steps: float) -> bool:
        """Whether a save that began now would probably have ended so many steps later."""
        # The shortest, so that one outage does not keep saves away.
        return min(self._durations, default=0.0) * _DURATION_MARGIN <= steps * self.usual_step

    def _add_quiet(self, seconds: float) -> None:
        self._quiet.append(seconds)
        steps = list(self._quiet)
        if len(steps) >= 2 * _CHANGE_STEPS:
            latest, before = steps[-_CHANGE_STEPS:], statistics.median(steps[:-_CHANGE_STEPS])
            if min(latest) > before * _CHANGE_FACTOR or max(latest) * _CHANGE_FACTOR < before:
                self._quiet = deque(latest, maxlen=_QUIET_STEPS_KEPT)

    def _cost(self, save: _Save) -> float:
        slowdown = self._smoothed_slowdown(save) + self._uncertainty(save)
        return self._debt + save.stall + max(0.0, min(slowdown, save.beside))

    def _uncertainty(self, save: _Save) -> float:
        """The slowdown's standard error. Without it, saves would crowd where noise makes them look free."""
        if len(self._quiet) < 2:
            return 0.0
        # From neighbours, so that a change of pace is not taken for noise.
        noise = statistics.median(abs(one - other) for one, other in itertools.pairwise(self._quiet))
        steps = save.busy_steps + save.busy_steps**2 / len(self._quiet)
        return noise * math.sqrt(steps * _SMOOTHING / (2 - _SMOOTHING))

    def _smoothed_slowdown(self, save: _Save) -> float:
        """Noise makes a single save's as often too low as too high, so one below zero counts too."""
        if not self._quiet:
            return 0.0
        measured = save.busy_seconds - save.busy_steps * self._quiet_step(save)
        measured = max(-save.beside, min(measured, save.beside))
        earlier = measured if self._slowdown is None else self._slowdown
        return max(0.0, earlier + _SMOOTHING * (measured - earlier))

    def _quiet_step(self, save: _Save) -> float:
        """What the busy steps would have taken with no save."""
        if save.quiet_before is not None and save.quiet_steps >= _CHANGE_STEPS:
            shorter, longer = sorted((save.quiet_before, save.quiet_seconds / save.quiet_steps))
            if longer > shorter * _CHANGE_FACTOR:  # That is not the save's doing.
                return longer
        return statistics.fmean(self._quiet)
