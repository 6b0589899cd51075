"""What a run was asked for."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from engines.errors import CheckpointError


class BenchError(CheckpointError):
    """The benchmark cannot run as asked, or a contender gave a wrong result."""


@dataclass(frozen=True)
class Settings:
    disk: str
    """An empty folder on the disk that is measured."""
    ram: str
    """An empty folder in memory, for engines with tiers."""
    device: str
    """`cpu`, or `cuda` for the GPU of each rank."""
    size: int
    tensors: int
    ranks: int
    rounds: int
    engines: list[str]
    peers: list[str]
    options: dict[str, dict[str, Any]]
    memory: bool
    steps: int
    every: int
    tokens: int
    stage: int
    snapshots: list[str]
    cache: dict[str, str]
    """By engine, the option that is to hold a tenth of the state's size."""
    throttle: int
    worlds: list[int]
    layers: int

    def options_of(self, name: str, label: str) -> dict[str, Any]:
        """The options of a contender, with folders of its own in place of `{disk}` and `{ram}`."""

        def fill(value: Any) -> Any:
            if isinstance(value, str):
                for mark, folder in (("{disk}", self.disk), ("{ram}", self.ram)):
                    value = value.replace(mark, os.path.join(folder, f"{label}.tier"))
            return value

        return {key: fill(value) for key, value in self.options.get(name, {}).items()}
