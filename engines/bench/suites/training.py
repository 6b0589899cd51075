"""The wall time that a real loop loses to saving, which a stall figure alone hides."""

from __future__ import annotations

import contextlib
import statistics
import time

import torch

from engines.bench.contenders.contender import Contender
from engines.bench.contenders.entrant import ContenderEntrant
from engines.bench.contenders.ours import Ours
from engines.bench.harness import devices
from engines.bench.harness.job import together, worst
from engines.bench.harness.meters import Meters
from engines.bench.harness.report import Column, Report, Row, counted, least, ratio, sized
from engines.bench.harness.rounds import Entrant, run_rounds
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.states import (
    State,
    check_equal,
)
from engines.bench.harness.suite import COMPETING, Suite
from engines.bench.harness.trainer import Pieces, Trainer, by_name, check_checkpoint, sized_for_gpu
from engines.registry import load_engine

_BASELINE = "no saving"
_SPARE_MEMORY = 64e6
_KEPT = 2
_DCP_CHOICES = {"threads": (2, 1)}
_SNAPSHOTS = ("auto", "lazy", "eager")
_COLUMNS = [
    Column("step", "Step", "s"),
    Column("lost", "Lost\na save", "s"),
    Column("lost_share", "Lost", "%"),
    Column("lost_ratio", "Lost\nvs DCP", "x"),
    Column("stall", "Stall\nwhen idle", "s"),
    Column("loop_stall", "Stall\nin the loop", "s"),
    Column("tail", "Wait at\nthe end", "s"),
    Column("memory", "Extra\nmemory", "MB"),
    Column("gpu_memory", "Extra GPU\nmemory", "MB"),
]


class _NoSaving(Entrant):
    def __init__(self, trainer: Trainer, steps: int) -> None:
        super().__init__(Row(_BASELINE, "limit"))
        self._trainer, self._steps = trainer, steps

    def measure(self) -> dict[str, float]:
        def loop() -> dict[str, float]:
            started = devices.clock(self._trainer.device)
            for _ in range(self._steps):
                self._trainer.step()
            return {"step": (devices.clock(self._trainer.device) - started) / self._steps}

        return worst(together(loop))


class _Saving(ContenderEntrant):
    def __init__(self, settings: Settings, name: str, snapshot: str | None, trainer: Trainer) -> None:
        label = f"{name} ({snapshot})" if snapshot else name
        super().__init__(settings, name, label, snapshot=snapshot or "auto", keep_last=_KEPT)
        self.snapshot, self._trainer = snapshot, trainer
        self.cache = trainer.trained_bytes // settings.ranks // 10 if name in settings.cache else None
        if self.cache is not None:
            self.row.options[settings.cache[name]] = self.cache

    def warm_up(self) -> None:
        """Also checks that a save holds the values of its moment, though a step follows at once."""
        self.open()
        expected = {key: piece.to("cpu", copy=True) for key, piece in self._trainer.pieces().items()}
        together(self._save_and_step)
        together(lambda: self._check(expected))
        together(self.contender.clear)
        if self.row.kind == "peer":
            self.tune(_DCP_CHOICES, lambda: self.measure()["step"])

    def measure(self) -> dict[str, float]:
        return self._loop(self._trainer, _steps(self.settings))

    def weigh(self, meters: Meters) -> dict[str, float]:
        """With a new model, since a deferred save may leave memory there too."""
        trainer = self.opened.enter_context(contextlib.closing(Trainer(self.settings)))
        meters.restart()
        trainer.step()
        before = meters.peak()
        self.open()
        self._loop(trainer, min(_steps(self.settings), 2 * self.settings.every))
        return meters.peak_above(before)

    def _save_and_step(self) -> None:
        self.contender.save(self._trainer.state)
        self._trainer.step(self.contender.wait_staged)
        self.contender.settle()

    def _check(self, expected: Pieces) -> None:
        contender = self.contender
        if isinstance(contender, Ours):
            check_checkpoint(contender.handles[-1].path, expected)
        else:
            loaded = {name: torch.zeros_like(piece) for name, piece in by_name(expected).items()}
            contender.load(State(loaded, loaded, {}))
            check_equal(by_name(expected), loaded)

    def _loop(self, trainer: Trainer, steps: int) -> dict[str, float]:
        times = worst(
            together(lambda: _train(trainer, self.contender, steps=steps, every=self.settings.every))
        )
        together(self.contender.clear)
        return times


def _train(trainer: Trainer, contender: Contender, *, steps: int, every: int) -> dict[str, float]:
    """The clock starts and stops just after a save, so it covers whole periods of a long run."""
    state, timed = trainer.state, list[float]()

    def save() -> None:
        started = time.perf_counter()
        contender.save(state)
        timed.append(time.perf_counter() - started)

    def before_update() -> None:
        started = time.perf_counter()
        contender.wait_staged()
        timed[-1] += time.perf_counter() - started

    # The first save meets an idle device, so its stall has no wait for earlier work in it.
    devices.clock(trainer.device)
    save()
    started = devices.clock(trainer.device)
    for step in range(1, steps + 1):
        trainer.step(before_update)
        if step % every == 0:
            save()
    ended = devices.clock(trainer.device)
    contender.settle()
    # No step followed the last save, so its stall is not whole.
    first, *later, _ = contender.own_stalls() or timed
    return {
        "step": (ended - started) / steps,
        "stall": first,
        "loop_stall": statistics.mean(later or [first]),
        "tail": time.perf_counter() - ended,
    }


def _steps(settings: Settings) -> int:
    return settings.steps or max(1, 3 // settings.every) * settings.every


def _check(settings: Settings) -> None:
    if _steps(settings) % settings.every:
        raise BenchError(f"--steps must be a multiple of --every, which is {settings.every}.")
    check_snapshots(settings)


def check_snapshots(settings: Settings) -> None:
    if unknown := [kind for kind in settings.snapshots if kind not in _SNAPSHOTS]:
        raise BenchError(f"--snapshots: {unknown[0]} is not one of {', '.join(_SNAPSHOTS)}.")


def _run(settings: Settings) -> Report:
    with contextlib.closing(Trainer(settings)) as trainer:
        entries = [_Saving(settings, name, snapshot, trainer) for name, snapshot in variants(settings)]
        rows = run_rounds([*entries, _NoSaving(trainer, _steps(settings))], settings)
    every = "step" if settings.every == 1 else f"{settings.every} steps"
    title = (
        f"GPT-2 at ZeRO stage {settings.stage} in bf16, {sized(trainer.trained_bytes)} saved every "
        f"{every}; {counted(settings.ranks, 'rank')} of {settings.tokens} tokens; "
        f"median of {counted(settings.rounds, 'round')} of {counted(_steps(settings), 'step')}"
    )
    report = Report("train", title, _COLUMNS, rows, ("lost", "stall", "memory"))
    _compare(report, entries, settings)
    return report


def variants(settings: Settings) -> list[tuple[str, str | None]]:
    """Each contender's name, with each snapshot mode that it is to run in."""
    ours = [(name, snapshot) for name in settings.engines for snapshot in _snapshots(settings, name)]
    return ours + [(name, None) for name in settings.peers]


def _snapshots(settings: Settings, name: str) -> list[str | None]:
    engine = load_engine(name)
    if not engine.asynchronous:
        return [None]
    # Each row keeps its own staging memory throughout, so add-ons get one unless more are asked for.
    return [*(settings.snapshots or (_SNAPSHOTS if engine.__module__.startswith("engines.") else ["auto"]))]


def _compare(report: Report, entries: list[_Saving], settings: Settings) -> None:
    *rows, baseline = report.rows
    peers = [row for row in rows if row.kind == "peer"]
    unsaved_steps = [] if baseline.error else baseline.samples["step"]
    for row in rows:
        # Round by round, so that the machine's drift cancels.
        for step, unsaved in zip(row.samples.get("step", ()), unsaved_steps, strict=False):
            row.add({"lost": (step - unsaved) * settings.every, "lost_share": step / unsaved - 1})
    for row in rows:
        row.put("lost_ratio", ratio(row.get("lost"), least(peers, "lost")))
    blocking = least([row for row in peers if row.name != "dcp-overlap"], "stall")
    for entry in entries:
        row = entry.row
        if entry.name in ("pinned", "decoupled") and entry.snapshot in ("auto", "lazy"):
            if settings.device == "cuda":
                _gpu_targets(report, row, blocking, settings.every)
            else:
                bound = 10 if entry.snapshot == "auto" else 30
                report.at_least(f"{row.name}: stall, DCP's / ours", ratio(blocking, row.get("stall")), bound)
            report.at_most(f"{row.name}: time lost / DCP's least", row.get("lost_ratio"), 0.25)
        if entry.cache is not None:
            report.at_most(f"{row.name}: extra memory", row.get("memory"), entry.cache + _SPARE_MEMORY, "MB")
            report.at_most(
                f"{row.name}: time lost / fast's", ratio(row.get("lost"), report.get("fast", "lost")), 1
            )
    report.notes += [
        "A stall is the time in save() and any wait in the next step(). In the loop it includes waiting "
        "for the save before.",
        "Stalls are compared with DCP's when it copies inside async_save, which dcp-overlap does not.",
        "Everyone keeps two checkpoints. Each one's first save was loaded and compared.",
    ]
    if settings.device == "cuda":
        report.notes.append("In the loop, a save that blocks also waits for the kernels queued before it.")


def _gpu_targets(report: Report, row: Row, blocking: float | None, every: int) -> None:
    stall, overlapped = row.get("stall"), report.get("dcp-overlap", "stall")
    report.at_most(f"{row.name}: stall / DCP's", ratio(stall, blocking), 0.1)
    report.at_most(f"{row.name}: stall / dcp-overlap's", ratio(stall, overlapped), 0.1)
    report.at_most(f"{row.name}: extra GPU memory", row.get("gpu_memory"), _SPARE_MEMORY, "MB")
    if every == 10:
        report.at_most(f"{row.name}: time lost with a save every 10 steps", row.get("lost_share"), 0.01, "%")


TRAIN = Suite(
    _run,
    "the time that a ZeRO training loop loses to saving; on a GPU, --size follows its memory",
    f"size steps every tokens stage snapshots cache {COMPETING}",
    peers=("dcp-process", "dcp-thread", "dcp-overlap"),
    gpu_defaults=lambda: sized_for_gpu() | {"every": 10, "rounds": 3},
    check=_check,
    disk_factor=6,
)
