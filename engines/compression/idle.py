"""How much CPU a rank could use without taking it from anything else."""

from __future__ import annotations

import contextlib
import math
import os
import time

from engines.tuning import this_machine

_FEWEST_TICKS = 8


class IdleCores:
    """Measures from the moment that it is made."""

    def __init__(self) -> None:
        self._started, self._ticks = time.perf_counter(), _ticks()

    def count(self, *, own_seconds: float = 0) -> float:
        """This rank's share of the idle cores, with those that it used for `own_seconds` of coding.

        Where the system does not tell, or after too short a time, all count as idle.
        """
        idle, total = (now - then for now, then in zip(_ticks(), self._ticks, strict=True))
        if total < _FEWEST_TICKS:
            return all_cores()
        own = own_seconds / (time.perf_counter() - self._started)
        return min(all_cores() * idle / total + own, all_cores())


def all_cores() -> float:
    """This rank's share of the machine, or of its container's quota."""
    machine, quota = this_machine(), math.inf
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        allowed, period = map(int, file.read().split())
        quota = allowed / period
    return min(machine.cores, quota) / machine.ranks


def _ticks() -> tuple[int, int]:
    """The idle time and all the time of the cores that this process may run on."""
    idle = total = 0
    with contextlib.suppress(OSError, ValueError, AttributeError), open("/proc/stat") as file:
        own = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        for name, *fields in (line.split() for line in file if line.startswith("cpu")):
            if name in own:
                times = [int(field) for field in fields[:8]]  # Those that follow are counted twice.
                idle, total = idle + sum(times[3:5]), total + sum(times)
    return idle, total
