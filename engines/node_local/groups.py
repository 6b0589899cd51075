"""Finding out which ranks see one and the same folder. Neither paths nor host names can tell."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from engines.catalog.liveness import Identity
from engines.commit.lifeline import Lifeline
from engines.errors import SaveFailed
from engines.runtime.waiting import polls
from engines.storage.location import Location

_ELECTION_SECONDS = 90.0


class Membership(NamedTuple):
    """One rank's place among those that share a folder."""

    coordinator: int
    size: int
    peers: dict[int, Identity]
    lifelines: dict[int, Lifeline]


def elect(directory: Location, name: str, rank: int) -> int:
    """Ranks that see the same folder read the same rank from a file that only one of them can create.

    Rank 0 goes first, so that where all share the folder no other writes to that name.
    """
    with contextlib.suppress(FileNotFoundError, ValueError):
        return int(directory.read(name, 32))
    directory.make()
    with contextlib.suppress(FileExistsError):
        directory.write(name, b"%d" % rank, exclusive=True)
        return rank
    for waited in polls(0.001):
        # NFS may go on saying that there is no such file for a while.
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int(directory.read(name, 32))
        if waited > _ELECTION_SECONDS:
            break
        with contextlib.suppress(FileExistsError):
            directory.write(name, b"%d" % rank, exclusive=True)
    raise SaveFailed(f"{directory.path(name)} was created, but cannot be read.", rank, directory.path())


def memberships(
    elected: Sequence[int], identities: Sequence[Identity], lifelines: Sequence[Lifeline | None]
) -> list[Membership]:
    """For each rank, from what each read in `elect`. A coordinator watches the others, and they watch it."""
    groups: dict[int, list[int]] = {}
    for rank, winner in enumerate(elected):
        groups.setdefault(winner, []).append(rank)
    found = []
    for rank, winner in enumerate(elected):
        group = groups[winner]
        watched = group[1:] if rank == group[0] else group[:1]
        lines = {peer: line for peer in watched if (line := lifelines[peer])}
        found.append(Membership(group[0], len(group), {peer: identities[peer] for peer in watched}, lines))
    return found
