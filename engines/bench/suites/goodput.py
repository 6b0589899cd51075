"""A training job that is killed and loses nodes again and again: how much of its time was useful?"""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engines.bench.harness import nodes
from engines.bench.harness.job import progress
from engines.bench.harness.report import Column, Report, Row, counted, least, ratio, sized
from engines.bench.harness.rounds import noting_failure
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.suite import Suite
from engines.bench.suites import goodput_job as job
from engines.bench.suites.goodput_job import Attempt, Entry, Progress
from engines.testing.ranks import RankError, run_ranks

_DCP = "dcp-thread"
_START_SECONDS = 300
_OTHER_INTERVAL = 1.5
_COLUMNS = [
    Column("useful", "Useful", "%"),
    Column("wasted", "Wasted", "%"),
    Column("resuming", "Resuming", "%"),
    Column("repeating", "Steps done\nagain", "%"),
    Column("saving", "Saving, and\nbroken steps", "%"),
    Column("step", "A step", "s"),
    Column("steps", "Steps", ""),
    Column("saves", "Saves", ""),
]


def schedule(settings: Settings) -> list[Attempt]:
    """Node losses and kills take turns, at uneven times that are the same in every run."""
    chance = random.Random(0)
    # The last is short, since only a failure shows what a checkpoint is worth.
    lengths = [*(chance.uniform(0.7, 1.3) for _ in range(settings.failures)), 0.5]
    endings = [*itertools.islice(itertools.cycle(("node", "kill")), settings.failures), "finish"]
    return [
        Attempt(settings.seconds * length / sum(lengths), ending, (index // 2 + 1) % settings.nodes)
        for index, (length, ending) in enumerate(zip(lengths, endings, strict=True))
    ]


def _run(settings: Settings) -> Report:
    names = [name for name in settings.engines if nodes.keeps_replicas(name)]
    entries = [Entry(name, name) for name in settings.engines]
    if _DCP in settings.peers:
        entries += [Entry(f"{_DCP} (every {every})", every=every) for every in _dcp_intervals(settings)]
    rows = [Row(entry.label, "engine" if entry.engine else "peer") for entry in entries]
    finishes = {}
    for entry, row in zip(entries, rows, strict=True):
        with noting_failure(row):
            attempts = _live(settings, entry)
            row.values, finishes[row.name] = _figures(attempts, schedule(settings)), attempts[-1][-1]
    progress("the uninterrupted run")
    digests = _on_nodes(job.run_uninterrupted, settings, {finish.step for finish in finishes.values()})
    for row in rows:
        if (finish := finishes.get(row.name)) and tuple(finish.digests) != digests[finish.step]:
            row.error = f"its weights at step {finish.step} differ from an uninterrupted run's"
    title = (
        f"FSDP2 with about {sized(settings.size)} of state on {settings.nodes} nodes and a store of "
        f"{sized(settings.rate)}/s, with {counted(settings.failures, 'failure')} in {settings.seconds} s"
    )
    report = Report("goodput", title, _COLUMNS, rows, ("wasted",))
    best = least((row for row in rows if row.kind == "peer"), "wasted")
    for name in names:
        report.at_most(f"{name}: wasted / DCP at its best", ratio(report.get(name, "wasted"), best), 0.5)
    report.notes += [
        f"Engines run under max_overhead={settings.share:g}. A step that was kept is useful for as long as "
        "that run's median step with no save beside it.",
        "Nodes and the store are simulated: processes with tiers of their own, and a local folder that "
        "sleeps to keep to the rate. Starting Python, building the model and a first step are not timed. "
        "The final weights were compared with an uninterrupted run's.",
    ]
    return report


def _dcp_intervals(settings: Settings) -> list[int]:
    """Around Young's optimum, but none shorter than a save, which the next would wait for."""
    if settings.every:
        return [settings.every]
    progress(f"{_DCP}: timing a save")
    step, duration, cost = _on_nodes(job.try_dcp, settings)
    shortest = max(1, round((duration - cost) / step))
    best = math.sqrt(2 * cost * settings.seconds / settings.failures) / step
    if best < shortest * _OTHER_INTERVAL:
        return [shortest, math.ceil(shortest * _OTHER_INTERVAL)]
    return sorted({round(best / _OTHER_INTERVAL), round(best), round(best * _OTHER_INTERVAL)})


def _live(settings: Settings, entry: Entry) -> list[list[Progress]]:
    """The notes of each attempt."""
    notes, attempts = Path(settings.ram, "progress"), []
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(notes.unlink, missing_ok=True)
        cleanup.callback(shutil.rmtree, job.store_of(settings, entry), ignore_errors=True)
        for node in range(settings.nodes):
            cleanup.callback(nodes.wipe, node, settings, entry.label)
        for number, attempt in enumerate(schedule(settings), 1):
            progress(f"{entry.label}: start {number} of {settings.failures + 1}")
            _on_nodes(job.run_attempt, settings, entry, attempt, notes)
            attempts.append(job.read_progress(notes))
            if attempt.ending == "node":
                nodes.wipe(attempt.node, settings, entry.label)
    if not attempts[-1][-1].digests:
        raise BenchError("it was killed from outside, perhaps for lack of memory")
    return attempts


def _on_nodes(function: Callable[..., Any], settings: Settings, *arguments: Any) -> Any:
    timeout = _START_SECONDS + 2 * settings.seconds
    killed = function is job.run_attempt
    try:
        return run_ranks(function, settings.nodes, settings, *arguments, timeout=timeout, killed=killed)[0]
    except RankError as error:
        raise BenchError(str(error)) from None


def _figures(notes: list[list[Progress]], planned: list[Attempt]) -> dict[str, float]:
    attempts = [own[-1] for own in notes]
    # The run's own steps, since a machine's speed drifts from one run to the next.
    quiet = [note.quiet_step for own in notes for note in own if note.quiet_step is not None]
    step_seconds = statistics.median(quiet or [0.0])
    last = attempts[-1]
    wall = sum(attempt.seconds for attempt in planned[:-1]) + last.seconds
    resuming = sum(
        plan.seconds if attempt.resumed is None else attempt.resume_seconds
        for attempt, plan in zip(attempts, planned, strict=True)
    )
    done = sum(attempt.step - (attempt.resumed or 0) for attempt in attempts)
    return {
        "useful": last.step * step_seconds / wall,
        "wasted": 1 - last.step * step_seconds / wall,
        "resuming": resuming / wall,
        "repeating": (done - last.step) * step_seconds / wall,
        "saving": 1 - (resuming + done * step_seconds) / wall,
        "step": step_seconds,
        "steps": last.step,
        "saves": sum(attempt.saves for attempt in attempts),
    }


def _check(settings: Settings) -> None:
    if settings.nodes < 2:
        raise BenchError("--goodput needs --nodes 2 or more, since it loses one.")


GOODPUT = Suite(
    _run,
    "the useful share of a training job's time under repeated kills and node losses",
    "size dir engines peers options tokens every seconds share rate nodes failures",
    peers=(_DCP,),
    defaults={"size": 200_000_000, "tokens": 32, "every": 0, "seconds": 36, "share": 0.25},
    check=_check,
    disk_factor=12,
    repeats=False,
    default_engines=lambda name: name == "decoupled" or nodes.keeps_replicas(name),
)
