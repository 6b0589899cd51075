"""The bytes that a LoRA run's saves write, counted on the disk and not taken from the engine."""

from __future__ import annotations

import os
import time
from functools import partial
from pathlib import Path

from engines.bench.contenders.ours import copies, finish_background
from engines.bench.harness import devices
from engines.bench.harness.disk import remove
from engines.bench.harness.job import together
from engines.bench.harness.report import Column, Report, Row, counted, ratio, sized
from engines.bench.harness.rounds import each, shuffled
from engines.bench.harness.settings import Settings
from engines.bench.harness.trainer import Trainer, check_checkpoint
from engines.checkpointer.front import Checkpointer

_COLUMNS = [
    Column("first_data", "First save\nwrites", "MB"),
    Column("second_data", "Second save\nwrites", "MB"),
    Column("second_manifest", "and in its\nmanifest", "MB"),
    Column("first_durable", "First\ndurable", "s"),
    Column("second_durable", "Second\ndurable", "s"),
]


class _Entry:
    def __init__(self, settings: Settings, name: str) -> None:
        self.row = Row(name, "engine", options={"type": name, **settings.options_of(name, name)})
        self._folder = os.path.join(settings.disk, name)

    def measure(self, trainer: Trainer) -> None:
        folders: list[str] = []
        self.row.add(together(lambda: self._two_saves(trainer, folders))[0])
        for folder in folders:
            together(partial(remove, folder))

    def _two_saves(self, trainer: Trainer, folders: list[str]) -> dict[str, float]:
        values: dict[str, float] = {}
        seen: set[int] = set()
        with Checkpointer(self._folder, writer=self.row.options, incremental=True) as checkpointer:
            for step, which in enumerate(("first", "second"), 1):
                trainer.step()
                started = devices.clock(trainer.device)
                handle = checkpointer.save(step, trainer.state)
                handle.wait()
                values[f"{which}_durable"] = time.perf_counter() - started
                finish_background(checkpointer)
                folders += copies(checkpointer, handle)
                files = {path: path.stat() for path in Path(handle.path).iterdir()}
                new = {path: found.st_size for path, found in files.items() if found.st_ino not in seen}
                seen = {found.st_ino for found in files.values()}
                values[f"{which}_manifest"] = sum(
                    size for path, size in new.items() if path.suffix == ".json"
                )
                values[f"{which}_data"] = sum(new.values()) - values[f"{which}_manifest"]
            check_checkpoint(handle.path, trainer.pieces())
        return values


def lora_run(settings: Settings) -> Report:
    trainer = Trainer(settings, lora=True)
    entries = [_Entry(settings, name) for name in settings.engines]
    try:
        for number in range(1, settings.rounds + 1):
            measure = partial(_Entry.measure, trainer=trainer)
            each(f"round {number} of {settings.rounds}", measure, shuffled(entries, number))
    finally:
        trainer.close()
    title = (
        f"LoRA on a frozen bf16 GPT-2, {sized(trainer.trained_bytes)} of trainable state, incremental saves; "
        f"{counted(settings.ranks, 'rank')}; median of {counted(settings.rounds, 'round')}"
    )
    report = Report(
        "incremental", title, _COLUMNS, [e.row for e in entries], ("second_data", "second_durable")
    )
    for row in report.rows:
        row.values["trainable_bytes"] = trainer.trained_bytes
        written = ratio(row.get("second_data"), trainer.trained_bytes)
        report.at_most(f"{row.name}: second save's data / trainable state", written, 1.1)
    report.notes.append(
        "A file counts unless it is a hard link to the first save's. The manifest includes the piece tables. "
        "Each second save was loaded and compared."
    )
    return report
