"""The bytes that a LoRA run's saves write, counted on the disk and not taken from the engine."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from engines.bench.contenders.entrant import ContenderEntrant
from engines.bench.contenders.ours import Ours
from engines.bench.harness import devices
from engines.bench.harness.job import together
from engines.bench.harness.report import Column, Report, counted, ratio, sized
from engines.bench.harness.rounds import run_rounds
from engines.bench.harness.settings import Settings
from engines.bench.harness.suite import Suite
from engines.bench.harness.trainer import Trainer, check_checkpoint

_COLUMNS = [
    Column("first_data", "First save\nwrites", "MB"),
    Column("second_data", "Second save\nwrites", "MB"),
    Column("second_manifest", "and in its\nmanifest", "MB"),
    Column("first_durable", "First\ndurable", "s"),
    Column("second_durable", "Second\ndurable", "s"),
]


class _TwoSaves(ContenderEntrant):
    contender: Ours

    def __init__(self, settings: Settings, name: str, trainer: Trainer) -> None:
        super().__init__(settings, name, name, incremental=True)
        self._trainer = trainer
        self.row.values["trainable_bytes"] = trainer.trained_bytes

    def measure(self) -> dict[str, float]:
        with contextlib.closing(self):
            self.open()
            values = together(self._save_twice)[0]
            together(self.contender.clear)
        return values

    def _save_twice(self) -> dict[str, float]:
        values: dict[str, float] = {}
        state, seen = self._trainer.state, set[int]()
        for which in ("first", "second"):
            self._trainer.step()
            started = devices.clock(self.setup.device)
            self.contender.save(state)
            self.contender.wait()
            values[f"{which}_durable"] = time.perf_counter() - started
            self.contender.settle()
            folder = self.contender.handles[-1].path
            files = {path: path.stat() for path in Path(folder).iterdir()}
            new = {path: found.st_size for path, found in files.items() if found.st_ino not in seen}
            seen = {found.st_ino for found in files.values()}
            values[f"{which}_manifest"] = sum(size for path, size in new.items() if path.suffix == ".json")
            values[f"{which}_data"] = sum(new.values()) - values[f"{which}_manifest"]
        check_checkpoint(folder, self._trainer.pieces())
        return values


def _run(settings: Settings) -> Report:
    with contextlib.closing(Trainer(settings, lora=True)) as trainer:
        rows = run_rounds([_TwoSaves(settings, name, trainer) for name in settings.engines], settings)
    title = (
        f"LoRA on a frozen bf16 GPT-2, {sized(trainer.trained_bytes)} of trainable state, incremental saves; "
        f"{counted(settings.ranks, 'rank')}; median of {counted(settings.rounds, 'round')}"
    )
    report = Report("incremental", title, _COLUMNS, rows, ("second_data", "second_durable"))
    for row in rows:
        written = ratio(row.get("second_data"), trainer.trained_bytes)
        report.at_most(f"{row.name}: second save's data / trainable state", written, 1.1)
    report.notes.append(
        "A file counts unless it is a hard link to the first save's. The manifest includes the piece tables. "
        "Each second save was loaded and compared."
    )
    return report


INCREMENTAL = Suite(
    _run,
    "the bytes that a LoRA run's later saves write",
    "size dir device ranks engines options",
    defaults={"rounds": 3},
    disk_factor=2,
)
