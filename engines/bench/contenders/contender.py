"""The one adapter: a way to save and load, which every suite drives through the same calls."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch.distributed as dist

from engines.bench.harness.disk import evict, remove
from engines.bench.harness.settings import BenchError
from engines.bench.harness.states import State

Choices = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Setup:
    folder: str
    device: str
    checkpoint: Mapping[str, Any] = field(default_factory=dict)
    """Keys of an engine's `Checkpointer`. DCP follows `keep_last` and `storage_options` too."""
    rate: int = 0
    """The bytes a second that the disk is held to, for engines and `direct-io`. 0 is no limit."""


class Contender(ABC):
    """The `before_` and `after_` calls are never timed, and neither are `clear` and `close`."""

    kind: ClassVar[str] = "peer"
    save_choices: ClassVar[Choices] = {}
    load_choices: ClassVar[Choices] = {}
    """Options whose best value is found in the warm-up. The first value of each is used until then."""
    tries: ClassVar[int] = 1
    """How often the warm-up tries each value."""
    stores: ClassVar[bool] = True
    saves: ClassVar[bool] = True
    """Whether the time of its save is its own, and so is reported."""
    package: ClassVar[str] = ""
    """What it needs beyond our own dependencies, by the name that both pip and `import` take."""

    def __init__(self, setup: Setup, options: dict[str, Any]) -> None:
        self.setup, self.options, self.step = setup, options, 0

    @classmethod
    def with_defaults(cls, options: dict[str, Any]) -> dict[str, Any]:
        choices = {**cls.save_choices, **cls.load_choices}
        if unknown := options.keys() - choices.keys():
            raise BenchError(f"it has no option {min(unknown)}. It has: {', '.join(choices) or 'none'}")
        return {key: values[0] for key, values in choices.items()} | options

    @property
    def step_folder(self) -> str:
        return os.path.join(self.setup.folder, str(self.step))

    @property
    def rank_file(self) -> str:
        return os.path.join(self.step_folder, f"rank{dist.get_rank()}")

    def before_save(self, state: State) -> None:  # noqa: B027
        """Only a limit may prepare here. For others, preparing is part of the save."""

    def save(self, state: State) -> None:
        """Save as the next step. The tensors may be changed once this and `wait_staged` have returned."""
        self.step += 1
        self.write(state)

    @abstractmethod
    def write(self, state: State) -> None:
        """Save as `step`, or start to."""

    def wait_staged(self) -> None:  # noqa: B027
        """Return once the last save has read the tensors. A training loop calls it before each update."""

    def wait(self) -> None:  # noqa: B027
        """Return once the last save is durable."""

    def settle(self) -> None:
        """Return once nothing goes on in the background that would slow the next contender."""
        self.wait()

    def own_stalls(self) -> list[float]:
        """Each save's since `clear`, from a contender that waits where a training loop cannot time it."""
        return []

    def before_load(self) -> None:
        evict(self.setup.folder)

    @abstractmethod
    def load(self, state: State) -> None:
        """Fill the tensors from the last save."""

    def after_load(self, state: State) -> None:  # noqa: B027
        """A limit reads into a buffer of its own, and fills the tensors only here."""

    def clear(self) -> None:
        """Remove all saves."""
        for folder in Path(self.setup.folder).glob("*"):
            remove(str(folder))

    def close(self) -> None:  # noqa: B027
        """Give back memory and processes."""
