"""Which checkpoints a job can load, from what all its ranks see in all their locations.

Of the ranks that are on one machine and see the same folders there, only the first lists them.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engines.catalog.entries import Entry
from engines.catalog.liveness import Identity
from engines.errors import CheckpointError, CorruptCheckpoint, UnsupportedVersion
from engines.node_local.parts import Held, lacking_ranks
from engines.ranks.errors import SentError, name_ranks
from engines.ranks.team import Team, distinct
from engines.storage.location import Location
from engines.tiers.replicas.folders import list_replicas


class Scattered(NamedTuple):
    """A save in the tiers of several nodes. Ranks prefer another node's tier to the directory."""

    tiers: list[tuple[Location, list[int]]]
    """The folders in this rank's tier, each with the saving ranks whose files are to be read there."""
    directory: list[Location]
    """Its folder there, if this rank sees one."""
    lacking: list[int]
    """The saving ranks whose files no tier has."""
    persisted: bool
    lister: int
    """The rank that has listed this rank's tier."""

    @property
    def folders(self) -> list[Location]:
        return [folder for folder, _ in self.tiers] + (self.directory if self.lacking else [])

    @property
    def parts(self) -> dict[str, list[int]]:
        """By a folder's path, the saving ranks whose files are to be read there."""
        sources = [*self.tiers, *((folder, self.lacking) for folder in self.directory)]
        return {folder.path(): ranks for folder, ranks in sources}


@dataclass(frozen=True)
class Candidate:
    """One save. Every rank has the same list of them, but for `folders`."""

    id: str | None
    step: int
    path: str
    problem: CheckpointError | None
    folders: list[Location]
    """Where this rank sees it, fastest first."""
    shared_by_all: bool
    """Whether every rank sees it, and each of those folders has all of it."""
    distant: bool
    """Whether ranks read it over a network: it is in an object store, or they are on several machines."""
    world_size: int = 0
    """Of the job that saved it, or 0 if its manifest cannot be read."""
    scattered: Scattered | None = None


class _View(NamedTuple):
    host: str
    machine: str
    folders: list[str]


class _Role(NamedTuple):
    lister: int
    hosts: int


class _Copy(NamedTuple):
    """A folder that holds a save, or what is left of one."""

    sequence: int
    id: str | None
    step: int
    location: int
    name: str
    path: str
    remote: bool
    held: Held | None
    problem: SentError | None


class _Listing(NamedTuple):
    copies: list[_Copy]
    lister: int | None = None
    """From a rank that has listed nothing: the one whose listing holds for it."""


class _Found(NamedTuple):
    id: str | None
    step: int
    path: str
    problem: SentError | None
    shared_by_all: bool
    remote: bool
    world_size: int
    persisted: bool
    lacking: list[int] | None
    """If it is in the tiers of several nodes: the saving ranks whose files are in none."""
    folders: list[tuple[int, str, list[int] | None]]
    """The index of a location, a name in it, and the saving ranks that it has unless it has all."""


def find_candidates(
    team: Team, purpose: str, locations: Sequence[Location], list_saves: Callable[[Location], list[Entry]]
) -> list[Candidate]:
    """Collective. Newest first. `list_saves` may wait for writers that have outlived their job."""
    with team.exchange(purpose) as exchange:
        who = Identity.own()
        role = exchange.deal(_View(who.host, who.machine, list(map(_identify, locations))), _cast, _Role)
    with team.exchange(purpose, slow=True) as exchange:
        listing = _Listing([], role.lister)
        if role.lister == team.rank:
            listing = _Listing([])
            for index, place in enumerate(locations):
                replicas = [] if place is locations[-1] else list_replicas(place)
                listing.copies.extend(_copy(index, entry) for entry in [*list_saves(place), *replicas])
        found = exchange.deal(listing, functools.partial(_merge, len(locations) - 1), list[_Found])
    return [_candidate(save, locations, role) for save in found]


def _candidate(save: _Found, locations: Sequence[Location], role: _Role) -> Candidate:
    folders = [locations[index].child(name) if name else locations[index] for index, name, _ in save.folders]
    scattered = None
    if save.lacking is not None:
        scattered = Scattered([], [], save.lacking, save.persisted, role.lister)
        for folder, (index, _, ranks) in zip(folders, save.folders, strict=True):
            if index == len(locations) - 1:
                scattered.directory.append(folder)
            else:
                scattered.tiers.append((folder, ranks or list(range(save.world_size))))
    return Candidate(
        id=save.id,
        step=save.step,
        path=save.path,
        problem=save.problem and save.problem.rebuild(),
        folders=scattered.folders if scattered else folders,
        shared_by_all=save.shared_by_all and scattered is None,
        distant=save.remote or role.hosts > 1,
        world_size=save.world_size,
        scattered=scattered,
    )


def _identify(location: Location) -> str:
    """Containers on one machine may each have another folder at the same path."""
    with contextlib.suppress(OSError):
        if not location.remote:
            found = os.stat(location.path())
            return f"{found.st_dev}:{found.st_ino}:{location.path()}"
    return location.path()


def _cast(views: list[_View]) -> list[_Role]:
    different, which = distinct(views)
    firsts = {index: rank for rank, index in reversed(list(enumerate(which)))}
    hosts = len({view.host for view in different})
    roles = [_Role(firsts[index], hosts) for index in range(len(different))]
    return [roles[index] for index in which]


def _copy(location: int, entry: Entry) -> _Copy:
    return _Copy(
        sequence=entry.sequence,
        id=entry.id,
        step=entry.step or 0,
        location=location,
        name=entry.name,
        path=entry.folder.path(),
        remote=entry.folder.remote,
        held=Held.of(entry.summary),
        problem=SentError.of(entry.problem) if entry.problem else None,
    )


def _merge(tiers: int, ranks: list[_Listing]) -> list[list[_Found]]:
    """The first `tiers` locations are tiers."""
    listings, which = distinct([own if own.lister is None else ranks[own.lister] for own in ranks])
    saves: dict[tuple[int, str, int], list[list[_Copy]]] = {}
    for index, listing in enumerate(listings):
        for copy in listing.copies:
            key = copy.sequence, copy.id or "", copy.step
            if key not in saves:
                saves[key] = [[] for _ in listings]
            saves[key][index].append(copy)
    answers: list[list[_Found]] = [[] for _ in listings]
    for _, seen in sorted(saves.items(), reverse=True):
        copies = [copy for own in seen for copy in own]
        readable = [[copy for copy in own if copy.held] for own in seen]
        in_tiers = [copy for copy in copies if copy.held and copy.location < tiers]
        scattered = bool(in_tiers) and len(listings) > 1
        found = _Found(
            id=copies[0].id,
            step=copies[0].step,
            path=(in_tiers or copies)[0].path,
            problem=_problem(copies),
            shared_by_all=all(readable) and all(copy.held.ranks is None for copy in copies if copy.held),
            remote=any(own[0].remote for own in readable if own),
            world_size=next((copy.held.world_size for copy in copies if copy.held), 0),
            persisted=any(copy.held and copy.location == tiers for copy in copies),
            lacking=lacking_ranks([copy.held for copy in in_tiers if copy.held]) if scattered else None,
            folders=[],
        )
        for answer, own in zip(answers, readable, strict=True):
            folders = [(copy.location, copy.name, copy.held.ranks) for copy in own if copy.held]
            answer.append(found._replace(folders=folders))
    return [answers[index] for index in which]


def _problem(copies: list[_Copy]) -> SentError | None:
    """Why the save cannot be loaded from these folders together, if it cannot."""
    problems = [copy.problem for copy in copies if copy.problem]
    if newer := [problem for problem in problems if problem.is_a(UnsupportedVersion)]:
        return newer[0]
    held = [copy.held for copy in copies if copy.held]
    if held and not (lacking := lacking_ranks(held)):
        return None
    if problems:
        return problems[0]
    path = copies[0].path
    message = (
        f"{path} is not whole: the files of {name_ranks(lacking)} are on no disk that this job can reach."
    )
    return SentError.of(CorruptCheckpoint(message, path))
