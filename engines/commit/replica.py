"""What an engine with a tier is given to persist a save with. `engines.tiers` does the copying."""

from __future__ import annotations

from abc import ABC, abstractmethod

from engines.catalog.divergence import judge_all
from engines.format.manifest import Summary
from engines.runtime.control import Control


class Replica(ABC):
    """This rank's share in persisting one save. Either every rank starts it, or every rank skips it."""

    def __init__(
        self, summary: Summary, *, rank: int, path: str, look_seconds: float, inherited: bool
    ) -> None:
        self.id, self.step, self.metrics = summary.id, summary.step or 0, summary.metrics
        self.rank, self.path, self.inherited = rank, path, inherited
        """An inherited save is an earlier job's, which `resume()` found in the tier alone."""
        self.look_seconds = look_seconds
        """How often to call `begun_elsewhere()`, so that all ranks together do not swamp the storage."""
        self.persisted = self.started = False
        self._summary = summary

    def diverged_since(self, earlier: Replica) -> bool:
        """Whether this save is less finite than that one, which the tier then keeps beside it."""
        return self.step != earlier.step and any(judge_all([earlier._summary, self._summary])[1])

    @abstractmethod
    def begun_elsewhere(self) -> bool:
        """Whether another rank has started, and so waits for this one."""

    @abstractmethod
    def start(self, *, threads: int = 4, after: Replica | None = None, incremental: bool = False) -> None:
        """Copy in the background, verified. It commits once `after` has ended, and may link its files."""

    @abstractmethod
    def skip(self) -> None:
        """Rule the copy out, unless it has started."""

    @abstractmethod
    def done(self) -> bool:
        """Whether it is persisted, skipped or failed."""

    @abstractmethod
    def join(self, control: Control | None = None) -> None:
        """Block until `done()`. The core raises a failure. A save that waits here passes its `control`."""

    @abstractmethod
    def clear_tier(self) -> None:
        """Once this is persisted: remove it and all older saves from the tier."""
