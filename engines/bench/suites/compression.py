"""Saves and loads with compression and without, beside raw I/O, on slow storage and on the plain disk."""

from __future__ import annotations

from pathlib import Path

import torch

from engines.bench.contenders.ours import Ours
from engines.bench.harness.report import Column, Report, counted, ratio, sized
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.states import Workload, gpt2_weights, gpt2_with_adam
from engines.bench.harness.suite import Suite
from engines.bench.suites.save_load import SaveLoad, compete
from engines.compression.registry import check_setting

_RAW = "direct-io"
_TIMES = {"durable": "durable", "load": "cold load"}
_STATES = {"adam": (gpt2_with_adam, torch.float32), "bf16": (gpt2_weights, torch.bfloat16)}
_BOUNDS = {"adam": 0.87, "bf16": 0.72}
_SLOWEST, _FASTEST = 100e6, 500e6
_AUTO_BOUND = 1.03
_COLUMNS = [
    Column("stored", "Stored", "%"),
    Column("stall", "Stall", "s"),
    Column("durable", "Durable", "s"),
    Column("load", "Cold\nload", "s"),
    Column("durable_ratio", "Durable\n/ raw I/O", "x"),
    Column("load_ratio", "Load\n/ raw I/O", "x"),
]


class _Compressed(SaveLoad):
    contender: Ours

    def round(self) -> dict[str, float]:
        times = super().round()
        files = Path(self.contender.handles[-1].path).iterdir()
        return times | {"stored": sum(file.stat().st_size for file in files) / self.work.nbytes}


def _label(state: str, rate: int, contender: str) -> str:
    return f"{contender} ({state}, {f'{rate / 1e6:g} MB/s' if rate else 'disk'})"


def _entries(settings: Settings, state: str, work: Workload, rate: int) -> list[SaveLoad]:
    entries: list[SaveLoad] = []
    for name in settings.engines:
        for compression in settings.compressions:
            label = _label(state, rate, f"{name} {compression}")
            entries.append(_Compressed(settings, name, work, label, rate=rate, compression=compression))
    entries += [
        SaveLoad(settings, name, work, _label(state, rate, name), rate=rate) for name in settings.peers
    ]
    return entries


def _check(settings: Settings) -> None:
    if not settings.states or not set(settings.states) <= _STATES.keys():
        raise BenchError(f"--states takes some of {', '.join(_STATES)}.")
    if not settings.compressions:
        raise BenchError("--compressions takes some of none, zstd, auto and the names of add-ons.")
    for compression in settings.compressions:
        check_setting(compression)


def _run(settings: Settings) -> Report:
    entries = []
    for state in settings.states:
        shapes, dtype = _STATES[state]
        work = Workload(shapes(settings.size), settings.device, dtype)
        entries += [entry for rate in settings.rates for entry in _entries(settings, state, work, rate)]
    title = (
        f"Compression of GPT-2's state, {sized(settings.size)}; median of {counted(settings.rounds, 'round')}"
    )
    report = Report("compress", title, _COLUMNS, compete(entries, settings), ("durable", "load", "stored"))
    for state in settings.states:
        for rate in settings.rates:
            _compare(report, settings, state, rate)
    report.notes += [
        "adam is fp32 weights with both moments, and bf16 is weights alone. Both have realistic values.",
        "A rate is simulated: each read and write of the real disk waits for its turn on a slower link.",
        "Durable includes fsync. Every load was compared with what was saved.",
    ]
    return report


def _compare(report: Report, settings: Settings, state: str, rate: int) -> None:
    rows = {row.name: row for row in report.rows}

    def get(contender: str, key: str) -> float | None:
        return report.get(_label(state, rate, contender), key)

    for name in settings.engines:
        for compression in settings.compressions:
            row = rows[_label(state, rate, f"{name} {compression}")]
            for key, measure in _TIMES.items():
                row.put(f"{key}_ratio", ratio(row.get(key), get(_RAW, key)))
                if compression != "none" and _SLOWEST <= rate <= _FASTEST:
                    report.at_most(
                        f"{row.name}: {measure} / raw I/O", row.get(f"{key}_ratio"), _BOUNDS[state]
                    )
        # Where compression pays, `auto` meets this with room to spare.
        against_none = ratio(get(f"{name} auto", "durable"), get(f"{name} none", "durable"))
        report.at_most(f"{_label(state, rate, f'{name} auto')}: durable / none's", against_none, _AUTO_BOUND)


COMPRESS = Suite(
    _run,
    "compression beside raw I/O, on slow storage and on the plain disk",
    "size rates states compressions dir device engines peers options tuning",
    peers=[_RAW],
    defaults={"size": 300_000_000, "engines": ("fast",)},
    check=_check,
    disk_factor=2,
)
