"""A job's first save: find out which ranks share which folders, and take the leases."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engines.catalog import retention
from engines.catalog.control import Failure
from engines.catalog.debris import sweep_folder
from engines.catalog.entries import Entry, is_linked, list_entries, look_at
from engines.catalog.lease import SITE_PREFIX, Lease
from engines.catalog.liveness import Identity, polls
from engines.catalog.retention import Retention, marked_damaged
from engines.catalog.ticket import Site
from engines.config import CheckpointConfig
from engines.errors import CheckpointWarning, SaveFailed, StorageError, UnsupportedVersion
from engines.format import names
from engines.ranks.team import Team
from engines.saving.handle import await_saves_in
from engines.storage.location import Location
from engines.tiers import sequence_ranges

_ELECTION_SECONDS = 90.0


class Claim:
    """Collective to make. `places` are the engine's tiers and then the directory, each with its retention."""

    def __init__(
        self,
        team: Team,
        config: CheckpointConfig,
        places: Sequence[tuple[Location, Retention]],
        *,
        leased: bool,
    ) -> None:
        self._team, self._places, self._leased, self._timeout = team, places, leased, config.timeout
        self._leases: list[Lease] = []
        for location, _ in places if leased else ():
            await_saves_in(location.path())
        self.job: str = team.agree(
            "a first save", config.timeout, lambda: None, lambda _: secrets.token_hex(4)
        )
        self.domains: list[Any] = []
        """On rank 0: ranks with equal values have one writer of replicated data among them."""
        try:
            own = (Identity.own(), _domain(config.data_parallel, team.rank))
            answer = team.deal(
                "a first save", config.timeout, lambda: (*own, self._guard(self._elect)), self._group
            )
            self.sites = [self._site(*pair) for pair in zip(places, answer, strict=True)]
            found = team.agree("a first save", config.timeout, lambda: self._guard(self._take), _merge)
        except BaseException:
            self.release()
            for location, _ in places if team.size > 1 else ():
                with contextlib.suppress(OSError):
                    location.delete(SITE_PREFIX + self.job)
            raise
        self.next_sequence: int = found["next"]
        self.unsound: set[str] = set(found["unsound"])
        self.steps: set[int] = set(found["steps"])
        if not self.sites[-1].whole and team.rank == 0:
            warnings.warn(
                f"{self.sites[-1].directory.path()} is not shared by all ranks. Each node keeps its own "
                "part, so these checkpoints resume only on the same nodes.",
                CheckpointWarning,
                stacklevel=2,
            )

    @property
    def held(self) -> bool:
        return all(lease.held for lease in self._leases)

    def doubted(self) -> frozenset[str]:
        return frozenset(self.unsound.copy())

    def close(self, *, prune: bool) -> None:
        """On node-local disks each save prunes for the one before it, which leaves the last one's to here."""
        for site in self.sites if prune and self.held else ():
            if not site.whole and site.coordinator == self._team.rank:
                with contextlib.suppress(OSError, StorageError):
                    list(retention.prune(site.directory, site.retention, self.doubted()))
        self.release()

    def release(self) -> None:
        for lease in self._leases:
            lease.release()

    def note_damage(self, saves: set[str]) -> None:
        """Keep checkpoints that a load found damaged from counting as kept, in this job and in later ones."""
        self.unsound |= saves
        for site in self.sites:
            if saves and site.coordinator == self._team.rank:
                with contextlib.suppress(OSError, StorageError):
                    for entry in list_entries(site.directory):
                        if entry.id in saves and not is_linked(entry.folder):
                            entry.folder.write(names.marker(entry.id, "damaged"), b"")

    def _guard(self, work: Any) -> Any:
        try:
            return work()
        except (OSError, StorageError) as error:
            cause = error.__cause__ if isinstance(error, StorageError) and error.__cause__ else error
            raise Failure.of(cause, self._team.rank, self._places[-1][0].path()).error(
                "a checkpoint"
            ) from error

    def _elect(self) -> list[int]:
        """Ranks that see the same folder read the same rank from a file that only one of them can create."""
        if self._team.size == 1:
            return [0] * len(self._places)
        return [_election(location, SITE_PREFIX + self.job, self._team.rank) for location, _ in self._places]

    def _group(self, ranks: list[Any]) -> list[list[Any]]:
        self.domains = [domain for _, domain, _ in ranks]
        answers: list[list[Any]] = [[] for _ in ranks]
        for place in range(len(self._places)):
            sites: dict[int, list[int]] = {}
            for rank, (_, _, elected) in enumerate(ranks):
                sites.setdefault(elected[place], []).append(rank)
            for first, *others in sites.values():
                for rank in (first, *others):
                    watched = [(peer, ranks[peer][0]) for peer in (others if rank == first else [first])]
                    answers[rank].append((first, len(others) + 1, watched))
        return answers

    def _site(self, place: tuple[Location, Retention], members: Any) -> Site:
        coordinator, size, watched = members
        peers = {rank: Identity(*identity) for rank, identity in watched}
        job = self.job if self._leased else None
        return Site(place[0], coordinator, size, peers, size == self._team.size, job, place[1])

    def _take(self) -> list[Any]:
        found = []
        for site in self.sites:
            if site.coordinator != self._team.rank:
                continue
            if self._leased:
                self._leases.append(Lease(site.directory, self.job, self._timeout))
                entries = list_entries(site.directory)
            else:
                entries = _single(site.directory)
            marked = marked_damaged(entries)
            found += [
                (e.id, e.step, e.id in marked, e.summary and (e.summary.world_size, e.summary.ranks))
                for e in entries
                if e.id
            ]
            if self._leased and site is self.sites[-1]:
                found.append(
                    (names.save_id(sequence_ranges.reserved(site.directory), self.job), None, False, None)
                )
                if len(self.sites) > 1:
                    sequence_ranges.reserve(
                        site.directory, max(names.sequence_of(save) for save, *_ in found)
                    )
        return found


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


def _merge(found: list[list[Any]]) -> dict[str, Any]:
    entries = [entry for own in found for entry in own]
    lacking: dict[str, set[int]] = {}
    for save, _, _, held in entries:
        if held:
            world_size, ranks = held
            if ranks is None:
                lacking[save] = set()
            else:
                lacking[save] = (lacking[save] if save in lacking else set(range(world_size))).difference(
                    ranks
                )
    return {
        "next": 1 + max((names.sequence_of(save) for save, *_ in entries), default=0),
        "unsound": sorted({save for save, _, marked, _ in entries if marked or lacking.get(save)}),
        "steps": sorted({step for _, step, _, _ in entries if step is not None}),
    }


def _election(directory: Location, name: str, rank: int) -> int:
    directory.make()
    with contextlib.suppress(FileExistsError):
        if not directory.exists(name):
            directory.write(name, b"%d" % rank, exclusive=True)
    for waited in polls(0.001):
        # NFS may go on saying that there is no such file for a while.
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int(directory.read(name, 32))
        if waited > _ELECTION_SECONDS:
            break
        with contextlib.suppress(FileExistsError):
            directory.write(name, b"%d" % rank, exclusive=True)
    raise SaveFailed(f"{directory.path(name)} was created, but cannot be read.", rank, directory.path())


def _domain(data_parallel: str, rank: int) -> int | str:
    if data_parallel == "replica":
        return rank
    # Launchers that put several nodes on one host, as tests do, tell them apart by this.
    machine = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"
    return machine if data_parallel == "machine" else f"{machine}/{_socket()}"


def _socket() -> str:
    """The CPU socket that this rank is bound to. Ranks that may run anywhere are dealt out evenly."""
    try:
        topology = "/sys/devices/system/cpu/cpu{}/topology/physical_package_id"
        sockets = sorted({Path(topology.format(cpu)).read_text().strip() for cpu in os.sched_getaffinity(0)})
    except (OSError, AttributeError):
        return ""
    place, count = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    return sockets[place * len(sockets) // count if place < count else place % len(sockets)]
