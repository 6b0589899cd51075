"""Copying a save that is committed in a tier to `checkpoint.directory`, by the usual commit protocol."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from engines.catalog.control import Abandoned, Control, Failure
from engines.catalog.debris import remove_checkpoint
from engines.catalog.entries import list_entries, reading
from engines.catalog.incremental import EarlierFile
from engines.catalog.lease import check_lease
from engines.catalog.liveness import Ticker
from engines.catalog.ticket import Commit, Site, Ticket
from engines.catalog.transaction import Transaction
from engines.errors import SaveFailed, printable
from engines.format import documents, manifest, names, table
from engines.format.manifest import Part, Summary
from engines.format.table import FileRecord, FileSpec
from engines.storage.location import Location
from engines.storage.memory import round_up
from engines.workers import Workers

log = logging.getLogger("engines")
_BLOCK = 4 << 20
_STUCK_SECONDS = 15.0
_LOOKS_A_SECOND = 500


class Alarm(Protocol):
    """Carries the failure of a rank that cannot write to the directory. No commit depends on it."""

    def post(self, failure: Failure) -> None: ...

    def failure(self) -> Failure | None: ...


class Replica:
    """This rank's share in persisting one save. Either every rank starts it, or every rank skips it."""

    def __init__(
        self,
        summary: Summary,
        rank: int,
        tier: Site,
        source: Location,
        site: Site,
        tickets: Sequence[Ticket],
        alarm: Alarm,
        *,
        inherited: bool = False,
    ) -> None:
        """`tickets` are for `site`: one for each saving rank whose files this rank copies from `source`."""
        self.id, self.step, self.metrics = summary.id, summary.step or 0, summary.metrics
        self.rank, self.inherited = rank, inherited
        """An inherited save is an earlier job's, which `resume()` found in the tier alone."""
        self.look_seconds = max(0.5 if site.directory.remote else 0.05, site.size / _LOOKS_A_SECOND)
        """How often to call `begun_elsewhere()`, so that all ranks together do not swamp the storage."""
        self._folder = site.directory.child(names.step_folder(self.step))
        self.path = self._folder.path()
        self.persisted = self.started = False
        self._tier, self._source, self._tickets, self._alarm = tier, source, tickets, alarm
        self._control, self._ended = Control(), threading.Event()
        self._commits: dict[int, Commit] = {}
        self._error: SaveFailed | None = None
        self._reported = False
        self._lock = threading.Lock()

    def begun_elsewhere(self) -> bool:
        """Whether another rank has started, and so waits for this one."""
        return self._alarm.failure() is not None or self._visible()

    def start(self, *, threads: int = 4, after: Replica | None = None, incremental: bool = False) -> None:
        """Copy in the background, verified. It commits once `after` has ended, and may link its files."""
        with self._lock:
            if self.started or self.done():
                return
            self.started = True
        tickets = [replace(ticket, control=self._control) for ticket in self._tickets]
        if after is not None:
            for ticket in tickets:
                ticket.await_turn = lambda: after.join(self._control)
                ticket.base = after._commits.get(ticket.rank) if incremental else None
        threading.Thread(
            target=self._run, args=(tickets, threads), name="zero-ckpt-persist", daemon=True
        ).start()

    def skip(self) -> None:
        """Rule the copy out, unless it has started."""
        with self._lock:
            if not self.started:
                self._tickets = ()
                self._ended.set()

    def done(self) -> bool:
        """Whether it is persisted, skipped or failed."""
        return self._ended.is_set()

    def join(self, control: Control | None = None) -> None:
        """Block until `done()`. The core raises a failure. A save that waits here passes its `control`."""
        progress = self._control.progress
        while not self._ended.wait(0.05):
            if control is not None and (control.failure or progress != self._control.progress):
                progress = self._control.progress
                control.advance()

    def clear_tier(self) -> None:
        """Once this is persisted: remove it and all older saves from the tier."""
        tier = self._tier
        if self.persisted and tier.coordinator == self.rank:
            check_lease(tier.directory, tier.job or "")
            for entry in list_entries(tier.directory):
                if entry.sequence <= names.sequence_of(self.id):
                    remove_checkpoint(entry.folder)

    def _visible(self) -> bool:
        try:
            return self._folder.exists(names.marker(self.id, "pending"))
        except OSError:
            return False

    def _run(self, tickets: list[Ticket], threads: int) -> None:
        progress, moved_at, timeout = -1, 0.0, max((ticket.timeout for ticket in tickets), default=0)

        def supervise() -> None:
            nonlocal progress, moved_at
            if progress != self._control.progress:
                progress, moved_at = self._control.progress, time.monotonic()
            quiet = time.monotonic() - moved_at
            if quiet > timeout:
                cause = f"the copy made no progress for {timeout:g} s (checkpoint.timeout)"
                self._fail(Failure(self.rank, cause, self.path))
            elif failure := self._alarm.failure():
                self._control.abandon(failure)
            if quiet > timeout + min(timeout, _STUCK_SECONDS):
                # Its thread is stuck in a call. Should that return, it will find itself abandoned.
                self._end()

        ticker = Ticker(supervise, self.look_seconds)
        try:
            # With no files to clear away, joining a copy that has failed would only leave some.
            if (failure := self._alarm.failure()) and not self._visible():
                raise Abandoned(failure)
            turn = threading.Lock()
            with (
                Workers(threads, "persist", background=True) as copiers,
                Workers(max(len(tickets), 1), "persist") as shares,
            ):
                shares.each(lambda ticket, _: self._share(ticket, copiers, turn), tickets)
            self.persisted = not self.done()
        except Exception as error:
            self._fail(Failure.of(error, self.rank, self.path))
        finally:
            ticker.stop()
            self._end()

    def _share(self, ticket: Ticket, copiers: Workers, turn: threading.Lock) -> None:
        with Transaction(ticket) as transaction:
            try:
                with turn:
                    files = self._complete(ticket)
                    for spec, record in zip(ticket.files, files, strict=True):
                        self._copy(transaction, spec, record, copiers)
                self._commits[ticket.rank] = transaction.commit()
            except Exception as error:
                # Now, since clearing up may take a while.
                self._fail(Failure.of(error, self.rank, self.path))
                raise

    def _complete(self, ticket: Ticket) -> list[FileRecord]:
        """Fill the ticket in from the tier, which is all that an earlier job's save has left."""
        path = self._source.path(names.MANIFEST)
        with reading(path):
            data = self._source.read(names.MANIFEST, documents.MAX_BYTES)
        saved = manifest.decode(data, path)
        part: Part | None = next((part for part in saved.parts if part.rank == ticket.rank), None)
        if saved.summary.id != self.id or part is None:
            raise SaveFailed("it was replaced in the tier before it was copied", path=path)
        if ticket.coordinates:
            # The body follows the lines of the checksums, the summary and the parts.
            ticket.body = data.split(b"\n", 3)[3].removesuffix(b"}\n")
        name = names.table_file(self.id, ticket.rank)
        with reading(self._source.path(name)):
            data = self._source.read(name, part.table_size + 1)
        files = table.decode(data, part, self._source.path(name)).files
        ticket.per_rank = data.removesuffix(b"}\n").rpartition(b"\n")[2]
        ticket.files = [
            FileSpec(_slot(file.name), file.size, file.offsets, documents.dump(file.pieces)) for file in files
        ]
        return files

    def _copy(self, transaction: Transaction, spec: FileSpec, record: FileRecord, copiers: Workers) -> None:
        extension = record.name.rpartition(".")[2]
        sink = transaction.create(spec, extension=None if extension == "safetensors" else extension)
        with contextlib.closing(EarlierFile(self._source, record, threading.local())) as file:
            blocks = sink.blocks(round_up(_BLOCK, record.chunk))
            copiers.each(lambda block, _: sink.write(block[0], file.read(*block)), blocks)
        sink.finish(record.offsets)

    def _fail(self, failure: Failure) -> None:
        self._control.abandon(failure)
        self._alarm.post(self._control.failure or failure)

    def _end(self) -> None:
        failure = None if self.persisted else self._alarm.failure() or self._control.failure
        with self._lock:
            if not self.done():
                self._tickets = ()
                if failure is not None:
                    self._error = self._explain(failure)
                    log.error("%s", self._error)
                self._ended.set()

    def _explain(self, failure: Failure) -> SaveFailed:
        cause = printable(" ".join(failure.cause.split()), 4000).rstrip(".")
        return SaveFailed(
            f"Persisting step {self.step} failed on rank {failure.rank} at {failure.path}: {cause}. It is "
            f"committed only in {self._source.path()}, and is lost with that. Mend the cause and save again.",
            failure.rank,
            failure.path,
            failure.errno,
        )

    def _raise_unreported(self) -> None:
        # By the alarm too, so that all ranks raise in the same call though some are still clearing up.
        if not self._reported and not self.done() and (failure := self._alarm.failure()):
            self._reported = True
            raise self._explain(failure)
        if self._error is not None and not self._reported:
            self._reported = True
            raise self._error

    def _wait(self, timeout: float | None) -> bool:
        if not self._ended.wait(timeout):
            raise TimeoutError(f"Step {self.step} is not yet persisted after {timeout:g} s.")
        if self._error is not None:
            self._reported = True
            raise self._error
        return self.persisted


def _slot(name: str) -> int:
    return int(name.partition("-rank")[2].partition(".")[0].partition("-")[2] or 0)
