"""A loop under `max_overhead`, on storage that changes its speed and has an outage: what does it lose?"""

from __future__ import annotations

import bisect
import contextlib
import os
import statistics
import time
from typing import NamedTuple

from engines.bench.harness import devices
from engines.bench.harness.changing_disk import Phase, Timetable, changing
from engines.bench.harness.disk import remove
from engines.bench.harness.job import progress
from engines.bench.harness.report import Column, Report, Row, ratio, sized
from engines.bench.harness.settings import Settings
from engines.bench.harness.suite import Suite
from engines.bench.harness.trainer import Trainer, check_checkpoint, sized_for_gpu
from engines.checkpointer.front import Checkpointer
from engines.saving.handle import SaveHandle

# Shares of the run, and bytes a second.
_PHASES = [(1 / 6, 500e6), (1 / 6, 50e6), (1 / 3, None), (1 / 6, 200e6), (1 / 6, 100e6)]
_LONE_SAVES = 3
_NEIGHBOURS = 8
_COLUMNS = [
    Column("steps", "Steps", ""),
    Column("saves", "Saves", ""),
    Column("stalls", "Stalls", "%"),
    Column("lost", "Stalls and\nslowdown", "%"),
    Column("longest_save", "Longest call\nwith a save", "ms"),
    Column("longest_other", "Longest call\nwithout", "ms"),
    Column("snapshot", "A lone\nsnapshot", "ms"),
]


class _Step(NamedTuple):
    began: float
    seconds: float
    busy: bool
    """Whether a save was in flight when it began."""
    call: float
    """The seconds in the `maybe_save` after it."""
    save: SaveHandle | None


def _run(settings: Settings) -> Report:
    phases = [Phase(share * settings.seconds, None if rate is None else int(rate)) for share, rate in _PHASES]
    report = Report("pace", "", _COLUMNS, [], ("lost",))
    with contextlib.closing(Trainer(settings)) as trainer:
        for name in settings.engines:
            progress(f"{name}: {settings.seconds} s")
            snapshot = _lone_snapshot(settings, name, trainer)
            steps = _train(settings, name, trainer, timetable := Timetable(phases))
            losses = _losses(steps)
            whole = Row(name, name, _figures(steps, losses) | {"snapshot": snapshot})
            report.rows.append(whole)
            for index, phase in enumerate(phases):
                label = "outage" if phase.rate is None else f"{sized(phase.rate)}/s"
                if own := [step for step in steps if timetable.phase_at(step.began) == index]:
                    report.rows.append(Row(f"{name}, {label}", name, _figures(own, losses)))
            report.at_most(f"{name}: time lost / max_overhead", ratio(whole.get("lost"), settings.share), 1.5)
            longest = max(step.call for step in steps)
            report.at_most(f"{name}: longest call / a lone snapshot", longest / snapshot, 1)
        report.title = (
            f"Training with {sized(trainer.trained_bytes)} of state under max_overhead={settings.share:g}, "
            f"for {settings.seconds} s with an outage of {settings.seconds / 3:.3g} s"
        )
    report.notes.append(
        "The storage is simulated: a local folder that sleeps to keep to each rate, and in the outage holds "
        "every request. A step beside a save is compared with the nearest steps without one. A lone snapshot "
        "is the time until an unpaced save on the plain disk is staged, with no step beside it. "
        "The last save was compared with the state."
    )
    return report


def _lone_snapshot(settings: Settings, name: str, trainer: Trainer) -> float:
    folder, times = os.path.join(settings.disk, f"{name}-lone"), []
    writer = {"type": name, **settings.options_of(name, f"{name}-lone")}
    with Checkpointer(folder, writer=writer, keep_last=1) as checkpointer:
        for step in range(_LONE_SAVES + 1):
            trainer.step()
            began = devices.clock(settings.device)
            checkpointer.save(step, trainer.objects).wait_staged()
            times.append(time.perf_counter() - began)
            checkpointer.wait()
    remove(folder)
    return statistics.median(times[1:])


def _train(settings: Settings, name: str, trainer: Trainer, timetable: Timetable) -> list[_Step]:
    folder, writer = os.path.join(settings.disk, name), {"type": name, **settings.options_of(name, name)}
    with changing(timetable):
        checkpointer = Checkpointer(folder, writer=writer, max_overhead=settings.share, keep_last=2)
    steps: list[_Step] = []
    last: SaveHandle | None = None
    with checkpointer:
        checkpointer.prepare(trainer.objects)
        checkpointer.wait()
        timetable.start = time.monotonic()
        while timetable.phase_at(began := time.monotonic()) is not None:
            busy, started = last is not None and not last.done(), time.perf_counter()
            trainer.step()
            stepped = devices.clock(settings.device)
            save = checkpointer.maybe_save(len(steps) + 1, trainer.objects)
            steps.append(_Step(began, stepped - started, busy, time.perf_counter() - stepped, save))
            last = save or last
        last = checkpointer.save(len(steps) + 1, trainer.objects)
        last.wait()
        check_checkpoint(last.path, trainer.pieces())
    remove(folder)
    return steps


def _losses(steps: list[_Step]) -> dict[float, float]:
    """By each step's start. Only its neighbours are a fair measure, since a machine's own speed drifts."""
    quiet = [step for step in steps if not step.busy]
    starts, losses = [step.began for step in quiet], {}
    for step in steps:
        losses[step.began] = step.call
        if step.busy:
            at = bisect.bisect(starts, step.began)
            near = quiet[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS]
            losses[step.began] += step.seconds - statistics.fmean(other.seconds for other in near)
    return losses


def _figures(steps: list[_Step], losses: dict[float, float]) -> dict[str, float]:
    wall = sum(step.seconds + step.call for step in steps)
    figures = {
        "steps": len(steps),
        "saves": sum(step.save is not None for step in steps),
        "stalls": sum(max(step.call, step.save.stall if step.save else 0) for step in steps) / wall,
        "lost": sum(losses[step.began] for step in steps) / wall,
    }
    for step in steps:
        key = "longest_save" if step.save else "longest_other"
        figures[key] = max(step.call, figures.get(key, 0))
    return figures


PACE = Suite(
    _run,
    "a training loop under max_overhead, on storage that changes its speed and has an outage",
    "size dir device engines options tokens stage seconds share",
    defaults={"size": 200_000_000, "tokens": 128, "engines": ["decoupled"], "seconds": 90, "share": 0.03},
    gpu_defaults=lambda: sized_for_gpu() | {"size": 200_000_000},
    disk_factor=4,
    repeats=False,
)
