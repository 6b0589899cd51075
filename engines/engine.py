"""The interface between the core and an engine.

The core decides what each rank writes, and owns checksums, the commit and retention. An engine moves bytes
from a `Snapshot` to the sinks of a `Transaction`, and decides how, when and from which thread or process.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from engines.commit.replica import Replica
    from engines.commit.spec import Commit
    from engines.commit.ticket import Ticket
    from engines.config import CheckpointConfig
    from engines.staging.snapshot import Snapshot

API_VERSION = 1


class EngineOptions(BaseModel):
    """The keys beside `type` under `checkpoint.writer`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_default=True, use_attribute_docstrings=True
    )


@dataclass(frozen=True)
class Tier:
    """A folder that saves commit to first, and that loads prefer to `checkpoint.directory`."""

    path: str
    keep_last: int
    replicas: int = 0
    """To how many other nodes' tiers the core copies each node's part of a save, in the background."""


class Engine(ABC):
    """The base of all engines. An engine moves a snapshot's bytes to storage; the core does the rest."""

    api_version: ClassVar[int]
    """The `API_VERSION` that the engine was written for, as a literal."""
    Options: ClassVar[type[EngineOptions]] = EngineOptions
    asynchronous: ClassVar[bool] = False
    """If set, `save()` returns once the engine has read the snapshot, and not at the commit."""
    max_in_flight: int = 1
    """How many calls of `write` may run at once. They commit in order."""

    def __init__(self, options: Any, config: CheckpointConfig) -> None:
        """An error here means that the engine cannot start, and brings in `checkpoint.fallback`."""
        self.options, self.config = options, config

    @abstractmethod
    def write(self, snapshot: Snapshot, ticket: Ticket) -> Commit:
        """Write this rank's files within `ticket.begin()`, and return what its `commit()` does.

        This runs on a thread of the core's. An error fails the save on every rank.
        """

    def prepare(self, snapshot: Snapshot) -> None:  # noqa: B027
        """Set up for snapshots of this size, so that the first save is fast. It must not read this one."""

    def tier(self) -> Tier | None:
        """A folder to put before `checkpoint.directory`. Tickets are then for it, and have a `replica`."""
        return None

    def propose(self) -> Any:
        """Called on each rank in `save()`. The JSON value goes to `decide`."""
        return None

    def decide(self, proposals: list[Any]) -> Any:
        """Called on rank 0 in `save()`. Every rank finds the JSON value in `ticket.agreed`."""
        return None

    def ended(self, replica: Replica | None) -> None:  # noqa: B027
        """Called when a save has ended, with its replica if every node's tier has committed it.

        Also called after `resume()`, for a save that an earlier job left only in the tier. Do not block.
        """

    def flush(self) -> None:  # noqa: B027
        """Finish any work that outlasts `write`, and raise its errors. Called at close and at exit."""

    def close(self) -> None:  # noqa: B027
        """Give back threads, processes and memory. No `write` is running, unless one has got stuck."""
