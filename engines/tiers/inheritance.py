"""A save that an earlier job has left in the tiers: finding it, and sharing out its copy to the directory."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from engines.catalog.entries import Entry
from engines.catalog.index import Index
from engines.catalog.lease import has_live_owner
from engines.catalog.liveness import Identity
from engines.commit.spec import FolderGroup, SaveSpec
from engines.errors import SaveFailed, warn
from engines.format import names
from engines.ranks.team import Team
from engines.runtime.control import Control
from engines.storage.location import Location
from engines.tiers import sequence_ranges
from engines.tiers.copy import TierCopy
from engines.tiers.replicas.folders import list_with_replicas
from engines.tiers.replicas.replicator import Replication
from engines.tiers.replicas.stored import find_damage, ranks_of


class _InTier(NamedTuple):
    identity: Identity
    saves: dict[str, list[int]]
    """Each with the saving ranks whose files this rank's tier has."""
    world_sizes: dict[str, int]


class _Inheritance(NamedTuple):
    save: str | None = None
    """`None` if there is nothing to do."""
    copiers: Sequence[int] = ()
    """For each rank of the job that saved, the rank of this one that persists its files, if any must."""
    identities: Sequence[Identity] = ()
    looks_removed: bool = False
    attempt: str = ""


class LeftInTier(NamedTuple):
    """A save that the tiers have from an earlier job. It may lack replicas, or may not be persisted."""

    plan: _Inheritance
    step: int
    entries: list[Entry]
    """In this rank's tier, with its replicas of other nodes' parts."""


def find_left(
    team: Team, locations: Sequence[Location], step: int, damaged: Collection[str], replicas: int
) -> LeftInTier | None:
    """Collective."""
    tier, directory = locations

    def valid(entries: list[Entry]) -> list[Entry]:
        return [e for e in entries if e.summary and e.step == step and e.id not in damaged]

    def decide(tiers: list[_InTier]) -> _Inheritance:
        save = max((save for own in tiers for save in own.saves), key=names.sequence_of, default=None)
        if save is None:
            return _Inheritance()
        stored = Index(directory).entries()
        persisted = max((entry.sequence for entry in valid(stored)), default=0)
        held = {rank for own in tiers for rank in own.saves.get(save, ())}
        whole = len(held) == max(own.world_sizes.get(save, 0) for own in tiers)
        if not whole or persisted > names.sequence_of(save):
            return _Inheritance()
        if (persisted == names.sequence_of(save) and not replicas) or has_live_owner(directory):
            return _Inheritance()
        if persisted == names.sequence_of(save):
            return _Inheritance(save)
        newest = max((entry.sequence for entry in stored), default=0)
        return _Inheritance(
            save,
            copiers=_deal([own.saves.get(save, []) for own in tiers]),
            identities=[own.identity for own in tiers],
            # A job gives up its sequence range only once its last save is in the directory.
            looks_removed=newest < names.sequence_of(save) and not sequence_ranges.reserved(directory),
            attempt=secrets.token_hex(4),
        )

    with team.exchange("resume() (the tier)") as exchange:
        entries, found = valid(list_with_replicas(tier)), _InTier(Identity.own(), {}, {})
        for entry in entries:
            if summary := entry.summary:
                found.saves[summary.id] = sorted({*found.saves.get(summary.id, ()), *ranks_of(entry)})
                found.world_sizes[summary.id] = summary.world_size
        plan = exchange.agree(found, decide, _Inheritance)
    if plan.save is None:
        return None
    if plan.looks_removed:
        warn(
            f"Resumed step {step} from {tier.path()}, but it looks removed from {directory.path()}, "
            "where it will now be copied. To go back or to start afresh, remove it from both, on "
            "every node."
        )
    return LeftInTier(plan, step, [entry for entry in entries if entry.id == plan.save])


def share_of(
    left: LeftInTier,
    team: Team,
    groups: Sequence[FolderGroup],
    *,
    damaged: frozenset[str],
    compression: str,
    restoring: Replication | None,
) -> TierCopy | None:
    """This rank's share in persisting it. The ranks that have one see to it that the tier keeps it."""
    plan, (tier, directory) = left.plan, groups
    save, entry = str(plan.save), next(iter(left.entries), None)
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
            compression=compression,
        )
        for saver in shares
    ]
    status = team.status_of(f"{plan.save}/persist-{plan.attempt}", members=len(set(plan.copiers)))
    return TierCopy(
        entry.summary,
        specs,
        rank=team.rank,
        tier=tier,
        source=entry.folder,
        status=status,
        inherited=True,
        find_source=functools.partial(_valid_source, tier.directory, save, restoring),
    )


def _valid_source(
    tier: Location, save: str, restoring: Replication | None, rank: int, control: Control
) -> Location:
    """A folder with a saving rank's files. If this node's are damaged, a peer is about to send others."""
    for wait in (False, True):
        if wait and restoring is not None:
            restoring.wait(control=control)
        folders = [e.folder for e in list_with_replicas(tier) if e.id == save and rank in ranks_of(e)]
        if len(folders) == 1 and restoring is None:
            break  # There is no choice, and the copy verifies what it reads.
        for folder in folders:
            if find_damage(folder, save, rank, control) is None:
                return folder
    if not folders:
        raise SaveFailed("it was removed from the tier before it was copied", path=tier.path())
    return folders[0]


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
