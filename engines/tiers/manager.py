"""The core's side of a tier: handing the engine what it may persist, and raising what went wrong."""

from __future__ import annotations

import contextlib
import secrets
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from engines.catalog.entries import Entry, list_entries
from engines.catalog.lease import has_live_owner
from engines.catalog.liveness import Identity
from engines.catalog.ticket import Site, Ticket
from engines.engine import Engine
from engines.errors import CheckpointWarning, DirectoryInUse, SaveFailed, StorageError
from engines.format import names
from engines.ranks.status import Notices
from engines.ranks.team import Team
from engines.saving.destination import Claim
from engines.storage.location import Location
from engines.tiers import sequence_ranges
from engines.tiers.replica import Replica


class Replicas:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._open: list[Replica] = []
        self._last: tuple[Replica, Site] | None = None

    @property
    def failed(self) -> bool:
        return any(replica._error and not replica._reported for replica in self._open)

    def raise_unreported(self) -> None:
        self._open = [r for r in self._open if not r.done() or (r._error and not r._reported)]
        for replica in self._open:
            replica._raise_unreported()

    @contextlib.contextmanager
    def proposing(self, engine: Engine) -> Iterator[None]:
        """Tell the engine of a save that ends before it gets to `write`."""
        try:
            yield
        except BaseException:
            engine.ended(None)
            raise

    def attach(self, ticket: Ticket, team: Team) -> None:
        """Give a ticket for a tier its replica."""
        if (onward := ticket.onward) is None:
            return
        if not onward.site.whole:
            raise SaveFailed(
                f"{onward.site.directory.path()} is not shared by all ranks, so they cannot persist a tier's "
                "checkpoints there. Set checkpoint.directory to shared storage, or choose another engine."
            )
        alarm = Notices(team, f"{ticket.id}/persist")
        replica = Replica(ticket.summary, team.rank, ticket.site, ticket.folder, onward.site, [onward], alarm)
        ticket.replica, self._last = replica, (replica, onward.site)
        self._open.append(replica)

    def close(self) -> None:
        if self._last is not None and self._last[0].persisted and self._last[0].rank == 0:
            with contextlib.suppress(OSError):
                sequence_ranges.release(self._last[1].directory, names.sequence_of(self._last[0].id))

    def inherit(
        self,
        team: Team,
        tier: Location,
        directory: Location,
        step: int,
        damaged: Collection[str],
        claim: Callable[[], Claim],
    ) -> Replica | None:
        """Collective, after a resume: the replica of that step, if a job ended before persisting it."""
        own: dict[str | None, Entry] = {}

        def sound(location: Location) -> list[Entry]:
            return [e for e in list_entries(location) if e.summary and e.step == step and e.id not in damaged]

        def report() -> Any:
            own.update((entry.id, entry) for entry in sound(tier))
            held = {
                save: list(entry.summary.ranks or range(entry.summary.world_size))
                for save, entry in own.items()
                if entry.summary
            }
            return Identity.own(), held

        def decide(reports: list[Any]) -> Any:
            save = max((save for _, held in reports for save in held), key=names.sequence_of, default=None)
            if save is None or any(e.sequence >= names.sequence_of(save) for e in sound(directory)):
                return None
            if has_live_owner(directory):
                return None
            # A job gives up its reservation only once its last save is in the directory.
            newest = max((entry.sequence for entry in list_entries(directory)), default=0)
            removed = newest < names.sequence_of(save) and not sequence_ranges.reserved(directory)
            copiers = _deal([held.get(save, []) for _, held in reports])
            return save, copiers, [who for who, _ in reports], removed, secrets.token_hex(4)

        try:
            if not (found := team.agree("resume() (the tier)", self._timeout, report, decide)):
                return None
            save, copiers, identities, removed, attempt = found
            if removed:
                warnings.warn(
                    f"Resumed step {step} from {tier.path()}, but it looks removed from {directory.path()}, "
                    "where it will now be copied. To go back or to start afresh, remove it from both, on "
                    "every node.",
                    CheckpointWarning,
                    stacklevel=5,
                )
            claimed = claim()
        except DirectoryInUse:
            return None  # That job will persist its own saves.
        except (SaveFailed, StorageError) as error:
            warnings.warn(f"Step {step} stays in the tier alone. {error}", CheckpointWarning, stacklevel=5)
            return None
        near, far = claimed.sites
        if not far.whole:
            return None  # The first save refuses this.
        entry, tickets = own.get(save), []
        summary = entry.summary if entry else None
        trainers = {rank: Identity(*identities[copier]) for rank, copier in enumerate(copiers)}
        for rank in (rank for rank, copier in enumerate(copiers) if copier == team.rank):
            peers = {0: trainers[0]} if rank else {peer: who for peer, who in trainers.items() if peer}
            site, folder = replace(far, size=len(copiers), peers=peers), names.step_folder(step)
            if summary is not None:
                whole, doubted = replace(summary, ranks=None), claimed.doubted()
                tickets.append(Ticket(save, rank, site, folder, (), b"", whole, b"", self._timeout, doubted))
        if entry is None or summary is None or not tickets:
            return None  # The ranks that copy see to it that the tier keeps the save.
        alarm = Notices(team, f"{save}/persist-{attempt}")
        self._open.append(
            Replica(summary, team.rank, near, entry.folder, far, tickets, alarm, inherited=True)
        )
        return self._open[-1]


def _deal(held: list[list[int]]) -> list[int]:
    """For each rank of the job that saved, the rank of this one that copies its files."""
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
