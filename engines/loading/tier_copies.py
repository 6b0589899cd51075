"""Going on to other copies of a save, after a load has met damage in some node's tier."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from engines.errors import warn
from engines.loading.candidates import Candidate
from engines.ranks.team import Team
from engines.runtime.control import Control
from engines.runtime.workers import Workers
from engines.storage.location import Location
from engines.tiers.replicas.stored import find_damage

_THREADS = 4


class _Checked(NamedTuple):
    lister: int
    valid: dict[str, list[int]]
    """By folder, the saving ranks whose files are valid there."""
    problems: list[str]


class _Usable(NamedTuple):
    valid: dict[str, list[int]]
    lacking: list[int]
    """The saving ranks of which no tier has valid files."""
    damaged: bool


def without_damage(team: Team, candidate: Candidate) -> Candidate | None:
    """Collective. The same save from its valid copies, or `None` if there is nothing else to try.

    A rank that was sent bad bytes cannot tell whose they were, so each node checks all that it has.
    """
    if (scattered := candidate.scattered) is None:
        return None

    def combine(checks: list[_Checked]) -> list[_Usable]:
        held = {rank for check in checks for ranks in check.valid.values() for rank in ranks}
        lacking = sorted(set(range(candidate.world_size)) - held)
        damaged = any(check.problems for check in checks)
        by_lister = {check.lister: _Usable(checks[check.lister].valid, lacking, damaged) for check in checks}
        return [by_lister[check.lister] for check in checks]

    own = _Checked(scattered.lister, {}, [])

    def check(item: tuple[Location, int], _: int) -> None:
        folder, rank = item
        if problem := find_damage(folder, str(candidate.id), rank, Control()):
            own.problems.append(str(problem))
        else:
            own.valid.setdefault(folder.path(), []).append(rank)

    with team.exchange("a load (checking the copies)", slow=True) as exchange:
        if scattered.lister == team.rank:
            with Workers(_THREADS, "read") as workers:
                workers.each(check, [(folder, rank) for folder, ranks in scattered.tiers for rank in ranks])
        usable = exchange.deal(own, combine, _Usable)
    if not usable.damaged or (usable.lacking and not scattered.persisted):
        return None
    for problem in dict.fromkeys(own.problems):
        warn(f"{problem} Reading another copy of it.")
    tiers = [(folder, ranks) for folder, _ in scattered.tiers if (ranks := usable.valid.get(folder.path()))]
    valid = scattered._replace(tiers=tiers, lacking=usable.lacking)
    return replace(candidate, folders=valid.folders, scattered=valid)
