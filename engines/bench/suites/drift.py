"""What the check for drift between ranks adds to a steady save."""

from __future__ import annotations

import statistics
import time
from typing import Any

import torch
from torch import nn

from engines.bench.harness.report import Column, Report, Row, counted
from engines.bench.harness.rounds import Entrant, run_rounds
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.suite import Suite
from engines.ranks.team import team_of
from engines.runtime.gc_pause import gc_paused
from engines.saving.planner import Findings, Planner
from engines.state.capture import Capture
from engines.state.recurring import Memo

_SAVES = 9
_ELEMENTS = 1 << 15
_COLUMNS = [Column("check", "The check", "s"), Column("rest", "Capture and plan", "s")]


class _Saves(Entrant):
    def __init__(self, row: Row, state: dict[str, Any]) -> None:
        super().__init__(row)
        self._state, self._team, self._memo = state, team_of(600), Memo()
        self._planner = Planner(self._team, domain=str(self._team.rank), incremental=False, defers=False)

    def warm_up(self) -> None:
        self._save()

    def measure(self) -> dict[str, float]:
        saves = [self._save() for _ in range(_SAVES)]
        if any(found.replan for found, _ in saves):
            raise BenchError("The planner did not keep its plan for an unchanged state.")
        return {key: statistics.median(times[key] for _, times in saves) for key in ("check", "rest")}

    def _save(self) -> tuple[Findings, dict[str, float]]:
        planner = self._planner
        with torch.no_grad():  # As a training step would, this leaves none of the samples in a cache.
            for parameter in self._state["model"].parameters():
                parameter.add_(1)
        with gc_paused():
            started = time.thread_time()
            capture = Capture(self._state, memo=self._memo)
            held, captured = planner.survey(capture), time.thread_time()
            report, checked = planner.check(capture, held), time.thread_time()
            found, agreed = self._team.agree("save", report, planner.judge, Findings), time.thread_time()
            planner.plan(capture, found, notes={}, omitted=[])
        return found, {"check": checked - captured, "rest": captured - started + time.thread_time() - agreed}


def _state(parameters: int, device: str, *, adam: bool) -> dict[str, Any]:
    model = nn.ParameterList(torch.randn(_ELEMENTS, device=device) for _ in range(parameters))
    if not adam:
        return {"model": model}
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def _run(settings: Settings) -> Report:
    count, device = settings.tensors, settings.device
    rows = run_rounds(
        [
            _Saves(Row("Weights", "state"), _state(count, device, adam=False)),
            _Saves(Row("Weights and Adam", "state"), _state(max(count // 4, 1), device, adam=True)),
        ],
        settings,
    )
    title = (
        f"CPU time of a steady save of {counted(count, 'replicated tensor')}, before any is copied; "
        f"median of {counted(settings.rounds, 'round')}"
    )
    report = Report("drift", title, _COLUMNS, rows, ("check", "rest"))
    report.ran_on(device)
    for row in rows:
        report.at_most(f"{row.name}: the check", row.get("check"), 0.002 * count / 1200, "s")
    report.notes.append("Times are rank 0's. The digests travel in the exchange that every save has.")
    return report


DRIFT = Suite(
    _run, "the check for drift between ranks", "tensors device ranks", defaults={"tensors": 1200, "ranks": 2}
)
