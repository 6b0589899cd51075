"""The commit protocol.

1. Each rank marks the save as unfinished, durably, and starts its heartbeat.
2. It writes and syncs its data files and its piece table, and then posts a receipt.
3. With every receipt in, the coordinator puts the manifest in place atomically. That is the commit.
4. It removes the checkpoint that this one replaced and those that retention lets go, and then the markers.
   Their going tells the other ranks that the commit is durable.

Files carry the save's id, so an older checkpoint in the same folder stays whole until step 3. A rank that
fails says why in a file, and all give up. Once a rank has posted its receipt, only the coordinator may
delete its files, since only the coordinator knows whether they are committed.
"""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Callable
from types import TracebackType

from engines.catalog import leftovers
from engines.catalog.entries import committed_id, is_linked, saves_in
from engines.catalog.lease import check_lease
from engines.catalog.retention import prune
from engines.commit.incremental import earlier_files
from engines.commit.peer_watch import PeerWatch
from engines.commit.sink import Sink
from engines.commit.spec import Commit, SaveSpec
from engines.errors import CheckpointError, CorruptCheckpoint, SaveFailed
from engines.format import documents, manifest, names, table
from engines.format.checksums import digest
from engines.format.manifest import Part
from engines.format.table import FileSpec
from engines.runtime.control import Abandoned, Failure
from engines.runtime.waiting import polls

log = logging.getLogger("engines")
_LOOK_SECONDS = 0.1
_UNTIDY_SECONDS = 1.0
_CLEARED = "the folder was cleared by someone else while the save was being written"


class Transaction:
    """One rank's share of one save. Leaving the `with` block without a commit undoes it."""

    def __init__(self, ticket: SaveSpec, on_visible: Callable[[], None] | None = None) -> None:
        """`on_visible` is called once another job would see that this save is in flight."""
        self._on_visible = on_visible
        self._ticket, self._folder, self._control = ticket, ticket.folder, ticket.control
        self._peers = PeerWatch(ticket)
        self._sinks: dict[int, Sink] = {}
        self._committed = False
        self._posted = True
        """Whether a commit may depend on this rank's files. Unless we wrote them ourselves, it may."""
        self._replaced: set[str] = set()
        base = ticket.base
        directory = ticket.site.directory
        self._earlier = earlier_files(directory.child(base.folder_name), base.id, base.part) if base else {}

    def __enter__(self) -> Transaction:
        self._control.begun, self._posted = True, False
        try:
            if self._ticket.folder_name and is_linked(self._folder):
                raise SaveFailed("it is a link to a folder elsewhere. Remove the link, or save another step")
            try:
                self._start()
            except FileNotFoundError:  # Another save to this folder, clearing up, took it for abandoned.
                self._start()
            if self._on_visible is not None:
                self._on_visible()
            leftovers.mark_unfinished(self._folder, self._ticket.id)
            if self._ticket.coordinates and not self._ticket.site.shared_by_all:
                # Only now is it known that the other nodes committed the save before.
                self._prune()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def _start(self) -> None:
        self._folder.make()
        self._peers.start()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._committed:
            return
        cause = error or SaveFailed("the engine left its transaction without calling commit()")
        failure = self.abort(Failure.of(cause, self._ticket.rank, self._folder.path()))
        if not isinstance(cause, Abandoned) or cause.failure != failure:
            raise Abandoned(failure) from cause

    def create(self, spec: FileSpec, *, direct: bool = True, extension: str | None = None) -> Sink:
        """Start one of the ticket's files. `extension` is for an engine that lays the file out by itself."""
        self._control.advance()
        name = names.data_file(self._ticket.id, self._ticket.rank, spec.slot, extension or "safetensors")
        if spec.slot in self._sinks or names.parse(name) is None or extension == "json":
            raise SaveFailed(f"the engine created {name} twice, or gave it an extension that is not allowed")
        earlier = self._earlier.get(table.first_piece(spec)) if self._earlier else None
        sink = self._sinks[spec.slot] = Sink(
            self._folder, name, spec, self._control, direct=direct, planned=not extension, earlier=earlier
        )
        return sink

    def commit(self) -> Commit:
        """Finish the files, and wait until the checkpoint is committed and durable."""
        ticket, records = self._ticket, []
        for spec in ticket.files:
            if spec.slot not in self._sinks:
                raise SaveFailed(f"the engine did not write file {spec.slot} of this rank")
            self._sinks[spec.slot].finish()
            records.append(self._sinks[spec.slot].record or b"")
            self._control.advance()
        data = table.encode(records, ticket.per_rank)
        self._write_document(names.table_file(ticket.id, ticket.rank), data)
        part = Part(ticket.rank, len(data), digest(data), sum(sink.size for sink in self._sinks.values()))
        written = len(data) + sum(sink.bytes_written for sink in self._sinks.values())
        if ticket.await_turn is not None:
            ticket.await_turn()
        if ticket.coordinates:
            written += self._publish(self._collect(part))
        else:
            self._post(part)
            self._follow()
        return Commit(ticket.id, ticket.folder_name, part, written)

    def salvage(self) -> Commit | None:
        """In place of the `with` block, once the process that ran it has died.

        Carries the save through if that process had done all of this rank's part. Otherwise `None`.
        """
        ticket, part = self._ticket, None
        with contextlib.suppress(OSError, CheckpointError):
            # The receipt first, since it goes only after the manifest has come.
            with contextlib.suppress(FileNotFoundError):
                part = self._receipt(ticket.rank)
            if part is None and self._is_published():
                data = self._folder.read(names.MANIFEST, documents.MAX_BYTES)
                parts = manifest.decode(data, self._folder.path(names.MANIFEST)).parts
                part = next((found for found in parts if found.rank == ticket.rank), None)
        if part is None:
            return None
        if ticket.coordinates:
            self._replaced = self._marked_as_replaced()
            self._conclude()
        else:
            self._follow()
        return Commit(ticket.id, ticket.folder_name, part, part.table_size + part.data_size)

    def abort(self, failure: Failure) -> Failure:
        """Give the save up and clear it away. Returns the first failure that any rank reported."""
        ticket = self._ticket
        self._control.abandon(failure)
        self._peers.stop()
        for sink in self._sinks.values():
            sink.close()
        if not self._posted:
            # First, so that a full disk has room for the report.
            with contextlib.suppress(OSError):
                own = [sink.name for sink in self._sinks.values()]
                self._folder.delete(*own, names.table_file(ticket.id, ticket.rank))
        failure = self._peers.report(failure)
        if not ticket.coordinates:
            self._peers.leave()
            return failure
        try:
            self._peers.await_departures(excused=[failure.rank])
            # Should a temporary resist, the files still go. The markers then stay, for the next sweep.
            with contextlib.suppress(OSError):
                self._folder.drop_unfinished(ticket.id)
            self._folder.sync()
            leftovers.discard(self._folder, ticket.id, lost=not (self._posted and self._is_published()))
            self._clear(self._marked_as_replaced() if self._posted else self._replaced)
        except (OSError, CheckpointError) as error:
            log.debug("The next job will clear what is left in %s: %s", self._folder.path(), error)
        finally:
            with contextlib.suppress(OSError):
                self._folder.delete(names.marker(ticket.id, "beat", ticket.rank))
        return failure

    def _marked_as_replaced(self) -> set[str]:
        """Read from the folder, since the process that set the marks may have died."""
        unfinished = leftovers.unfinished_saves(self._folder)
        return {save for save, writers in unfinished.items() if not writers} - {self._ticket.id}

    def _write_document(self, name: str, data: bytes, owner: str = "") -> None:
        if reason := documents.excess(len(data), data):
            raise SaveFailed(
                f"{name} could never be loaded: {reason}. Keep large values in tensors or numpy arrays"
            )
        self._folder.write(name, data, durable=True, owner=owner)

    def _post(self, part: Part) -> None:
        self._folder.sync()
        self._peers.stop()
        self._control.advance()
        self._posted = True
        self._folder.write(names.marker(self._ticket.id, "receipt", self._ticket.rank), documents.dump(part))

    def _receipt(self, rank: int) -> Part:
        return Part(*json.loads(self._folder.read(names.marker(self._ticket.id, "receipt", rank), 4096)))

    def _follow(self) -> None:
        """Wait for the coordinator's verdict."""
        ticket, folder = self._ticket, self._folder
        receipt, coordinator = names.marker(ticket.id, "receipt", ticket.rank), ticket.site.coordinator
        looked = peeked = waiting = 0.0
        published = False
        for waited in polls(0.02 if folder.remote else 0.0005, 0.25):
            failure = self._control.failure
            if failure is None and waited - looked > _LOOK_SECONDS:
                looked, failure = waited, self._peers.trouble()
            if failure and failure.rank == coordinator and not failure.inferred:
                raise Abandoned(failure)  # Even with a manifest in place: it could not make that durable.
            if folder.exists(receipt):
                waiting = waited
            elif self._is_published():
                break
            elif waited - waiting > _UNTIDY_SECONDS:
                failure = failure or Failure(coordinator, "its writer gave up", folder.path(), inferred=True)
            if failure or waited - peeked > _UNTIDY_SECONDS:
                # The coordinator may have died after its commit, or be unable to remove the receipts.
                peeked, before, published = waited, published, self._is_published()
                if published and (failure or before):
                    folder.sync()
                    break
            if failure:
                raise Abandoned(failure)
            self._control.progress += 1
        self._committed = True

    def _is_published(self) -> bool:
        try:
            return committed_id(self._folder) == self._ticket.id
        except CheckpointError:  # The manifest that this save replaces may be damaged.
            return False

    def _collect(self, own: Part) -> list[Part]:
        ticket, parts = self._ticket, [own]
        awaited = {names.marker(ticket.id, "receipt", rank): rank for rank in ticket.site.peers}
        for _ in polls(0.02 if self._folder.remote else 0.0005, 0.25):
            listing = self._folder.names() if awaited else []
            for name in awaited.keys() & listing:
                parts.append(self._receipt(awaited[name]))
                self._peers.finished.add(awaited.pop(name))
                self._control.advance()
            if names.marker(ticket.id, "failed") in listing and (failure := self._peers.reported()):
                raise Abandoned(failure)
            self._control.advance()
            if not awaited:
                break
        return sorted(parts)

    def _publish(self, parts: list[Part]) -> int:
        ticket, folder = self._ticket, self._folder
        listing = folder.names()
        if names.marker(ticket.id, "pending") not in listing:
            raise SaveFailed(_CLEARED)
        if ticket.site.job is not None:
            check_lease(ticket.site.directory, ticket.site.job)
        # Files that no manifest names are marked only after the commit, as a mark alone makes them leftovers.
        with contextlib.suppress(CorruptCheckpoint):
            self._replaced = saves_in(listing).keys() & {committed_id(folder)}
        data = manifest.encode(ticket.summary, parts, ticket.body)
        # Also makes the names of the new files durable, before the manifest that needs them.
        leftovers.mark_unfinished(folder, *self._replaced, owner=ticket.id)
        self._control.advance()
        self._posted = True
        self._write_document(names.MANIFEST, data, owner=ticket.id)
        # A sweep that took this save for dead just before may have removed its files. Nothing older may go.
        if not folder.exists(names.table_file(ticket.id, ticket.rank)):
            raise SaveFailed(_CLEARED)
        self._conclude()
        return len(data)

    def _conclude(self) -> None:
        self._folder.sync()
        self._committed = True
        self._clear(self._replaced)
        if self._ticket.site.shared_by_all:
            self._prune()
        self._peers.stop()
        self._clear({self._ticket.id})

    def _clear(self, saves: set[str]) -> None:
        for save in saves:
            try:
                leftovers.discard(self._folder, save)
            except (OSError, CheckpointError) as error:
                log.warning("Could not tidy %s: %s", self._folder.path(), error)
                with contextlib.suppress(OSError):  # The other ranks wait for as long as this is there.
                    self._folder.delete(names.marker(save, "beat", self._ticket.rank))

    def _prune(self) -> None:
        ticket, site = self._ticket, self._ticket.site
        if site.job is None or (site.shared_by_all and site.retention.keeps_all):
            return
        try:
            for _ in prune(site.directory, site.retention, ticket.unsound, {ticket.id, *ticket.spare}):
                self._control.progress += 1
        except (OSError, CheckpointError) as error:
            log.warning("Could not remove old checkpoints from %s: %s", site.directory.path(), error)
