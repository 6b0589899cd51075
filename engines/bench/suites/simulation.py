"""How planning, commit and load planning grow with the number of ranks."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import time
import tracemalloc
from collections.abc import Callable

from engines.bench.harness.job import progress
from engines.bench.harness.meters import Meters
from engines.bench.harness.report import Column, Report, Row, counted, ratio
from engines.bench.harness.rounds import Entrant, run_rounds
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.suite import Suite
from engines.bench.suites.large_model import JobLayout
from engines.bench.suites.simulated_job import Job

_USUAL_LATENCY = Settings.latency
_STEPS = {
    "plan": "First\nplan",
    "commit": "Steady\ncommit",
    "load": "Load plan,\nsame",
    "reshard": "Load plan,\nother",
}
_COLUMNS = [
    *(Column(key, heading, "s") for key, heading in _STEPS.items()),
    Column("store_commit", "Commit,\nobject store", "s"),
    Column("requests", "Its\nrequests", ""),
    *(Column(f"{key}_memory", heading, "MB") for key, heading in _STEPS.items()),
    Column("manifest", "Manifest", "MB"),
]


class _Steps(Entrant):
    def __init__(self, row: Row, job: Job) -> None:
        super().__init__(row)
        self._job = job

    def measure(self) -> dict[str, float]:
        seconds = {key: _seconds(getattr(self._job, key)()) for key in _STEPS}
        before = self._job.bucket.requests
        seconds["store_commit"] = _seconds(self._job.store_commit())
        return seconds | {"requests": self._job.bucket.requests - before}

    def weigh(self, meters: Meters) -> dict[str, float]:
        return {f"{key}_memory": _peak_bytes(getattr(self._job, key)()) for key in _STEPS}


def _check(settings: Settings) -> None:
    if any(world % 64 for world in settings.worlds) or settings.layers % 8:
        raise BenchError("--worlds must be multiples of 64 and --layers of 8, to fit the 3D layout.")


def _run(settings: Settings) -> Report:
    rows = {
        (kind, world): _simulate(JobLayout(world, settings.layers, kind == "3D"), kind, settings)
        for kind in ("ZeRO-3", "3D")
        for world in settings.worlds
    }
    parameters = JobLayout(1, settings.layers, False).parameters
    title = (
        f"SIMULATION on one machine, with no data and no network: {parameters / 1e9:.1f}B parameters "
        f"with Adam; median of {counted(settings.rounds, 'round')}"
    )
    report = Report("simulate", title, _COLUMNS, list(rows.values()), tuple(_STEPS))
    *smaller, largest = settings.worlds
    for kind in ("ZeRO-3", "3D"):
        row = rows[kind, largest]
        report.at_most(f"{row.name}: steady commit", row.get("commit"), 2, "s")
        report.at_most(f"{row.name}: steady commit, memory", row.get("commit_memory"), 1e9, "MB")
        if settings.latency <= _USUAL_LATENCY:
            report.at_most(f"{row.name}: commit in the object store", row.get("store_commit"), 5, "s")
        report.at_most(f"{row.name}: load plan, same world", row.get("load"), 2, "s")
        report.at_most(f"{row.name}: load plan, other world", row.get("reshard"), 2, "s")
        for world in smaller[-1:]:
            growth = max(ratio(row.get(key), rows[kind, world].get(key)) or 0 for key in _STEPS)
            # Halfway, on a logarithmic scale, between growing with the world and with its square.
            bound = math.pow(largest / world, 1.5)
            report.at_most(
                f"{kind}: steepest growth in time from {world:,} to {largest:,} ranks", growth, bound
            )
    report.notes += [
        "Plan and commit are the coordinator's, and the commit includes removing the checkpoint before.",
        f"The object store is a model of S3 in memory: {settings.latency * 1000:g} ms a request, "
        "and 1,000 names to a listing or a deletion. Its requests are the coordinator's.",
        "Load plans are one rank's. The other world is ZeRO-3 on three quarters of the ranks.",
        "3D is 8 pipeline stages of 8 tensor-parallel ranks, sharded over the rest.",
    ]
    if settings.memory:
        report.notes.append("Memory is the peak that a step allocates, by tracemalloc, in a separate pass.")
    if errors := [row.error for row in report.rows if row.error]:
        raise BenchError(errors[0])
    return report


def _simulate(layout: JobLayout, kind: str, settings: Settings) -> Row:
    """One job at a time, so that only one is in memory."""
    name = f"{kind} on {layout.world:,}"
    progress(f"{name}: working out what the ranks would send")
    folder = os.path.join(settings.disk, "simulated")
    with contextlib.closing(Job(layout, folder, settings.latency)) as job:
        return run_rounds([_Steps(Row(name, kind, dict(job.facts)), job)], settings)[0]


def _seconds(call: Callable[[], None]) -> float:
    gc.collect()
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _peak_bytes(call: Callable[[], None]) -> int:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


SIMULATE = Suite(
    _run,
    "planning and commit for thousands of simulated ranks",
    "worlds layers latency dir memory",
    defaults={"layers": 80, "rounds": 3},
    check=_check,
)
