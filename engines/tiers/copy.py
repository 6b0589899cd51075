"""Copying a save that is committed in a tier to `checkpoint.directory`, by the usual commit protocol."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from engines.catalog import index
from engines.catalog.entries import list_entries, read_table, reading
from engines.catalog.lease import check_lease
from engines.catalog.leftovers import remove_checkpoint
from engines.catalog.pins import Pinned
from engines.commit.copying import copy_file
from engines.commit.replica import Replica
from engines.commit.spec import Commit, FolderGroup, SaveSpec
from engines.commit.transaction import Transaction
from engines.errors import SaveFailed, printable
from engines.format import documents, manifest, names, table
from engines.format.manifest import Summary
from engines.format.table import FileRecord
from engines.ranks.status import SaveStatus
from engines.ranks.watchdog import Watchdog
from engines.runtime.control import Control, Failure
from engines.runtime.outcome import Outcome
from engines.runtime.workers import Workers
from engines.storage.location import Location
from engines.tiers.replicas.folders import remove_replicas

_STUCK_SECONDS = 15.0
_LOOKS_A_SECOND = 500


class TierCopy(Replica):
    """`specs` are for the directory: one for each saving rank whose files this rank copies from `source`.

    With `find_source`, each saving rank's files come from the folder that it gives.
    """

    def __init__(
        self,
        summary: Summary,
        specs: Sequence[SaveSpec],
        *,
        rank: int,
        tier: FolderGroup,
        source: Location,
        status: SaveStatus,
        inherited: bool = False,
        find_source: Callable[[int, Control], Location] | None = None,
    ) -> None:
        self._folder, self._timeout = specs[0].folder, specs[0].timeout
        look_seconds = max(0.05, specs[0].site.size / _LOOKS_A_SECOND)
        super().__init__(
            summary, rank=rank, path=self._folder.path(), look_seconds=look_seconds, inherited=inherited
        )
        self.directory = specs[0].site.directory
        self.outcome = Outcome(f"Persisting step {self.step}")
        self.commits: dict[int, Commit] = {}
        self._tier, self._source, self._specs, self._status = tier, source, specs, status
        self._find_source = find_source or (lambda rank, control: source)
        self._control = Control()
        self._lock = threading.Lock()
        # Shares take turns at each. One lock for both would keep a share from beginning while another copies.
        self._reading, self._copying = threading.Lock(), threading.Lock()

    def begun_elsewhere(self) -> bool:
        return not self.done() and self._status.noted("begun") > 0

    def start(self, *, threads: int = 4, after: Replica | None = None, incremental: bool = False) -> None:
        with self._lock:
            if self.started or self.done():
                return
            self.started = True
        bases = after.commits if incremental and isinstance(after, TierCopy) else {}
        await_turn = (lambda: after.join(self._control)) if after else None
        specs = [
            replace(
                spec,
                control=self._control,
                await_turn=await_turn,
                base=bases.get(spec.rank),
                board=self._status,
            )
            for spec in self._specs
        ]
        threading.Thread(
            target=self._run, args=(specs, threads), name="zero-ckpt-persist", daemon=True
        ).start()

    def skip(self) -> None:
        with self._lock:
            if not self.started:
                self._end(None)

    def done(self) -> bool:
        return self.outcome.ended.is_set()

    def join(self, control: Control | None = None) -> None:
        progress = self._control.progress
        while not self.outcome.ended.wait(0.05):
            if control is not None and (control.failure or progress != self._control.progress):
                progress = self._control.progress
                control.advance()

    def clear_tier(self) -> None:
        tier = self._tier
        if self.persisted and tier.coordinator == self.rank:
            check_lease(tier.directory, tier.job or "")
            index.forget(tier.directory)
            remove_replicas(tier.directory)
            for entry in list_entries(tier.directory):
                if entry.sequence <= names.sequence_of(self.id):
                    with contextlib.suppress(Pinned):
                        remove_checkpoint(entry.folder, directory=tier.directory)

    def raise_unreported(self) -> None:
        # By the status too, so that all ranks raise in the same call though some are still clearing up.
        if not self.outcome.reported and not self.done() and (failure := self._status.failure()):
            self.outcome.reported = True
            raise self._explain(failure)
        self.outcome.raise_unreported()

    def _run(self, specs: list[SaveSpec], threads: int) -> None:
        cause = f"the copy made no progress for {self._timeout:g} s (checkpoint.timeout)"
        watchdog = Watchdog(
            self._control,
            self._status,
            timeout=self._timeout,
            stalled=lambda: Failure(self.rank, cause, self.path),
            grace=min(self._timeout, _STUCK_SECONDS),
            on_stuck=self._end,
        )
        try:
            self._status.note("begun")
            if failure := self._status.failure():
                self._control.abandon(failure)
            with (
                watchdog,
                Workers(threads, "persist", background=True) as copiers,
                Workers(len(specs), "persist") as shares,
            ):
                shares.each(lambda spec, _: self._copy_share(spec, copiers), specs)
            self.persisted = not self.done()
        except Exception as error:
            self._fail(error)
        finally:
            self._end(None if self.persisted else self._control.failure)

    def _copy_share(self, spec: SaveSpec, copiers: Workers) -> None:
        try:
            with self._reading:
                source = self._find_source(spec.rank, self._control)
                spec, records = self._read_spec(spec, source)
        except Exception as error:
            self._fail(error)
            with Transaction(spec):  # The other ranks have begun theirs, and clear up through this one.
                raise
        with Transaction(spec) as transaction:
            try:
                with self._copying:
                    for record in records:
                        copy_file(transaction, source, record, copiers)
                self.commits[spec.rank] = transaction.commit()
            except Exception as error:
                self._fail(error)  # Now, since clearing up may take a while.
                raise

    def _read_spec(self, spec: SaveSpec, source: Location) -> tuple[SaveSpec, list[FileRecord]]:
        """A rank's files as the tier has them, which is all that an earlier job's save has left."""
        path = source.path(names.MANIFEST)
        with reading(path):
            data = source.read(names.MANIFEST, documents.MAX_BYTES)
        saved = manifest.decode(data, path)
        part = next((part for part in saved.parts if part.rank == spec.rank), None)
        if saved.summary.id != self.id or part is None:
            raise SaveFailed("it was replaced in the tier before it was copied", path=path)
        body = manifest.body_of(data) if spec.coordinates else b""
        data, records = read_table(source, self.id, part)
        files = [record.spec() for record in records]
        return replace(spec, files=files, per_rank=table.per_rank_of(data), body=body), records

    def _fail(self, error: Exception) -> None:
        failure = Failure.of(error, self.rank, self.path)
        self._control.abandon(failure)
        self._status.decide(self._control.failure or failure)

    def _end(self, failure: Failure | None) -> None:
        self._specs = ()
        if self.started:
            self._status.leave()
        self.outcome.end(failure and self._explain(self._status.failure() or failure))

    def _explain(self, failure: Failure) -> SaveFailed:
        cause = printable(" ".join(failure.cause.split()), 4000).rstrip(".")
        return SaveFailed(
            f"Persisting step {self.step} failed on rank {failure.rank} at {failure.path}: {cause}. It is "
            f"committed only in {self._source.path()}, and in any replicas on other nodes. "
            "Keep those folders, which resume() reads, or fix the cause and save again.",
            failure.rank,
            failure.path,
            failure.errno,
        )
