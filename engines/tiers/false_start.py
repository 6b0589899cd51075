"""Telling a run that lost a node before any of its saves was safe from one that has lost its checkpoints.

Every node keeps its replicas of the last replicated save. So a tier that has its own part of a save and no
replica of it shows that this save is not that one. If that holds for all saves, none was ever replicated.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from engines.catalog.entries import list_entries
from engines.catalog.retention import marked_damaged
from engines.ranks.team import Team
from engines.storage.location import Location
from engines.tiers import sequence_ranges
from engines.tiers.replicas.folders import saves_received


class _Evidence(NamedTuple):
    never_safe: list[str]
    """The saves that this rank's tier shows were not replicated, or were given up by an earlier job."""
    doubt: bool


def is_false_start(team: Team, locations: Sequence[Location], saves: Collection[str | None]) -> bool:
    """Collective. Whether `saves`, none of which is whole, are of a run that never had a safe one."""
    tier, directory = locations

    def judge(found: list[_Evidence]) -> bool:
        shown = {save for own in found for save in own.never_safe}
        return shown.issuperset(saves) and not any(own.doubt for own in found)

    with team.exchange("resume() (saves that are not whole)", slow=True) as exchange:
        entries = list_entries(tier)
        unreplicated = {entry.id for entry in entries if entry.id} - saves_received(tier)
        doubt = any(entry.problem for entry in entries)
        if team.rank == 0:
            # With no reservation it is not the directory that the run had, perhaps for want of a mount.
            doubt |= bool(list_entries(directory)) or not sequence_ranges.reserved(directory)
        own = _Evidence(sorted(unreplicated | marked_damaged(entries)), doubt)
        return exchange.agree(own, judge, bool)
