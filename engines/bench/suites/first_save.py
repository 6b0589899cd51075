"""The stall of a job's first save, beside that of its second, when training came before it."""

from __future__ import annotations

import contextlib
import time

from engines.bench.contenders.entrant import ContenderEntrant
from engines.bench.contenders.ours import Ours
from engines.bench.harness import devices
from engines.bench.harness.job import together, worst
from engines.bench.harness.report import Column, Report, counted, sized
from engines.bench.harness.rounds import run_rounds
from engines.bench.harness.settings import Settings
from engines.bench.harness.states import State
from engines.bench.harness.suite import Suite
from engines.bench.harness.trainer import Trainer, sized_for_gpu
from engines.bench.suites.training import check_snapshots, variants

_STEPS = 3
_BOUND = 2
_COLUMNS = [
    Column("first", "First\nstall", "s"),
    Column("later", "Second\nstall", "s"),
    Column("ratio", "Ratio", "x"),
    Column("before", "Training\nbefore it", "s"),
]


class _NewJob(ContenderEntrant):
    """Each round has a new model and a new contender, so nothing of an earlier save can be reused."""

    def __init__(self, settings: Settings, name: str, snapshot: str | None) -> None:
        label = f"{name} ({snapshot})" if snapshot else name
        super().__init__(settings, name, label, snapshot=snapshot or "auto")

    def measure(self) -> dict[str, float]:
        with contextlib.closing(self):
            trainer = self.opened.enter_context(contextlib.closing(Trainer(self.settings, stepped=False)))
            self.open()
            times = worst(together(lambda: self._job(trainer)))
        return times | {"ratio": times["first"] / times["later"]}

    def _job(self, trainer: Trainer) -> dict[str, float]:
        contender = self.contender
        if isinstance(contender, Ours):
            contender.checkpointer.resume(trainer.objects)  # As every script does, though it finds nothing.
        started = devices.clock(trainer.device)
        for _ in range(self.settings.steps or _STEPS):
            trainer.step()
        before = devices.clock(trainer.device) - started
        timed = [self._stall(trainer), self._stall(trainer)]
        first, later = contender.own_stalls() or timed
        return {"first": first, "later": later, "before": before}

    def _stall(self, trainer: Trainer) -> float:
        # Making the peers' flat dict walks the state, which must not warm anything up for an engine.
        state = State({}, {}, trainer.objects) if isinstance(self.contender, Ours) else trainer.state
        started = devices.clock(trainer.device)
        self.contender.save(state)
        stall = time.perf_counter() - started
        trainer.step()
        self.contender.settle()
        return stall


def _run(settings: Settings) -> Report:
    entries = [_NewJob(settings, name, snapshot) for name, snapshot in variants(settings)]
    rows = run_rounds(entries, settings)
    title = (
        f"GPT-2 at ZeRO stage {settings.stage} in bf16, about {sized(settings.size)}, first saved after "
        f"{counted(settings.steps or _STEPS, 'step')}; median of {counted(settings.rounds, 'round')}"
    )
    report = Report("first", title, _COLUMNS, rows, ("first", "later"))
    for row in rows:
        if row.kind == "engine":
            report.at_most(f"{row.name}: first stall / second", row.get("ratio"), _BOUND)
    report.notes.append(
        "A stall is the time in save() and any wait in the next step(). Nothing calls prepare()."
    )
    return report


FIRST = Suite(
    _run,
    "the stall of a job's first save beside that of its second",
    "size steps tokens stage snapshots dir device ranks engines peers options",
    peers=("dcp-process", "dcp-thread"),
    defaults={"engines": ("pinned", "decoupled"), "snapshots": ("auto",), "tokens": 128},
    gpu_defaults=sized_for_gpu,
    check=check_snapshots,
    disk_factor=3,
)
