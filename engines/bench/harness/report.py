"""A benchmark's results, as tables and as JSON."""

from __future__ import annotations

import os
import platform
import statistics
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from typing import Any, Literal

from rich import box
from rich.console import Console
from rich.table import Table

from engines.bench.harness import devices

_FORMATS: dict[str, Callable[[float], str]] = {
    "s": lambda value: f"{value:.4f}" if abs(value) < 0.1 else f"{value:.3f}",
    "ms": lambda value: f"{value * 1e3:.1f}",
    "MB": lambda value: f"{value / 1e6:,.1f}" if abs(value) < 1e7 else f"{value / 1e6:,.0f}",
    "GB/s": lambda value: f"{value / 1e9:.2f}",
    "x": lambda value: f"{value:.2f}",
    "%": lambda value: f"{value * 100:.1f}",
    "": lambda value: f"{value:,.0f}",
}


@dataclass
class Row:
    name: str
    kind: str
    values: dict[str, float] = field(default_factory=dict)
    """Seconds and bytes. Where there are samples, their median."""
    samples: dict[str, list[float]] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    def add(self, measured: dict[str, float]) -> None:
        for key, value in measured.items():
            self.samples.setdefault(key, []).append(value)
            self.values[key] = statistics.median(self.samples[key])

    def put(self, key: str, value: float | None) -> None:
        """A figure that is derived from others is left out if one of those is missing."""
        if value is not None:
            self.values[key] = value

    def get(self, key: str) -> float | None:
        """A row that failed has no figures: it may have been fast only because it was wrong."""
        return None if self.error else self.values.get(key)


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    unit: str


@dataclass(frozen=True)
class Target:
    measure: str
    value: float
    relation: Literal["at most", "at least"]
    bound: float
    unit: str

    @property
    def met(self) -> bool:
        return self.value <= self.bound if self.relation == "at most" else self.value >= self.bound


@dataclass
class Report:
    mode: str
    title: str
    columns: list[Column]
    rows: list[Row]
    plotted: tuple[str, ...] = ()
    targets: list[Target] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    device: str = "cpu"
    passed: bool = True
    """A suite clears this to make the exit status 1."""

    def ran_on(self, device: str) -> None:
        self.device = device
        if devices.simulated(device):
            self.title = f"SIMULATED GPU: {self.title}"
            self.notes.append(
                "The GPU is simulated. Results are checked, but no time or verdict means anything."
            )

    def get(self, name: str, key: str) -> float | None:
        return next((row.get(key) for row in self.rows if row.name == name), None)

    def at_most(self, measure: str, value: float | None, bound: float, unit: str = "x") -> None:
        """A target is left out if what it needs did not run."""
        if value is not None:
            self.targets.append(Target(measure, value, "at most", bound, unit))

    def at_least(self, measure: str, value: float | None, bound: float, unit: str = "x") -> None:
        if value is not None:
            self.targets.append(Target(measure, value, "at least", bound, unit))

    def as_json(self) -> dict[str, Any]:
        return {
            "mode": self.mode,
            "title": self.title,
            "machine": machine(self.device),
            "rows": [asdict(row) | ({"values": {}, "samples": {}} if row.error else {}) for row in self.rows],
            "targets": [asdict(target) | {"met": target.met} for target in self.targets],
            "notes": self.notes,
        }

    def show(self, *, targets: bool) -> None:
        # Wide enough for any table: a figure that is cut short is worse than a line that wraps.
        console = Console(width=200, markup=False, highlight=False, emoji=False, soft_wrap=True)
        console.print(self.title, style="bold")
        facts = machine(self.device)
        console.print(
            "On the {device}; {cores} cores, {memory_gb} GB, {system}, torch {torch}".format(**facts)
        )
        columns = [c for c in self.columns if any(row.get(c.key) is not None for row in self.rows)]
        table = _table("", *(f"{column.heading}\n{column.unit}" for column in columns))
        for row, following in zip(self.rows, [*self.rows[1:], None], strict=False):
            cells = ["failed"] if row.error else [shown(row.get(c.key), c.unit) for c in columns]
            table.add_row(row.name, *cells, end_section=following is not None and following.kind != row.kind)
        console.print("", table, "")
        if targets and self.targets:
            table = _table("Measure", "Measured", "Target", "")
            for target in self.targets:
                value, bound = (
                    f"{shown(v, target.unit)} {target.unit}" for v in (target.value, target.bound)
                )
                verdict = "met" if target.met else "MISSED"
                table.add_row(target.measure, value, f"{target.relation} {bound}", verdict)
            console.print(table, "")
        for note in self.notes:
            console.print(note)
        for row in self.rows:
            options = ", ".join(f"{key}={value}" for key, value in row.options.items() if key != "type")
            if row.error:
                console.print(f"{row.name} failed: {row.error}", style="red")
            elif options:
                console.print(f"{row.name}: {options}", style="dim")


def shown(value: float | None, unit: str) -> str:
    return "" if value is None else _FORMATS[unit](value)


def ratio(value: float | None, base: float | None) -> float | None:
    return None if value is None or base is None or base <= 0 else value / base


def least(rows: Iterable[Row], key: str) -> float | None:
    return min((value for row in rows if (value := row.get(key)) is not None), default=None)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def sized(nbytes: float) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.3g} MB"


def machine(device: str) -> dict[str, Any]:
    return {
        "device": devices.name(device),
        "simulated": devices.simulated(device),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(devices.host_memory() / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": version("torch"),
    }


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for heading in others:
        table.add_column(heading, justify="right")
    return table
