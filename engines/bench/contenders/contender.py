"""One way to save and load a workload."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch.distributed as dist

from engines.bench.harness.disk import evict, remove
from engines.bench.harness.settings import BenchError
from engines.bench.harness.states import Workload


class Contender(ABC):
    """A round calls `before_save`, `save`, `wait`, `before_load`, `load`, `check` and `clear`.

    Only `save`, `wait` and `load` are timed.
    """

    kind: ClassVar[str]
    save_choices: ClassVar[Mapping[str, Sequence[Any]]] = {}
    load_choices: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """Options whose best value is found in the warm-up. The first value of each is used until then."""
    tries: ClassVar[int] = 1
    """How often the warm-up tries each value."""
    stores: ClassVar[bool] = True

    def __init__(self, work: Workload, folder: str, options: dict[str, Any]) -> None:
        self.work, self.folder, self.step = work, folder, 0
        self.options = self.with_defaults(options)

    @classmethod
    def with_defaults(cls, options: dict[str, Any]) -> dict[str, Any]:
        choices = {**cls.save_choices, **cls.load_choices}
        if unknown := options.keys() - choices.keys():
            raise BenchError(f"it has no option {min(unknown)}. It has: {', '.join(choices) or 'none'}")
        return {key: values[0] for key, values in choices.items()} | options

    @property
    def step_folder(self) -> str:
        return os.path.join(self.folder, str(self.step))

    @property
    def rank_file(self) -> str:
        return os.path.join(self.step_folder, f"rank{dist.get_rank()}")

    def before_save(self) -> None:
        self.step += 1
        os.makedirs(self.folder, exist_ok=True)

    @abstractmethod
    def save(self) -> None:
        """Return as soon as the tensors may be changed."""

    def wait(self) -> None:  # noqa: B027
        """Return once the save is durable."""

    def before_load(self) -> None:
        self.work.blank_targets()
        evict(self.folder)

    @abstractmethod
    def load(self) -> None:
        """Fill the workload's targets."""

    def check(self) -> None:
        self.work.check()

    def clear(self) -> None:
        remove(self.step_folder)

    def close(self) -> None:  # noqa: B027
        """Give back memory and processes."""
