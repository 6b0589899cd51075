"""The core's side of a tier: handing the engine what it may persist, and raising what went wrong."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from engines.catalog.entries import Entry
from engines.catalog.index import Index
from engines.catalog.lease import has_live_owner
from engines.catalog.liveness import Identity
from engines.commit.spec import FolderGroup, SaveSpec
from engines.errors import DirectoryInUse, SaveFailed, StorageError, warn
from engines.format import names
from engines.ranks.team import Team
from engines.storage.location import Location
from engines.tiers import sequence_ranges
from engines.tiers.copy import TierCopy


class _InTier(NamedTuple):
    identity: Identity
    saves: dict[str, list[int]]
    """Each with the saving ranks whose files this rank's tier has."""


class _Inheritance(NamedTuple):
    save: str | None = None
    """`None` if there is nothing to copy."""
    copiers: Sequence[int] = ()
    """For each rank of the job that saved, the rank of this one that copies its files."""
    identities: Sequence[Identity] = ()
    looks_removed: bool = False
    attempt: str = ""


class LeftInTier(NamedTuple):
    """A save that a job ended before persisting."""

    plan: _Inheritance
    entry: Entry | None
    """In this rank's tier."""


class TierManager:
    def __init__(self) -> None:
        self._open: list[TierCopy] = []
        self._last: TierCopy | None = None

    @property
    def has_unreported(self) -> bool:
        return any(copy.outcome.unreported for copy in self._open)

    def raise_unreported(self) -> None:
        self._open = [copy for copy in self._open if not copy.done() or copy.outcome.unreported]
        for copy in self._open:
            copy.raise_unreported()

    def copy_for(self, spec: SaveSpec, onward: SaveSpec, team: Team) -> TierCopy:
        """`spec` is a new save in the tier, and `onward` the same in the directory."""
        if not onward.site.shared_by_all:
            raise SaveFailed(
                f"{onward.site.directory.path()} is not shared by all ranks, so they cannot persist a tier's "
                "checkpoints there. Set checkpoint.directory to shared storage, or choose another engine."
            )
        status = team.status_of(f"{spec.id}/persist")
        self._last = TierCopy(
            spec.summary, [onward], rank=team.rank, tier=spec.site, source=spec.folder, status=status
        )
        self._open.append(self._last)
        return self._last

    def close(self) -> None:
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

    def find_left(
        self, team: Team, tier: Location, directory: Location, step: int, damaged: Collection[str]
    ) -> LeftInTier | None:
        """Collective."""

        def valid(location: Location) -> list[Entry]:
            entries = Index(location).entries()
            return [e for e in entries if e.summary and e.step == step and e.id not in damaged]

        def decide(tiers: list[_InTier]) -> _Inheritance:
            save = max((save for own in tiers for save in own.saves), key=names.sequence_of, default=None)
            if save is None or any(e.sequence >= names.sequence_of(save) for e in valid(directory)):
                return _Inheritance()
            if has_live_owner(directory):
                return _Inheritance()
            newest = max((entry.sequence for entry in Index(directory).entries()), default=0)
            return _Inheritance(
                save,
                copiers=_deal([own.saves.get(save, []) for own in tiers]),
                identities=[own.identity for own in tiers],
                # A job gives up its sequence range only once its last save is in the directory.
                looks_removed=newest < names.sequence_of(save) and not sequence_ranges.reserved(directory),
                attempt=secrets.token_hex(4),
            )

        with team.exchange("resume() (the tier)") as exchange:
            entries = valid(tier)
            saves = {
                summary.id: list(summary.ranks or range(summary.world_size))
                for entry in entries
                if (summary := entry.summary)
            }
            plan = exchange.agree(_InTier(Identity.own(), saves), decide, _Inheritance)
        if plan.save is None:
            return None
        if plan.looks_removed:
            warn(
                f"Resumed step {step} from {tier.path()}, but it looks removed from {directory.path()}, "
                "where it will now be copied. To go back or to start afresh, remove it from both, on "
                "every node."
            )
        return LeftInTier(plan, next((entry for entry in entries if entry.id == plan.save), None))

    def inherit(
        self, left: LeftInTier, team: Team, groups: Sequence[FolderGroup], damaged: frozenset[str]
    ) -> TierCopy | None:
        """This rank's share in persisting it. The ranks that have one see to it that the tier keeps it."""
        (plan, entry), (tier, directory) = left, groups
        shares = [saver for saver, copier in enumerate(plan.copiers) if copier == team.rank]
        # A directory that is not shared is refused by the first save.
        if not shares or entry is None or entry.summary is None or not directory.shared_by_all:
            return None
        trainers = {saver: plan.identities[copier] for saver, copier in enumerate(plan.copiers)}
        coordinator = {0: trainers.pop(0)}
        known = directory.lifelines
        lifelines = {saver: known[copier] for saver, copier in enumerate(plan.copiers) if copier in known}
        site = replace(directory, size=len(plan.copiers), lifelines=lifelines)
        specs = [
            SaveSpec(
                id=entry.summary.id,
                rank=saver,
                site=replace(site, peers=coordinator if saver else trainers),
                folder_name=names.step_folder(entry.step or 0),
                files=(),
                per_rank=b"",
                summary=replace(entry.summary, ranks=None),
                body=b"",
                timeout=team.timeout,
                unsound=damaged,
            )
            for saver in shares
        ]
        status = team.status_of(f"{plan.save}/persist-{plan.attempt}", members=len(set(plan.copiers)))
        copy = TierCopy(
            entry.summary,
            specs,
            rank=team.rank,
            tier=tier,
            source=entry.folder,
            status=status,
            inherited=True,
        )
        self._open.append(copy)
        return copy


def _deal(held: list[list[int]]) -> list[int]:
    """Give each saving rank's files to the least busy of the ranks that have them."""
    holders: dict[int, list[int]] = {}
    for rank, parts in enumerate(held):
        for part in parts:
            holders.setdefault(part, []).append(rank)
    load = [0] * len(held)
    copiers = []
    for part in sorted(holders):
        copiers.append(min(holders[part], key=load.__getitem__))
        load[copiers[-1]] += 1
    return copiers
