"""The wall time that a real loop loses to saving, which a stall figure alone hides."""

from __future__ import annotations

import gc
import os
import statistics
import time
from functools import partial

from engines.bench.contenders.loop_savers import DcpSaver, EngineSaver, LoopSaver
from engines.bench.harness import devices, memory
from engines.bench.harness.job import gather, together
from engines.bench.harness.report import Column, Report, Row, counted, least, ratio, sized
from engines.bench.harness.rounds import each, noting_failure, old_objects_frozen, shuffled
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.trainer import Trainer
from engines.registry import load_engine

_BASELINE = "no saving"
_SPARE_MEMORY = 64e6
_DCP_THREADS = (2, 1)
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


class _Entry:
    def __init__(self, settings: Settings, name: str, snapshot: str | None, state_bytes: int) -> None:
        self.name, self.snapshot, self._settings = name, snapshot, settings
        kind = "engine" if name in settings.engines else "peer" if name in settings.peers else "limit"
        self.row = Row(f"{name} ({snapshot})" if snapshot else name, kind)
        self._given = settings.options_of(name, self.row.name)
        self.row.options = dict(self._given)
        self.cache = state_bytes // settings.ranks // 10 if name in settings.cache else None
        if self.cache is not None:
            self.row.options[settings.cache[name]] = self.cache
        self._saver = LoopSaver()

    def warm_up(self, trainer: Trainer) -> None:
        """Also checks that a save holds the values of its moment, though a step follows at once."""
        together(lambda: self._start(trainer))
        expected = {key: piece.to("cpu", copy=True) for key, piece in trainer.pieces().items()}

        def save_and_step() -> None:
            self._saver.save()
            trainer.step(self._saver.before_update)
            self._saver.finish()

        together(save_and_step)
        together(lambda: self._saver.check(expected))
        together(self._saver.clear)
        if self.row.kind == "peer" and "threads" not in self._given:
            times = []
            for threads in _DCP_THREADS:
                self.row.options["threads"] = threads
                times.append((self._loop(trainer, self._settings.steps)["step"], threads))
            self.row.options["threads"] = min(times)[1]

    def measure(self, trainer: Trainer) -> None:
        self.row.add(self._loop(trainer, self._settings.steps))

    def weigh(self, meter: memory.Meter) -> None:
        """With a new model, since a deferred save may leave memory there too."""
        trainer = Trainer(self._settings)
        try:
            meters: dict[str, memory.Meter | devices.GpuMeter] = {"memory": meter}
            if trainer.device == "cuda":
                meters["gpu_memory"] = devices.GpuMeter()
            for one in meters.values():
                one.restart()
            trainer.step()
            before = {key: one.peak() for key, one in meters.items()}
            together(lambda: self._start(trainer))
            self._loop(trainer, min(self._settings.steps, 2 * self._settings.every))
            for key, one in meters.items():
                self.row.values[key] = max(gather(max(0, one.peak() - before[key])))
        finally:
            self.close()
            trainer.close()

    def close(self) -> None:
        saver, self._saver = self._saver, LoopSaver()
        with noting_failure(self.row):
            together(saver.close)

    def _start(self, trainer: Trainer) -> None:
        folder, options = os.path.join(self._settings.disk, self.row.name), self.row.options
        if self.row.kind == "engine":
            self._saver = EngineSaver(
                trainer, folder, {"type": self.name, **options}, self.snapshot or "auto"
            )
        elif self.row.kind == "peer":
            if unknown := options.keys() - {"threads"}:
                raise BenchError(f"it has no option {min(unknown)}. It has: threads")
            self._saver = DcpSaver(
                trainer, folder, self.name, lambda: options.get("threads", _DCP_THREADS[0])
            )

    def _loop(self, trainer: Trainer, steps: int) -> dict[str, float]:
        saver = self._saver

        def loop() -> dict[str, float]:
            # The clock starts and stops just after a save, so it covers whole periods of a long run.
            # The first save meets an idle device, so its stall has no wait for earlier work in it.
            devices.clock(trainer.device)
            saver.save()
            started = devices.clock(trainer.device)
            for step in range(1, steps + 1):
                trainer.step(saver.before_update)
                if step % self._settings.every == 0:
                    saver.save()
            ended = devices.clock(trainer.device)
            times, stalls = {"step": (ended - started) / steps}, saver.finish()
            if stalls:
                # No step followed the last save, so its stall is not whole.
                times |= {"stall": stalls[0], "loop_stall": statistics.mean(stalls[1:-1] or stalls[:1])}
                times["tail"] = time.perf_counter() - ended
            return times

        gc.collect()
        ranks = together(loop)
        together(saver.clear)
        return {key: max(times[key] for times in ranks) for key in ranks[0]}


def lost_time(settings: Settings) -> Report:
    trainer = Trainer(settings)
    size = trainer.trained_bytes
    variants = [(name, snapshot) for name in settings.engines for snapshot in _snapshots(settings, name)]
    variants += [(name, None) for name in (*settings.peers, _BASELINE)]
    entries = [_Entry(settings, name, snapshot, size) for name, snapshot in variants]
    with old_objects_frozen():
        try:
            each("warm-up", partial(_Entry.warm_up, trainer=trainer), entries)
            for number in range(1, settings.rounds + 1):
                measure = partial(_Entry.measure, trainer=trainer)
                each(f"round {number} of {settings.rounds}", measure, shuffled(entries, number))
        finally:
            for entry in entries:
                entry.close()
            trainer.close()
        if settings.memory:
            with memory.metered() as meter:
                each("memory", partial(_Entry.weigh, meter=meter), entries[:-1])
    every = "step" if settings.every == 1 else f"{settings.every} steps"
    title = (
        f"GPT-2 at ZeRO stage {settings.stage} in bf16, {sized(size)} saved every "
        f"{every}; {counted(settings.ranks, 'rank')} of {settings.tokens} tokens; "
        f"median of {counted(settings.rounds, 'round')} of {counted(settings.steps, 'step')}"
    )
    return _report(title, entries, settings)


def _snapshots(settings: Settings, name: str) -> list[str | None]:
    engine = load_engine(name)
    if not engine.asynchronous:
        return [None]
    # Each row keeps its own staging memory throughout, so add-ons get one unless more are asked for.
    return [*(settings.snapshots or (_SNAPSHOTS if engine.__module__.startswith("engines.") else ["auto"]))]


def _report(title: str, entries: list[_Entry], settings: Settings) -> Report:
    rows = [entry.row for entry in entries]
    baseline, peers = rows[-1], [row for row in rows if row.kind == "peer"]
    for row in rows[:-1] if not baseline.error else ():
        # Round by round, so that the machine's drift cancels.
        for step, unsaved in zip(row.samples.get("step", ()), baseline.samples["step"], strict=False):
            row.add({"lost": (step - unsaved) * settings.every, "lost_share": step / unsaved - 1})
    for row in rows:
        if (value := ratio(row.get("lost"), least(peers, "lost"))) is not None:
            row.values["lost_ratio"] = value
    report = Report("train", title, _COLUMNS, rows, ("lost", "stall", "memory"))
    blocking = least([row for row in peers if row.name != "dcp-overlap"], "stall")
    for entry in entries:
        row = entry.row
        if entry.name in ("pinned", "decoupled") and entry.snapshot in ("auto", "lazy"):
            if settings.device == "cuda":
                _gpu_targets(report, row, blocking, settings.every)
            else:
                bound = 8 if entry.snapshot == "auto" else 20
                report.at_least(f"{row.name}: stall, DCP's / ours", ratio(blocking, row.get("stall")), bound)
            report.at_most(f"{row.name}: time lost / DCP's least", row.get("lost_ratio"), 1 / 3)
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
    return report


def _gpu_targets(report: Report, row: Row, blocking: float | None, every: int) -> None:
    stall, overlapped = row.get("stall"), report.get("dcp-overlap", "stall")
    report.at_most(f"{row.name}: stall / DCP's", ratio(stall, blocking), 0.1)
    report.at_most(f"{row.name}: stall / dcp-overlap's", ratio(stall, overlapped), 0.1)
    report.at_most(f"{row.name}: extra GPU memory", row.get("gpu_memory"), _SPARE_MEMORY, "MB")
    if every == 10:
        report.at_most(f"{row.name}: time lost with a save every 10 steps", row.get("lost_share"), 0.01, "%")
