"""How a benchmark describes itself to the command line."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from engines.bench.harness.report import Report
from engines.bench.harness.settings import Settings

COMPETING = "dir device ranks engines peers options memory tuning"
"""The flags of every suite that compares the engines with their peers."""


@dataclass(frozen=True)
class Suite:
    run: Callable[[Settings], Report]
    """Called on every rank."""
    summary: str
    """What it measures, for `--help`."""
    flags: str
    """The fields of `Settings` that the user may set, beside `rounds`. With `dir` it gets scratch folders."""
    peers: Sequence[str] = ()
    """All that it can run."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Where these name no engines or no peers, all take part."""
    gpu_defaults: Callable[[], Mapping[str, Any]] = dict
    check: Callable[[Settings], None] = lambda settings: None
    """Refuses bad input before any rank starts."""
    disk_factor: int = 0
    """The free space that it needs, in multiples of `size`."""
    repeats: bool = True
    """Whether it runs in rounds."""
    default_engines: Callable[[str], bool] = lambda name: True
    """Which of the installed engines take part where none is named."""

    def takes(self, flag: str) -> bool:
        if flag == "rounds":
            return self.repeats
        return flag in ("json", "plot", "targets", *self.flags.split())
