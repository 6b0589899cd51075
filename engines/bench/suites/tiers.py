"""Engines with tiers against a slow persistent store: is saving slowed, and is a restart faster?"""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from collections.abc import Callable

from engines.bench.contenders.contender import Setup
from engines.bench.contenders.entrant import ContenderEntrant
from engines.bench.contenders.ours import Ours
from engines.bench.harness import devices
from engines.bench.harness.disk import evict, remove
from engines.bench.harness.job import together
from engines.bench.harness.report import Column, Report, counted, ratio, sized
from engines.bench.harness.rounds import run_rounds
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.states import (
    Workload,
    gpt2_with_adam,
)
from engines.bench.harness.suite import Suite
from engines.bench.harness.throttle import throttled_url

_SAVES = 5
_NOISE = 1.1
_COLUMNS = [
    Column("stall", "Stall", "s"),
    Column("committed", "Committed\nlocally", "s"),
    Column("overlapped", "Saves during\na copy", "%"),
    Column("tier_restart", "Restart from\nthe tier", "s"),
    Column("store_restart", "Restart from\nthe store", "s"),
    Column("store_rate", "Read from\nthe store", "GB/s"),
]


class _Tiered(ContenderEntrant):
    contender: Ours

    def __init__(self, settings: Settings, name: str, rate: int, work: Workload) -> None:
        label = f"{name} ({'throttled' if rate else 'not throttled'})"
        self._store, self._work = os.path.join(settings.disk, f"{name}-{rate}"), work
        url, link = throttled_url(self._store), {"rate": rate}
        super().__init__(settings, name, label, folder=url, storage_options=link, snapshot="eager")

    def measure(self) -> dict[str, float]:
        with contextlib.closing(self):
            self.opened.callback(remove, self._store)
            self.open()
            return together(self._round)[0]

    def _round(self) -> dict[str, float]:
        ours, saves = self.contender, []
        # Not timed: it sets the engine up, and starts a copy to the store.
        ours.save(self._work.saved)
        ours.wait()
        for _ in range(_SAVES):
            self._work.advance()
            started = devices.clock(self.setup.device)
            ours.save(self._work.saved)
            stall = time.perf_counter() - started
            ours.wait()
            saves.append((stall, time.perf_counter() - started, not ours.handles[0].persisted()))
        ours.settle()
        from_tier, from_store = self._restart(evict), self._restart(remove)
        # Means, so that one save that had to wait for the store is not hidden.
        stall, committed, overlapped = map(statistics.fmean, zip(*saves, strict=True))
        return {
            "stall": stall,
            "committed": committed,
            "overlapped": overlapped,
            "tier_restart": from_tier,
            "store_restart": from_store,
            "store_rate": self._work.nbytes / from_store,
        }

    def _restart(self, treat: Callable[[str], None]) -> float:
        for folder in self.contender.copies(self.contender.checkpointer.folders()[:-1]):
            treat(folder)
        evict(self._store)
        self._work.blank()
        started = devices.clock(self.setup.device)
        with contextlib.closing(Ours(self.setup, self.row.options)) as restarted:
            restarted.checkpointer.resume(self._work.loaded.objects)
            seconds = devices.clock(self.setup.device) - started
        self._work.check()
        return seconds


def _run(settings: Settings) -> Report:
    names = [name for name in settings.engines if _has_tiers(settings, name)]
    if not names:
        raise BenchError(
            f"--throttle is for engines with tiers, and {', '.join(settings.engines)} have none. "
            "Install an add-on that has, such as zero-ckpt-nebula."
        )
    work = Workload(gpt2_with_adam(settings.size), settings.device)
    entries = [_Tiered(settings, name, rate, work) for name in names for rate in (settings.throttle, 0)]
    rows = run_rounds(entries, settings)
    title = (
        f"{sized(work.nbytes)} through a tier to a store of {sized(settings.throttle)}/s; "
        f"median of {counted(settings.rounds, 'round')} of {_SAVES} saves"
    )
    report = Report("throttle", title, _COLUMNS, rows, ("committed", "tier_restart", "store_restart"))
    for name, slow, free in zip(names, rows[::2], rows[1::2], strict=True):
        slowed = ratio(slow.get("committed"), free.get("committed"))
        report.at_most(f"{name}: time to commit, throttled / not throttled", slowed, _NOISE)
        faster = ratio(slow.get("store_restart"), slow.get("tier_restart"))
        report.at_least(f"{name}: restart, from the store / from the tier", faster, 10)
    report.notes.append(
        "The store is an fsspec filesystem over a local folder. It sleeps in each read and write so that all "
        "together keep to the rate, and adds no latency. Every restart was compared with what was saved."
    )
    return report


def _has_tiers(settings: Settings, name: str) -> bool:
    setup = Setup(os.path.join(settings.disk, name), settings.device)
    with contextlib.closing(Ours(setup, {"type": name, **settings.options_of(name, name)})) as ours:
        return len(ours.checkpointer.folders()) > 1


THROTTLE = Suite(
    _run,
    "engines with tiers against a store of RATE a second (100MB)",
    "size dir device engines options",
    defaults={"size": 200_000_000, "rounds": 3},
    disk_factor=7,
)
