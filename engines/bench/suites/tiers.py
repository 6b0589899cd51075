"""Engines with tiers against a slow persistent store: is saving slowed, and is a restart faster?"""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable

from engines.bench.contenders.ours import copies, finish_background, has_tiers
from engines.bench.harness import devices
from engines.bench.harness.disk import evict, remove
from engines.bench.harness.job import together
from engines.bench.harness.report import Column, Report, Row, counted, ratio, sized
from engines.bench.harness.rounds import each, shuffled
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.states import Workload, gpt2_with_adam
from engines.bench.harness.throttle import throttled_url
from engines.checkpointer.front import Checkpointer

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


class _Entry:
    def __init__(self, settings: Settings, name: str, rate: int, work: Workload) -> None:
        self.row = Row(f"{name} ({'throttled' if rate else 'not throttled'})", "engine")
        label = f"{name}-{rate}"
        self.row.options = {"type": name, **settings.options_of(name, label)}
        self._folder, self._rate, self._work = os.path.join(settings.disk, label), rate, work

    def measure(self) -> None:
        self.row.add(together(self._round)[0])

    def _checkpointer(self) -> Checkpointer:
        url, options = throttled_url(self._folder), {"rate": self._rate}
        return Checkpointer(url, storage_options=options, writer=self.row.options, snapshot="eager")

    def _round(self) -> dict[str, float]:
        state, saves = {"state": self._work.whole}, []
        with self._checkpointer() as checkpointer:
            # Not timed: it sets the engine up, and starts a copy to the store.
            handles = [checkpointer.save(0, state)]
            handles[0].wait()
            for step in range(1, _SAVES + 1):
                self._work.advance()
                started = devices.clock(self._work.device)
                handles.append(checkpointer.save(step, state))
                stall = time.perf_counter() - started
                handles[-1].wait()
                saves.append((stall, time.perf_counter() - started, not handles[0].persisted()))
            finish_background(checkpointer)
            in_tiers = [folder for handle in handles for folder in copies(checkpointer, handle)[:-1]]
            from_tier = self._restart(evict, in_tiers)
            from_store = self._restart(remove, in_tiers)
        remove(self._folder)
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

    def _restart(self, treat: Callable[[str], None], in_tiers: list[str]) -> float:
        for folder in in_tiers:
            treat(folder)
        evict(self._folder)
        self._work.blank_targets()
        started = devices.clock(self._work.device)
        with self._checkpointer() as checkpointer:
            checkpointer.resume({"state": self._work.whole_targets})
            seconds = devices.clock(self._work.device) - started
        self._work.check()
        return seconds


def slow_store(settings: Settings) -> Report:
    names = [name for name in settings.engines if _tiered(settings, name)]
    if not names:
        raise BenchError(
            f"--throttle is for engines with tiers, and {', '.join(settings.engines)} have none. "
            "Install an add-on that has, such as zero-ckpt-nebula."
        )
    work = Workload(gpt2_with_adam(settings.size), settings.device)
    entries = [_Entry(settings, name, rate, work) for name in names for rate in (settings.throttle, 0)]
    for number in range(1, settings.rounds + 1):
        each(f"round {number} of {settings.rounds}", _Entry.measure, shuffled(entries, number))
    title = (
        f"{sized(work.nbytes)} through a tier to a store of {sized(settings.throttle)}/s; "
        f"median of {counted(settings.rounds, 'round')} of {_SAVES} saves"
    )
    rows = [entry.row for entry in entries]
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


def _tiered(settings: Settings, name: str) -> bool:
    writer = {"type": name, **settings.options_of(name, name)}
    with Checkpointer(os.path.join(settings.disk, name), writer=writer) as checkpointer:
        return has_tiers(checkpointer)
