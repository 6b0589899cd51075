"""The commit protocol.

1. Each rank marks the save as unfinished, durably, with a marker of its own.
2. It writes and syncs its data files and then its piece table, and posts a receipt on the board.
3. With every receipt in, the coordinator puts the manifest in place atomically, provided that its job still
   has the lease and that no sweep has fenced the save off. That is the commit, and the verdict says so.
4. It removes the checkpoint that this one replaced and those that retention lets go, and then the markers.

Safety rests on step 3 alone, and on no conclusion about who is alive. Files carry the save's id, so an older
checkpoint in the same folder stays whole until then. Once a rank has written its piece table, only the
coordinator may delete its files, since only the coordinator knows whether they are committed.

Every rank reports the verdict that stands on the board (`board.py`), whatever it has seen itself. A writer
that has outlived its trainer has no board, and goes by files (`peer_watch.py`).
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from types import TracebackType

from engines.catalog import leftovers
from engines.catalog.entries import committed_id, is_linked, saves_in
from engines.catalog.index import Index
from engines.catalog.lease import check_lease
from engines.catalog.pins import is_pinned
from engines.catalog.retention import prune
from engines.commit import readable
from engines.commit.incremental import EarlierFile, earlier_files
from engines.commit.peer_watch import CLEARED, PeerWatch, read_part
from engines.commit.set_aside import set_aside
from engines.commit.sink import Sink
from engines.commit.spec import Commit, SaveSpec
from engines.compression.codec import Workspace
from engines.compression.policy import Policy
from engines.errors import CheckpointError, SaveFailed, UnsupportedVersion
from engines.format import documents, manifest, names, table
from engines.format.manifest import Part
from engines.format.table import FileSpec
from engines.runtime.control import Abandoned, Failure
from engines.runtime.waiting import polls

log = logging.getLogger("engines")
_CACHE_SECONDS = 90.0
"""For how long a client's cache may go on hiding a name that another machine has made."""
_POLLS_A_SECOND = 4000
"""Of all ranks together, since each is a request to their store."""


class Transaction:
    """One rank's share of one save. Leaving the `with` block without a commit undoes it."""

    def __init__(self, ticket: SaveSpec, on_visible: Callable[[], None] | None = None) -> None:
        """`on_visible` is called once another job would see that this save is in flight."""
        self._on_visible = on_visible
        self._ticket, self._control, self._board = ticket, ticket.control, ticket.board
        control = ticket.control
        self._directory = ticket.site.directory.within(ticket.timeout, lambda: control.failure is not None)
        self._folder = self._directory.child(ticket.folder_name) if ticket.folder_name else self._directory
        self._peers = PeerWatch(ticket)
        self._sinks: dict[int, Sink] = {}
        self._committed = False
        self._posted = True
        """Whether a commit may depend on this rank's files. Unless we wrote them ourselves, it may."""
        self._replaced: set[str] = set()
        workspace = Workspace()
        self._policy = Policy(ticket.compression, workspace)
        self._size = sum(spec.size for spec in ticket.files)
        self._earlier: dict[tuple[str, int, int], EarlierFile] = {}
        if base := ticket.base:
            folder = self._directory.child(base.folder_name)
            self._earlier = earlier_files(folder, base.id, base.part, workspace)

    def __enter__(self) -> Transaction:
        self._control.begun, self._posted = True, False
        ticket = self._ticket
        try:
            self._board.verdict()  # A writer in another process makes contact, before anything depends on it.
            self._control.advance()
            if ticket.folder_name and is_linked(self._folder):
                raise SaveFailed("it is a link to a folder elsewhere. Remove the link, or save another step")
            if ticket.coordinates and ticket.site.job is not None:
                Index(self._directory).drop(ticket.folder_name)
            self._start()
            if ticket.coordinates:
                self._folder.write(self._marker("pending"), b"")
            self._folder.sync()
            if self._on_visible is not None:
                self._on_visible()
            if ticket.coordinates and not ticket.site.shared_by_all:
                # Only now is it known that the other nodes committed the save before.
                self._prune()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def _start(self) -> None:
        for waited in polls(0.01, 1):
            try:
                self._folder.make()
                return self._peers.start(self._folder)
            except FileNotFoundError:
                # Another writer, clearing up, took the folder for abandoned, or a cache has yet to show it.
                if waited > min(_CACHE_SECONDS, self._ticket.timeout) or self._control.failure:
                    raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with contextlib.closing(self._board):
            if self._committed:
                self._peers.stop()
                return
            cause = error or SaveFailed("the engine left its transaction without calling commit()")
            failure = self.abort(self._failure(cause))
        if not isinstance(cause, Abandoned) or cause.failure != failure:
            raise Abandoned(failure) from cause

    def create(self, spec: FileSpec, *, direct: bool = True, extension: str | None = None) -> Sink:
        """Start one of the ticket's files. `extension` is for an engine that lays the file out by itself."""
        self._control.advance()
        name = names.data_file(self._ticket.id, self._ticket.rank, spec.slot, extension or "safetensors")
        if spec.slot in self._sinks or names.parse(name) is None or extension in ("json", names.FRAMES):
            raise SaveFailed(f"the engine created {name} twice, or gave it an extension that is not allowed")
        self._policy.settle(self._folder, names.with_extension(name, "probe"), self._size)
        earlier = self._earlier.get(table.first_piece(spec)) if self._earlier else None
        sink = self._sinks[spec.slot] = Sink(
            self._folder,
            name,
            spec,
            self._control,
            direct=direct,
            planned=not extension,
            earlier=earlier if earlier and self._policy.accepts(earlier.record) else None,
            policy=self._policy,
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
        self._policy.conclude()
        data = table.encode(records, ticket.per_rank)
        part = table.part_for(ticket.rank, data, [(sink.size, sink.frames) for sink in self._sinks.values()])
        written = len(data) + sum(sink.bytes_written for sink in self._sinks.values())
        name = names.table_file(ticket.id, ticket.rank)
        _check_size(name, data)
        readable.check_part(ticket, data, part)
        if ticket.await_turn is not None:
            ticket.await_turn()
        self._control.advance()
        if ticket.coordinates:
            self._folder.write(name, data, durable=True)
            written += self._publish(self._collect(part))
        else:
            self._post(name, data, part)
            self._follow()
        return Commit(ticket.id, ticket.folder_name, part, written)

    def salvage(self) -> Commit | None:
        """In place of the `with` block, once the process that ran it has died.

        Carries the save through if that process had done all of this rank's part. Otherwise `None`.
        """
        ticket = self._ticket
        try:
            if ticket.coordinates and not self._is_published():
                return None
            part = read_part(self._folder, ticket.id, ticket.rank)
            self._folder.sync()
        except (OSError, CheckpointError):
            return None
        try:
            if ticket.coordinates:
                self._replaced = self._marked_as_replaced()
                self._conclude()
            else:
                self._board.post_receipt(part)
                self._peers.start()
                self._follow()
        finally:
            self._peers.stop()
        return Commit(ticket.id, ticket.folder_name, part, part.table_size + part.data_size)

    def abort(self, failure: Failure) -> Failure:
        """Give the save up and clear it away. Returns the first failure that any rank reported."""
        ticket = self._ticket
        standing = self._board.decide(failure).failure
        self._control.abandon(failure)
        self._peers.stop()
        for sink in self._sinks.values():
            sink.close()
        if standing is None:  # The engine failed after the commit, which stands.
            return failure
        if not self._posted:
            # First, so that a full disk has room for the report.
            with contextlib.suppress(OSError):
                own = [sink.name for sink in self._sinks.values()]
                self._folder.delete(*own, names.table_file(ticket.id, ticket.rank))
        # For writers that have no board. One rank speaks, since some stores limit the writes to a name.
        speaks = ticket.coordinates if standing.inferred else standing.rank == ticket.rank
        if speaks and ticket.site.peers:
            with contextlib.suppress(OSError):
                self._folder.write(self._marker("failed"), standing.encode(), exclusive=True)
        try:
            if ticket.coordinates:
                self._undo(standing)
            else:
                self._depart()
        except (OSError, CheckpointError) as error:
            log.debug("The next job will clear what is left in %s: %s", self._folder.path(), error)
        self._board.post_departure(ticket.rank)
        return standing

    def _undo(self, failure: Failure) -> None:
        ticket = self._ticket
        try:
            writing = self._peers.await_departures(failure)
            # Should a temporary resist, the files still go. The markers then stay, for the next sweep.
            with contextlib.suppress(OSError):
                self._folder.drop_unfinished(ticket.id)
            self._folder.sync()
            lost = not (self._posted and self._is_published())
            leftovers.discard(self._folder, ticket.id, lost=lost, writing=writing)
            self._clear(self._marked_as_replaced() if self._posted else self._replaced)
        finally:
            with contextlib.suppress(OSError):
                self._folder.delete(self._marker("beat", ticket.rank))

    def _depart(self) -> None:
        """Leave no marker that names a living process, and no file without a marker."""
        ticket, folder = self._ticket, self._folder
        beat, failed = self._marker("beat", ticket.rank), self._marker("failed")
        own = names.table_file(ticket.id, ticket.rank).removesuffix(".json")
        listing = [name for name in folder.names() if name.startswith(ticket.id)]
        if any(name.startswith((f"{own}.", f"{own}-")) for name in listing):
            if self._is_published():
                return
            folder.write(self._marker("left", ticket.rank), b"")
            listing.append(own)
        if listing:
            folder.sync()
            # After the coordinator has cleared up, the last to come takes the rest.
            folder.delete(beat, *([failed] if set(listing) <= {beat, failed} else []))
        folder.remove_if_empty()

    def _marker(self, kind: str, rank: int | None = None) -> str:
        return names.marker(self._ticket.id, kind, rank)

    def _failure(self, error: BaseException) -> Failure:
        return Failure.of(error, self._ticket.rank, self._folder.path())

    def _marked_as_replaced(self) -> set[str]:
        """Read from the folder, since the process that set the marks may have died."""
        unfinished = leftovers.unfinished_saves(self._folder)
        return {save for save, writers in unfinished.items() if not writers} - {self._ticket.id}

    def _waits(self) -> Iterator[float]:
        """The turns of a wait for other ranks."""
        pause = 0 if self._ticket.coordinates else self._ticket.site.size / _POLLS_A_SECOND
        self._peers.waiting = True
        return polls(max(0.0005, pause / 4), max(0.05, pause))

    @contextlib.contextmanager
    def _unless_committed(self) -> Iterator[None]:
        """Another rank may have found the file all the same, made its name durable, and gone on."""
        try:
            yield
        except OSError as error:
            if self._board.decide(self._failure(error)).failure is not None:
                raise

    def _post(self, name: str, data: bytes, part: Part) -> None:
        self._posted = True
        with self._unless_committed():
            self._folder.write(name, data, durable=True)
            self._folder.sync()
        self._board.post_receipt(part)

    def _follow(self) -> None:
        """Wait for the verdict, and after a commit until the coordinator has tidied up."""
        for _ in self._waits():
            trouble, verdict = self._control.failure or self._peers.trouble, self._board.verdict()
            if verdict is None and trouble is not None:
                verdict = self._board.decide(None if self._committed_despite(trouble) else trouble)
            if verdict is not None and verdict.failure is not None:
                raise Abandoned(verdict.failure)
            if verdict is not None and (trouble or self._board.noted("tidied")):
                break
        self._committed = True

    def _committed_despite(self, trouble: Failure) -> bool:
        """The coordinator may have died after its commit, or have had no board to tell of it."""
        if trouble.rank == self._ticket.site.coordinator and not trouble.inferred:
            return False  # Even with a manifest in place: it could not make that durable.
        with contextlib.suppress(OSError):
            if self._is_published():
                self._folder.sync()
                return True
        return False

    def _is_published(self) -> bool:
        try:
            return committed_id(self._folder) == self._ticket.id
        except CheckpointError:  # The manifest that this save replaces may be damaged.
            return False

    def _collect(self, own: Part) -> list[Part]:
        parts, expected = self._peers.parts, len(self._ticket.site.peers)
        for _ in self._waits() if expected else ():
            parts.update({part.rank: part for part in self._board.receipts()})
            verdict = self._board.verdict()
            if failure := (verdict and verdict.failure) or self._control.failure:
                raise Abandoned(failure)
            if len(parts) == expected:
                break
        self._peers.waiting = False
        return sorted([own, *parts.values()])

    def _publish(self, parts: list[Part]) -> int:
        ticket, folder = self._ticket, self._folder
        data = manifest.encode(manifest.as_stored(ticket.summary, parts), parts, ticket.body)
        _check_size(names.MANIFEST, data)
        readable.check_manifest(ticket, data)
        vacant = False
        # Files that no manifest names are marked only after the commit, as a mark alone makes them leftovers.
        try:
            if earlier := committed_id(folder):
                self._replaced = saves_in(folder.names()).keys() & {earlier} - {ticket.id}
            vacant = earlier is None
        except UnsupportedVersion:
            raise
        except CheckpointError as error:
            log.debug("Saving over a manifest that cannot be read: %s", error)
        if self._replaced:
            self._check_standing()  # The mark is no business of a job that has lost the directory.
        # Also makes the names of the new files durable, before the manifest that needs them.
        leftovers.mark_unfinished(folder, *self._replaced, owner=ticket.id)
        for save in self._replaced if ticket.folder_name else ():
            if is_pinned(self._directory, save):
                aside = names.step_folder(ticket.summary.step or 0, names.sequence_of(save))
                set_aside(save, folder, self._directory.child(aside), self._control)
        self._posted = True
        with self._unless_committed():
            if folder.remote:
                self._put_manifest(data, vacant=vacant)
            else:
                self._write_manifest(data)
            folder.sync()
        self._conclude()
        return len(data)

    def _write_manifest(self, data: bytes, *, exclusive: bool = False) -> None:
        owner, check = self._ticket.id, self._check_standing
        self._folder.write(
            names.MANIFEST, data, durable=True, exclusive=exclusive, owner=owner, provided=check
        )

    def _put_manifest(self, data: bytes, *, vacant: bool) -> None:
        """An object store has no temporary to fence off, so a sweep can come after the last check."""
        ticket, folder = self._ticket, self._folder
        before = folder.read(names.MANIFEST, documents.MAX_BYTES) if self._replaced else None
        try:
            # Under a lease, only a job that has taken over can have filled the folder since.
            self._write_manifest(data, exclusive=vacant and ticket.site.job is not None)
        except FileExistsError:
            raise SaveFailed(CLEARED) from None
        if not folder.exists(names.table_file(ticket.id, ticket.rank)):
            if before is not None and self._is_published():
                folder.write(names.MANIFEST, before)
            elif vacant and self._is_published():
                folder.delete(names.MANIFEST)
            raise SaveFailed(CLEARED)

    def _check_standing(self) -> None:
        """The last word before the manifest goes in."""
        ticket, site = self._ticket, self._ticket.site
        if site.job is not None:
            check_lease(self._directory, site.job)
        for waited in polls(1, 1):
            self._control.advance()
            listing = set(self._folder.names())
            if self._marker("failed") in listing or self._marker("pending") not in listing:
                reported = self._peers.reported()
                raise Abandoned(reported) if reported else SaveFailed(CLEARED)
            # A sweep before the coordinator had begun would have taken only the others' files and markers.
            if all({self._marker("beat", rank), self._marker("left", rank)} & listing for rank in site.peers):
                return
            if waited > min(_CACHE_SECONDS, ticket.timeout):
                raise SaveFailed(CLEARED)

    def _conclude(self) -> None:
        if failure := self._board.decide(None).failure:
            raise Abandoned(failure)
        self._committed = True
        self._clear(self._replaced)
        if self._ticket.site.shared_by_all:
            self._prune()
        self._peers.stop()
        self._clear({self._ticket.id})
        self._board.note("tidied")

    def _clear(self, saves: set[str]) -> None:
        for save in saves:
            try:
                leftovers.discard(self._folder, save)
            except (OSError, CheckpointError) as error:
                log.warning("Could not tidy %s: %s", self._folder.path(), error)
                with contextlib.suppress(OSError):  # Other jobs wait for as long as this is there.
                    self._folder.delete(names.marker(save, "beat", self._ticket.rank))

    def _prune(self) -> None:
        ticket, site, directory = self._ticket, self._ticket.site, self._directory
        if site.job is None:
            return
        try:
            index, spare = Index(directory, ticket.id), {ticket.id, *ticket.spare, *ticket.replicated}
            if not (site.shared_by_all and site.retention.keeps_all):
                for _ in prune(directory, site.retention, ticket.unsound, spare, site.job, index):
                    self._control.progress += 1
            elif index.in_use:
                index.record(index.entries(site.job), site.job)
        except (OSError, CheckpointError) as error:
            log.warning("Could not remove old checkpoints from %s: %s", directory.path(), error)


def _check_size(name: str, data: bytes) -> None:
    if reason := documents.excess(len(data), data):
        raise SaveFailed(
            f"{name} could never be loaded: {reason}. Keep large values in tensors or numpy arrays"
        )
