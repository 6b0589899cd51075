"""What a run was asked for."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from engines.errors import CheckpointError

GPT2_BYTES = 1_493_277_696
"""GPT-2 small in fp32, with Adam's two moments."""


class BenchError(CheckpointError):
    """The benchmark cannot run as asked, or a contender gave a wrong result."""


@dataclass
class Settings:
    """Most fields are the flags of the same name. A suite may have other defaults."""

    disk: str = ""
    """An empty folder on the disk that is measured."""
    ram: str = ""
    """An empty folder in memory, for engines with tiers."""
    device: str = "cpu"
    """Or `cuda`, for the GPU of each rank."""
    size: int = GPT2_BYTES
    tensors: int = 10_000
    ranks: int = 1
    rounds: int = 7
    memory: bool = True
    tuning: bool = True
    """Whether the warm-up looks for the peers' best options."""
    engines: Sequence[str] = ()
    peers: Sequence[str] = ()
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By contender. Those that were given with no name are under the empty one."""
    steps: int | None = None
    every: int = 1
    tokens: int = 512
    stage: int = 2
    snapshots: Sequence[str] = ()
    cache: Mapping[str, str] = field(default_factory=dict)
    """By engine, the option that is to hold a tenth of the state's size."""
    contenders: Sequence[str] | None = None
    layers: int = 6
    width: int = 768
    vocabulary: int = 8192
    worlds: Sequence[int] = (64, 512, 4096)
    latency: float = 0.02
    """In seconds."""
    rates: Sequence[int] = (100_000_000, 500_000_000, 0)
    """In bytes a second. 0 is the plain disk."""
    states: Sequence[str] = ("adam", "bf16")
    compressions: Sequence[str] = ("none", "zstd", "auto")
    seconds: int = 0
    share: float = 0.03
    """The engines' `max_overhead`."""
    rate: int = 100_000_000
    nodes: int = 2
    failures: int = 3
    throttle: int = 0
    store: str = ""
    endpoint: str = ""
    convert: str = ""
    only: str = ""

    def options_of(self, name: str, label: str) -> dict[str, Any]:
        """The options of a contender, with folders of its own in place of `{disk}` and `{ram}`."""

        def fill(value: Any) -> Any:
            if isinstance(value, str):
                for mark, folder in (("{disk}", self.disk), ("{ram}", self.ram)):
                    value = value.replace(mark, os.path.join(folder, f"{label}.tier"))
            return value

        return {key: fill(value) for key, value in self.options.get(name, {}).items()}
