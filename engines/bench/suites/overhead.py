"""What `save()` costs when it copies nothing, beside the `state_dict()` calls that any save has to make."""

from __future__ import annotations

import statistics
import time

import torch
from torch import nn

from engines.bench.contenders.entrant import ContenderEntrant
from engines.bench.contenders.ours import Ours
from engines.bench.harness import devices
from engines.bench.harness.job import together
from engines.bench.harness.report import Column, Report, counted
from engines.bench.harness.rounds import run_rounds
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.states import State, check_equal
from engines.bench.harness.suite import Suite
from engines.registry import load_engine

_WIDTH = 16
_TENSORS_A_LAYER = 8
"""A weight and a bias, each with two moments and a step count."""
_SAVES = 3
_BOUND = 3
_COLUMNS = [
    Column("save", "save()", "ms"),
    Column("state_dict", "state_dict()\ncalls", "ms"),
    Column("ratio", "Ratio", "x"),
]


class _Layers:
    """Small linear layers and their AdamW."""

    def __init__(self, tensors: int, device: str) -> None:
        layers = max(1, tensors // _TENSORS_A_LAYER)
        self.tensors = layers * _TENSORS_A_LAYER
        self.model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH, device=device) for _ in range(layers)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.state = State({}, {}, {"model": self.model, "optimizer": self.optimizer})
        for parameter in self.model.parameters():
            parameter.grad = torch.randn_like(parameter)

    def copies(self) -> dict[str, torch.Tensor]:
        return {
            f"{name}.{key}": tensor.detach().clone()
            for name, parameter in self.model.named_parameters()
            for key, tensor in {"value": parameter, **self.optimizer.state[parameter]}.items()
        }


class _LazySaves(ContenderEntrant):
    contender: Ours

    def __init__(self, settings: Settings, name: str, tensors: int) -> None:
        self._layers = _Layers(tensors, settings.device)
        super().__init__(settings, name, f"{name} ({self._layers.tensors:,} tensors)", snapshot="lazy")

    def warm_up(self) -> None:
        """Also checks that a steady save holds the values of its moment, though a step follows at once."""
        self.open()
        together(self._save)
        together(self._check)
        together(self.contender.clear)

    def measure(self) -> dict[str, float]:
        saves = [together(self._save)[0] for _ in range(_SAVES)]
        together(self.contender.clear)
        save, state_dict = map(statistics.median, zip(*saves, strict=True))
        return {"save": save, "state_dict": state_dict, "ratio": save / state_dict}

    def _save(self) -> tuple[float, float]:
        """Both timings follow a step, as in a loop, so neither finds the caches warmed by the other."""
        layers, device = self._layers, self.setup.device
        layers.optimizer.step()
        started = devices.clock(device)
        dicts = layers.model.state_dict(), layers.optimizer.state_dict()
        state_dict = time.perf_counter() - started
        del dicts
        layers.optimizer.step()
        started = devices.clock(device)
        self.contender.save(layers.state)
        save = time.perf_counter() - started
        self.contender.settle()
        return save, state_dict

    def _check(self) -> None:
        layers = self._layers
        layers.optimizer.step()
        expected = layers.copies()
        self.contender.save(layers.state)
        layers.optimizer.step()
        self.contender.settle()
        self.contender.load(layers.state)
        check_equal(expected, layers.copies())


def _run(settings: Settings) -> Report:
    if blocking := [name for name in settings.engines if not load_engine(name).asynchronous]:
        raise BenchError(f"--overhead is for asynchronous engines, and {blocking[0]} writes inside save().")
    counts = settings.tensors, 10 * settings.tensors
    rows = run_rounds([_LazySaves(settings, name, n) for n in counts for name in settings.engines], settings)
    title = f"A steady save() with snapshot: lazy; median of {counted(settings.rounds, 'round')}"
    report = Report("overhead", title, _COLUMNS, rows, ("save", "ratio"))
    for row in rows:
        report.at_most(f"{row.name}: save() / the state_dict() calls", row.get("ratio"), _BOUND)
    report.notes.append(
        "The state is linear layers with AdamW. One save of each row was loaded and compared."
    )
    return report


OVERHEAD = Suite(
    _run,
    "the time of a lazy save() beside that of the state_dict() calls",
    "tensors dir device engines options",
    defaults={"tensors": 1200, "engines": ("pinned", "decoupled")},
)
