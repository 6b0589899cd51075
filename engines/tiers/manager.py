"""The core's side of a tier: handing the engine what it may persist, and having replicas made."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

from engines.commit.spec import FolderGroup, SaveSpec
from engines.errors import DirectoryInUse, SaveFailed, StorageError, warn
from engines.format import names
from engines.ranks.team import Team
from engines.storage.location import Location
from engines.tiers import sequence_ranges
from engines.tiers.copy import TierCopy
from engines.tiers.inheritance import LeftInTier, share_of
from engines.tiers.replicas.folders import remove_replicas
from engines.tiers.replicas.replicator import Replication, Replicator


class TierManager:
    def __init__(self, compression: str = "none") -> None:
        """`compression` is for copies of the saves that an earlier job has left."""
        self._compression = compression
        self._open: list[TierCopy] = []
        self._last: TierCopy | None = None
        self._replicator: Replicator | None = None
        self._with_unused_replicas: Location | None = None
        self.inherited: dict[int, str] = {}
        """By its step, the earlier job's save that this one persists, until it saves that step itself."""
        self.needed: Sequence[str] = ()
        """The saves that the tier keeps for the sake of their replicas, as the ranks last agreed."""

    @property
    def has_unreported(self) -> bool:
        return any(copy.outcome.unreported for copy in self._open)

    def raise_unreported(self) -> None:
        self._open = [copy for copy in self._open if not copy.done() or copy.outcome.unreported]
        for copy in self._open:
            copy.raise_unreported()

    def is_open(self, save: str) -> bool:
        """Whether the engine may yet persist that save, or is doing so."""
        return any(copy.id == save and not copy.done() for copy in tuple(self._open))

    def copy_for(self, spec: SaveSpec, onward: SaveSpec, team: Team) -> TierCopy:
        """`spec` is a new save in the tier, and `onward` the same in the directory."""
        if not onward.site.shared_by_all:
            raise SaveFailed(
                f"{onward.site.directory.path()} is not shared by all ranks, so they cannot persist a tier's "
                "checkpoints there. Set checkpoint.directory to shared storage, or choose another engine."
            )
        self.inherited.pop(spec.summary.step or 0, None)
        status = team.status_of(f"{spec.id}/persist")
        self._last = TierCopy(
            spec.summary, [onward], rank=team.rank, tier=spec.site, source=spec.folder, status=status
        )
        self._open.append(self._last)
        return self._last

    def attach(self, team: Team, tier: FolderGroup, replicas: int) -> None:
        """Collective, once the job has the tier's lease."""
        self._replicator = Replicator.start(team, tier, replicas) if replicas else None
        self.needed = self.needed_now()
        unused = self._replicator is None and tier.coordinator == team.rank
        self._with_unused_replicas = tier.directory if unused else None

    def detach(self) -> None:
        replicator, self._replicator = self._replicator, None
        if replicator is not None:
            replicator.close()
            self.needed = replicator.needed

    def needed_now(self) -> list[str]:
        return list(self._replicator.needed) if self._replicator else []

    def replication_for(self, spec: SaveSpec) -> Replication | None:
        if self._replicator is None:
            return None
        return self._replicator.expect(spec.id, spec.summary.step or 0, spec.folder_name)

    def drop_unused_replicas(self, spare: Collection[str]) -> None:
        """After a commit, a job that makes no replicas removes an earlier job's, unless they are spared."""
        if (tier := self._with_unused_replicas) is not None:
            with contextlib.suppress(OSError, StorageError):
                if not remove_replicas(tier, spare):
                    self._with_unused_replicas = None

    def flush(self) -> None:
        if self._replicator is not None:
            self._replicator.flush()

    def close(self) -> None:
        self.detach()
        if self._last is not None and self._last.persisted and self._last.rank == 0:
            with contextlib.suppress(OSError):
                sequence_ranges.release(self._last.directory, names.sequence_of(self._last.id))

    @contextlib.contextmanager
    def inheriting(self, step: int) -> Iterator[None]:
        """The resume has succeeded, and does not fail because its step cannot be persisted."""
        try:
            yield
        except DirectoryInUse:
            pass  # That job will persist its own saves.
        except (SaveFailed, StorageError) as error:
            warn(f"Step {step} stays in the tier alone. {error}")

    def inherit(
        self, left: LeftInTier, team: Team, groups: Sequence[FolderGroup], damaged: frozenset[str]
    ) -> TierCopy | None:
        """Have its replicas restored, and give this rank's share in persisting it, if it has one."""
        save, restoring = str(left.plan.save), None
        if left.plan.copiers:
            self.inherited[left.step] = save
        if self._replicator is not None:
            restoring = self._replicator.expect(save, left.step, None)
            restoring.offer(committed=True, spare=[save])
        copy = share_of(
            left, team, groups, damaged=damaged, compression=self._compression, restoring=restoring
        )
        if copy is not None:
            self._open.append(copy)
        return copy
