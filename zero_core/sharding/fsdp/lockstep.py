"""The check that all data ranks run stage 3's collectives in the same order.

Stock FSDP2 would gather halves of two different blocks of equal size into one, and train on. With unequal
sizes it would hang or abort, so a rank cannot just start its collective and compare afterwards.

At each *point* every rank sends a *report* of where it is, as a small all-reduce on the host. All ranks have
the same forecast of the next collective. A rank that is at that one *goes ahead*: it says so, and starts the
collective without waiting for the answer. Any other rank waits. If the answer shows one point, the order has
changed for all alike, and the forecast learns it. If it shows several, the rank *stands in* for the forecast
collectives until no report says that anyone went ahead, and then all ranks raise. So collectives always
match, and a rank that goes ahead always gathers the true weights.

Forward, backward and the step each end at a point where every rank waits, so none returns from a wrong order.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist

from zero_core.errors import ZeroError
from zero_core.sharding.fsdp.forecast import Forecast
from zero_core.topology import Topology

# A rank that went ahead may be stuck in a collective of the model's own, and never report again.
_PATIENCE = timedelta(seconds=30)

_of_topology: weakref.WeakKeyDictionary[Topology, Lockstep] = weakref.WeakKeyDictionary()


class Call(NamedTuple):
    """A point, and the tensor that its collective carries, if it has one."""

    point: int
    size: int = 0
    dtype: torch.dtype | None = None


class Collective(Protocol):
    def stand_in(self, call: Call) -> None:
        """Take this rank's part in `call` for the others' sake, and drop the result."""


class _Answer(NamedTuple):
    """All ranks' reports, joined by OR. Points and flags are sets, with a bit for each."""

    ahead: bool
    points: int
    flags: int

    @property
    def is_wrong(self) -> bool:
        return self.points.bit_count() > 1


class _Report:
    def __init__(
        self, own: _Answer, group: dist.ProcessGroup, *, points: int, flags: int, wait: bool
    ) -> None:
        self.own, self._points = own, points
        bits = own.ahead | own.points << 1 | own.flags << (1 + points)
        data = bits.to_bytes((points + flags) // 8 + 1)
        self._tensor = torch.tensor(list(data), dtype=torch.uint8, device="cpu")
        self._work = dist.all_reduce(self._tensor, dist.ReduceOp.BOR, group, async_op=not wait)

    @property
    def is_answered(self) -> bool:
        return self._work is None or bool(self._work.is_completed())

    def answer(self, patience: timedelta = timedelta(0)) -> _Answer:
        """Zero stands for the group's own timeout."""
        if self._work is not None:
            self._work.wait(patience)
        bits = int.from_bytes(self._tensor.tolist())
        flags, points = divmod(bits >> 1, 1 << self._points)
        return _Answer(ahead=bool(bits & 1), points=points, flags=flags)


class Lockstep:
    """One for all models on a topology. All ranks add the same points in the same order."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._labels: list[str] = []
        self._most_flags = 0
        self._collectives: weakref.WeakValueDictionary[int, Collective] = weakref.WeakValueDictionary()
        self._forecast: Forecast[Call] = Forecast()
        self._unread: deque[_Report] = deque()
        self.stops = 0
        """How often a wrong order has raised an error, which it does on all ranks."""

    @staticmethod
    def of(topology: Topology) -> Lockstep:
        """Collective."""
        if topology not in _of_topology:
            # A group of its own, so that after a wrong turn no other message can be taken for a report.
            _of_topology[topology] = Lockstep(topology.new_host_group())
        return _of_topology[topology]

    def add_point(self, label: str, *, collective: Collective | None = None, flags: int = 0) -> int:
        point = len(self._labels)
        self._labels.append(label)
        self._most_flags = max(self._most_flags, flags)
        if collective is not None:
            self._collectives[point] = collective
        return point

    def before(self, call: Call, *, may_go_ahead: bool) -> None:
        """Return once `call` is safe to start. Only a caller that will `meet` later may go ahead."""
        if may_go_ahead and call == self._forecast.expected and self._right_so_far():
            self._unread.append(self._send(_Answer(ahead=True, points=1 << call.point, flags=0)))
        else:
            self.check(call.point)
        self._forecast.record(call)

    def meet(self, point: int, flags: Sequence[bool] = ()) -> list[bool]:
        """`check` at the end of a pass."""
        anywhere = self.check(point, flags)
        self._forecast.record(Call(point))
        return anywhere

    def end_step(self) -> None:
        self._forecast.end_step()

    def check(self, point: int, flags: Sequence[bool] = ()) -> list[bool]:
        """Wait until all ranks are at `point`. Tells for each flag whether any rank has set it."""
        bits = sum(1 << index for index, flag in enumerate(flags) if flag)
        # After a wrong turn the answer may never come, so the waiting is left to `_stop`.
        last = self._send(_Answer(ahead=False, points=1 << point, flags=bits), wait=self._right_so_far())
        reports, self._unread = [*self._unread, last], deque()
        for report in reports:
            if (answer := report.answer()).is_wrong:
                self._stop(self._error(report.own, answer), last)
        return [bool(answer.flags >> index & 1) for index in range(len(flags))]

    def _send(self, own: _Answer, wait: bool = False) -> _Report:
        return _Report(own, self._group, points=len(self._labels), flags=self._most_flags, wait=wait)

    def _right_so_far(self) -> bool:
        """Goes by the answers that have come, and waits for none."""
        while self._unread and self._unread[0].is_answered:
            if self._unread[0].answer().is_wrong:
                return False
            self._unread.popleft()
        return True

    def _stop(self, error: ZeroError, last: _Report) -> NoReturn:
        self.stops += 1
        # Ranks have recorded different events by now, so all begin anew.
        forecast, self._forecast = self._forecast, Forecast()
        try:
            while last.answer(_PATIENCE).ahead and (call := forecast.expected):
                self._collectives[call.point].stand_in(call)
                forecast.record(call)
                last = self._send(_Answer(ahead=False, points=0, flags=0))
        except (RuntimeError, KeyError) as cause:
            raise error from cause
        raise error

    def _error(self, own: _Answer, answer: _Answer) -> ZeroError:
        here, there = (
            self._labels[points.bit_length() - 1] for points in (own.points, answer.points & ~own.points)
        )
        return ZeroError(
            "at stage 3 all ranks must run the same blocks in the same order, but rank "
            f"{dist.get_rank()} is at {here} while another is at {there}. Set zero.wrap so that the "
            "choice falls inside one block, or use stage 2, where ranks may take any path."
        )
