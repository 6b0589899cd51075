"""Where a job's saves go: which ranks share which folders, their leases, and the next save's number."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from engines.catalog import index
from engines.catalog.entries import Entry, is_linked, list_entries, look_at
from engines.catalog.index import Index
from engines.catalog.lease import ELECTION_PREFIX, Lease
from engines.catalog.leftovers import sweep_folder
from engines.catalog.liveness import Identity
from engines.catalog.retention import Retention, marked_damaged
from engines.commit import lifeline
from engines.commit.lifeline import Lifeline
from engines.commit.spec import FolderGroup
from engines.errors import SaveFailed, StorageError, UnsupportedVersion, warn
from engines.format import names
from engines.node_local.groups import Membership, elect, memberships
from engines.node_local.parts import Held, lacking_ranks
from engines.node_local.saves import NodeLocalSaves
from engines.ranks.team import Team
from engines.runtime.control import Failure
from engines.saving.run import await_saves_in
from engines.storage.location import Location
from engines.tiers import sequence_ranges
from engines.tiers.replicas.folders import list_replicas

_PURPOSE = "a first save"


class Place(NamedTuple):
    """A tier or the checkpoint directory, and what is kept there."""

    location: Location
    retention: Retention


class _Job(NamedTuple):
    name: str
    spans_machines: bool


class _Arrival(NamedTuple):
    identity: Identity
    lifeline: Lifeline | None
    elected: list[int]
    """At each place."""


class _Earlier(NamedTuple):
    id: str
    step: int | None
    marked_damaged: bool
    held: Held | None


class _Contents(NamedTuple):
    """What a coordinator finds at the places that it has taken."""

    saves: list[_Earlier]
    last_sequence: int


class _History(NamedTuple):
    last_sequence: int
    damaged: list[str]
    steps: list[int]


class Destination:
    """Collective to make. Without `leased`, the one place is a checkpoint's own folder."""

    def __init__(self, team: Team, places: Sequence[Place], *, leased: bool) -> None:
        self._team, self._places, self._leased = team, places, leased
        self._leases: list[Lease] = []
        if leased:
            for place in places:
                await_saves_in(place.location.path())
        self.job = secrets.token_hex(4)
        try:
            self.groups = self._find_groups()
            """This rank's at each place."""
            with team.exchange(_PURPOSE) as exchange, self._storage_errors():
                history = exchange.agree(self._take(), _merge, _History)
        except BaseException:
            self._give_up()
            raise
        self.last_sequence = history.last_sequence
        self.earlier_steps = history.steps
        self.damaged = set(history.damaged)
        """Saves that must not count as kept: damaged ones, and those that not every node is known to have."""
        self.node_local = NodeLocalSaves(team, [g for g in self.groups if not g.shared_by_all], history.steps)
        if not self.groups[-1].shared_by_all and team.rank == 0:
            warn(
                f"{self.groups[-1].directory.path()} is not shared by all ranks. Each node keeps its own "
                "part, so these checkpoints resume only on the same nodes."
            )

    @property
    def held(self) -> bool:
        """Behind a tier, the directory may be slow, so only what is already known of its lease counts."""
        if self._leases and self.groups[0].coordinator == self._team.rank:
            self._leases[0].catch_up()
        return all(lease.held for lease in self._leases)

    def next_sequence(self, follows: int) -> int:
        self.last_sequence = max(self.last_sequence, follows) + 1
        return self.last_sequence

    def note_damage(self, saves: set[str]) -> None:
        """Keep checkpoints that a load found damaged from counting as kept, in this job and in later ones."""
        self.damaged |= saves
        for group in self.groups:
            if saves and group.coordinator == self._team.rank:
                with contextlib.suppress(OSError, StorageError):
                    if self._leased:
                        index.forget(group.directory)
                    for entry in list_entries(group.directory):
                        if entry.id in saves and not is_linked(entry.folder):
                            entry.folder.write(names.marker(entry.id, "damaged"), b"")

    def close(self, *, prune: bool, spare: Collection[str] = ()) -> None:
        if prune and self.held:
            self.node_local.prune(self.damaged.copy(), spare)
        for lease in self._leases:
            lease.release()

    def _give_up(self) -> None:
        self.close(prune=False)
        if self._team.size > 1:
            for place in self._places:
                with contextlib.suppress(OSError):
                    place.location.delete(ELECTION_PREFIX + self.job)

    @contextlib.contextmanager
    def _storage_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, StorageError) as error:
            failure = Failure.of(error, self._team.rank, self._places[-1].location.path())
            raise failure.error("a checkpoint") from error

    def _find_groups(self) -> list[FolderGroup]:
        team = self._team

        def elect_all() -> list[int]:
            name = ELECTION_PREFIX + self.job
            return [elect(p.location, name, team.rank) if team.size > 1 else 0 for p in self._places]

        with team.exchange(_PURPOSE) as exchange, self._storage_errors():
            elected, who = elect_all() if team.rank == 0 else [], Identity.own()
            self.job, spans_machines = exchange.agree(
                who.machine, lambda machines: _Job(self.job, len(set(machines)) > 1), _Job
            )
        with team.exchange(_PURPOSE) as exchange, self._storage_errors():
            line = lifeline.own(team.transport.store_host) if spans_machines and team.transport else None
            found = exchange.deal(_Arrival(who, line, elected or elect_all()), _group, list[Membership])
        return [
            FolderGroup(
                directory=place.location,
                coordinator=own.coordinator,
                size=own.size,
                peers=own.peers,
                shared_by_all=own.size == team.size,
                job=self.job if self._leased else None,
                retention=place.retention,
                lifelines=lifeline.usable(
                    {rank: line for rank, line in own.lifelines.items() if own.peers[rank].alive() is None}
                ),
            )
            for place, own in zip(self._places, found, strict=True)
        ]

    def _take(self) -> _Contents:
        saves, last = list[_Earlier](), 0
        for group in self.groups:
            if group.coordinator != self._team.rank:
                continue
            if self._leased:
                self._leases.append(Lease(group.directory, self.job, self._team.timeout))
            elif self._team.size > 1:
                group.directory.delete(ELECTION_PREFIX + self.job)  # Elsewhere taking the lease does that.
            entries = Index(group.directory).entries() if self._leased else _single(group.directory)
            if group is not self.groups[-1]:
                entries += list_replicas(group.directory)
            marked = marked_damaged(entries)
            saves += [_Earlier(e.id, e.step, e.id in marked, Held.of(e.summary)) for e in entries if e.id]
            last = max([last, *(names.sequence_of(save.id) for save in saves)])
            if self._leased and group is self.groups[-1]:
                last = max(last, sequence_ranges.reserved(group.directory))
                if len(self.groups) > 1:
                    sequence_ranges.reserve(group.directory, last)
        return _Contents(saves, last)


def _group(arrivals: list[_Arrival]) -> list[list[Membership]]:
    identities, lines = [each.identity for each in arrivals], [each.lifeline for each in arrivals]
    by_place = zip(*(arrival.elected for arrival in arrivals), strict=True)
    groups = [memberships(elected, identities, lines) for elected in by_place]
    return [list(own) for own in zip(*groups, strict=True)]


def _single(folder: Location) -> list[Entry]:
    sweep_folder(folder, owned=False)
    entry = look_at(folder)
    if entry is not None and isinstance(entry.problem, UnsupportedVersion):
        raise entry.problem
    if entry is not None and entry.id is None:
        raise SaveFailed(
            f"{folder.path(names.MANIFEST)} is not ours, and would be replaced. Choose another folder."
        )
    return [entry] if entry else []


def _merge(found: list[_Contents]) -> _History:
    saves = [save for contents in found for save in contents.saves]
    copies: dict[str, list[Held]] = {}
    for save in saves:
        if save.held is not None:
            copies.setdefault(save.id, []).append(save.held)
    incomplete = {save for save, held in copies.items() if lacking_ranks(held)}
    return _History(
        last_sequence=max(contents.last_sequence for contents in found),
        damaged=sorted(incomplete | {save.id for save in saves if save.marked_damaged}),
        steps=sorted({save.step for save in saves if save.step is not None}),
    )
