"""An entry that saves a workload, loads it cold and checks it."""

from __future__ import annotations

import time
from typing import Any

from engines.bench.contenders.entrant import ContenderEntrant
from engines.bench.harness import devices
from engines.bench.harness.job import together, worst
from engines.bench.harness.meters import Meters
from engines.bench.harness.report import Row
from engines.bench.harness.rounds import run_rounds
from engines.bench.harness.settings import Settings
from engines.bench.harness.states import Workload


class SaveLoad(ContenderEntrant):
    def __init__(self, settings: Settings, name: str, work: Workload, label: str, **setup: Any) -> None:
        super().__init__(settings, name, label, snapshot="eager", **setup)
        self.work = work
        self.row.values = {"bytes": work.nbytes, "tensors": len(work.saved.shares)}

    def warm_up(self) -> None:
        """The first save is kept apart. Then each option that was not given gets its fastest value."""
        self.open()
        self.row.values |= {f"first_{key}": value for key, value in self.round().items()}
        contender = self.contender

        def save_again() -> float:
            together(contender.clear)
            return self._save()["durable" if contender.stores else "stall"]

        if self.tune(contender.save_choices, save_again):
            save_again()  # What is loaded next must have been saved with the chosen values.
        self.tune(contender.load_choices, self._load)
        if self.row.kind == "engine":
            save_again()  # An engine may settle on its settings only in its second save.
            together(contender.settle)
        together(contender.clear)

    def measure(self) -> dict[str, float]:
        times = self.round()
        together(self.contender.clear)
        return times

    def weigh(self, meters: Meters) -> dict[str, float]:
        before = meters.restart()
        self.open()
        self._save()
        together(self.contender.clear)
        self._save()
        saving = meters.peak_above(before, "save_")
        together(self._before_load)
        before = meters.restart()
        together(lambda: self.contender.load(self.work.loaded))
        loading = meters.peak_above(before, "load_")
        together(self._check)
        together(self.contender.clear)
        return saving | loading if self.contender.saves else loading

    def round(self) -> dict[str, float]:
        """One save and its load."""
        times, seconds = self._save(), self._load()
        together(self._check)
        if not self.contender.stores:
            return {"stall": times["stall"]}
        return times | {"load": seconds} if self.contender.saves else {"load": seconds}

    def _save(self) -> dict[str, float]:
        def save() -> dict[str, float]:
            started = devices.clock(self.setup.device)
            self.contender.save(self.work.saved)
            stall = devices.clock(self.setup.device) - started
            self.contender.wait()
            return {"stall": stall, "durable": time.perf_counter() - started}

        together(lambda: self.contender.before_save(self.work.saved))
        return worst(together(save))

    def _load(self) -> float:
        def load() -> float:
            started = devices.clock(self.setup.device)
            self.contender.load(self.work.loaded)
            return devices.clock(self.setup.device) - started

        together(self._before_load)
        return max(together(load))

    def _before_load(self) -> None:
        self.contender.settle()
        self.work.blank()
        self.contender.before_load()

    def _check(self) -> None:
        self.contender.after_load(self.work.loaded)
        self.work.check()


def compete(entries: list[SaveLoad], settings: Settings) -> list[Row]:
    def advance() -> None:
        for work in dict.fromkeys(entry.work for entry in entries):
            work.advance()

    return run_rounds(entries, settings, before_round=advance)
