"""Which checkpoints a job can load, from what all its ranks see in all their locations."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from engines.catalog.entries import Entry, list_entries, unreadable
from engines.catalog.lease import await_orphans
from engines.errors import CheckpointError, CorruptCheckpoint, UnsupportedVersion
from engines.ranks.team import Team, name_ranks
from engines.saving.handle import await_saves_in
from engines.storage.location import Location


@dataclass(frozen=True)
class Candidate:
    """One save. Every rank has the same list of them, but for `folders`."""

    id: str | None
    step: int
    path: str
    problem: CheckpointError | None
    folders: list[Location]
    """Where this rank sees it, fastest first."""
    hosts: int


def find_candidates(
    team: Team, locations: Sequence[Location], purpose: str, timeout: float
) -> list[Candidate]:
    """Collective. Newest first."""
    own: list[Entry] = []
    where = (socket.gethostname(), *(location.path() for location in locations))
    for location in locations:
        await_saves_in(location.path())

    def first_at_each(places: list[Any]) -> Any:
        firsts = {tuple(place): rank for rank, place in reversed(list(enumerate(places)))}
        return list(firsts.values()), len({place[0] for place in places})

    scouts, hosts = team.agree(purpose, timeout, lambda: where, first_at_each)

    def settle() -> None:
        for location in locations if team.rank in scouts else ():
            try:
                await_orphans(location, timeout)
            except OSError as error:
                raise unreadable(location.path(), error) from error

    team.agree(purpose, 2 * timeout, settle)
    team.agree(
        purpose, timeout, lambda: own.extend(e for location in locations for e in list_entries(location))
    )
    seen, _ = team.distinct(purpose, timeout, [_describe(entry) for entry in own])
    merged = team.agree(purpose, timeout, lambda: None, lambda _: _merge(seen))
    return [
        Candidate(
            save, step, path, _rebuild(problem), [e.folder for e in own if e.summary and e.id == save], hosts
        )
        for save, step, path, problem in merged
    ]


def _describe(entry: Entry) -> list[Any]:
    held = entry.summary and (entry.summary.world_size, entry.summary.ranks)
    problem = entry.problem and (
        isinstance(entry.problem, UnsupportedVersion),
        str(entry.problem),
        getattr(entry.problem, "path", None),
    )
    return [entry.sequence, entry.id, entry.step, entry.folder.path(), held, problem]


def _merge(seen: list[list[Any]]) -> list[Any]:
    copies: dict[tuple[int, str, int], list[Any]] = {}
    for entries in seen:
        for sequence, save, step, *rest in entries:
            copies.setdefault((sequence, save or "", step), []).append(rest)
    merged = []
    for (_, save, step), found in sorted(copies.items(), reverse=True):
        held = [held for _, held, _ in found if held]
        problem = max((problem for _, _, problem in found if problem), default=None, key=lambda p: p[0])
        if held and not (problem and problem[0]):
            lacking = set(range(held[0][0] if all(ranks is not None for _, ranks in held) else 0))
            lacking.difference_update(*(ranks or () for _, ranks in held))
            message = (
                f"{found[0][0]} is not whole: the files of {name_ranks(sorted(lacking))} are on no disk that "
                "this job can reach."
            )
            problem = (problem or (False, message, found[0][0])) if lacking else None
        merged.append((save or None, step, found[0][0], problem))
    return merged


def _rebuild(problem: Any) -> CheckpointError | None:
    if problem is None:
        return None
    newer, message, path = problem
    return UnsupportedVersion(message) if newer else CorruptCheckpoint(message, path)
