"""All that one rank's writer needs to know to carry a save through to its commit."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from engines.catalog.liveness import Identity
from engines.catalog.retention import Retention
from engines.commit.board import Board
from engines.commit.lifeline import Lifeline
from engines.format.manifest import Part, Summary
from engines.format.table import FileSpec
from engines.runtime.control import Control
from engines.storage.location import Location


@dataclass(frozen=True)
class FolderGroup:
    """The ranks that see one and the same folder at a location. The lowest commits for them."""

    directory: Location
    coordinator: int
    size: int
    peers: Mapping[int, Identity]
    """The trainers that this rank watches: the others for the coordinator, the coordinator for the others."""
    shared_by_all: bool
    """Whether these are all of the job's ranks."""
    job: str | None
    """The name on the directory's lease. Without a lease, `directory` is the checkpoint's own folder."""
    retention: Retention = field(default_factory=Retention)
    lifelines: Mapping[int, Lifeline] = field(default_factory=dict)
    """Of those peers that are on other machines, as far as this rank can reach them."""


@dataclass(frozen=True)
class Commit:
    """Proof that a save committed, from `Transaction.commit`."""

    id: str
    folder_name: str
    part: Part
    bytes_written: int


@dataclass
class SaveSpec:
    """What a `Transaction` goes by. Engines get it as a `Ticket`."""

    id: str
    rank: int
    site: FolderGroup
    folder_name: str
    files: Sequence[FileSpec]
    per_rank: bytes
    summary: Summary
    body: bytes
    """The rest of the manifest. Only coordinators have it."""
    timeout: float
    unsound: frozenset[str] = frozenset()
    """Saves that must not count as kept: damaged ones, and those that not every node has."""
    base: Commit | None = None
    """For an incremental save, the earlier one whose unchanged files it may link."""
    control: Control = field(default_factory=Control)
    await_turn: Callable[[], None] | None = None
    """With several saves in flight, blocks until the one before has ended."""
    spare: Collection[str] = ()
    """Ids of saves that this one's retention must leave, such as one being copied. They count as kept."""
    replicated: Collection[str] = ()
    """The core's own `spare`: the last save that has replicas, and those that are getting them."""
    board: Board = field(default_factory=Board)
    compression: str = "none"
    """A value of `checkpoint.compression`, which the sinks carry out."""

    @property
    def folder(self) -> Location:
        return self.site.directory.child(self.folder_name) if self.folder_name else self.site.directory

    @property
    def coordinates(self) -> bool:
        return self.rank == self.site.coordinator
