"""Which checkpoints to keep, and removing the others."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from engines.catalog.divergence import Divergence, judge_all, last_finite
from engines.catalog.entries import Entry, is_linked, names_in
from engines.catalog.index import Index
from engines.catalog.leftovers import discard, remove_checkpoint
from engines.catalog.pins import Pinned, is_pinned, pinned_among
from engines.catalog.recorded import recorded_in
from engines.errors import CheckpointError, CorruptCheckpoint
from engines.format import names
from engines.storage.location import Location

log = logging.getLogger("engines")
_RETRIES_A_PRUNE = 2
_undeletable: dict[tuple[str, str | None], None] = {}
"""The folders and saves that this process has failed to remove, in the order in which to try them again."""


@dataclass(frozen=True)
class Retention:
    """A checkpoint stays if any rule keeps it. With no rule all do.

    The newest always stays, and so do the newest that has not diverged and those that are pinned.
    """

    keep_last: int | None = None
    keep_every: int | None = None
    best_metric: str | None = None
    best_is_max: bool = False
    best_count: int = 1
    best_pending: int = 0
    """How many of the newest that lack the metric wait for it to be recorded."""
    never_loaded: bool = False
    """The job may have been started on another run's directory, whose higher steps must then stay."""

    @property
    def keeps_all(self) -> bool:
        return (self.keep_last, self.keep_every, self.best_metric) == (None, None, None)

    def expired(
        self, entries: Sequence[Entry], damaged: Collection[str] = (), job: str | None = None
    ) -> list[Entry]:
        """Of entries listed oldest first, those for `job` to remove. Damaged ones displace no valid one."""
        if self.never_loaded and job is not None:
            reached = max((e.step or 0 for e in entries if e.id and e.id.endswith(f"-{job}")), default=-1)
            entries = [entry for entry in entries if (entry.step or 0) <= reached]
        by_step = {entry.step: entry for entry in entries if entry.summary and entry.id not in damaged}
        valid = sorted(by_step.values(), key=lambda entry: entry.sequence)
        if not valid:
            return []
        verdicts = judge_all([entry.summary for entry in valid if entry.summary])
        recent = valid if self.keeps_all else valid[-(self.keep_last or 1) :]
        finite = [valid[index] for index in last_finite(verdicts)]
        best = (
            best_first(valid, verdicts, self.best_metric, is_max=self.best_is_max) if self.best_metric else []
        )
        kept = {entry.name for entry in (*recent, *finite, *best[: self.best_count], *self._pending(valid))}

        def stays(entry: Entry) -> bool:
            # One that is unread for another reason than damage may be the best, or the last finite one.
            unknown = entry.problem is not None and not isinstance(entry.problem, CorruptCheckpoint)
            if entry.name in kept or entry.pinned or entry.id is None or unknown:
                return True
            successor = by_step.get(entry.step)
            if successor is not None and successor.sequence > entry.sequence:
                return False
            if self.keeps_all or (self.keep_every and (entry.step or 0) % self.keep_every == 0):
                return True
            # A damaged one may still be worth repairing, until enough valid ones have followed it.
            return len(recent) < (self.keep_last or 1) or entry.sequence > recent[0].sequence

        return [entry for entry in entries if not (stays(entry) or is_linked(entry.folder))]

    def _pending(self, valid: list[Entry]) -> list[Entry]:
        return [entry for entry in reversed(valid) if self.best_metric not in entry.metrics][
            : self.best_pending
        ]


def best_first(
    valid: Sequence[Entry], verdicts: Sequence[Divergence], metric: str, *, is_max: bool
) -> list[Entry]:
    """Those with the metric. Diverged weights come after all finite ones, even with a loss of 0."""
    scored = [
        (verdict.in_tensors, -score if is_max else score, -entry.sequence, index)
        for index, (entry, verdict) in enumerate(zip(valid, verdicts, strict=True))
        if (score := entry.metrics.get(metric)) is not None
    ]
    return [valid[index] for *_, index in sorted(scored)]


def annotated(
    entries: Sequence[Entry], directory: Location, listing: list[str] | None = None, *, metrics: bool = True
) -> list[Entry]:
    """The entries with their pins and their recorded metrics. `listing` is a recent one of the directory."""
    listing = names_in(directory) if listing is None else listing
    pinned, recorded = pinned_among(listing), recorded_in(directory, listing) if metrics else {}
    return [
        replace(entry, pinned=entry.id in pinned, recorded=recorded.get(entry.id, {}))
        if entry.id is not None and (entry.id in pinned or entry.id in recorded)
        else entry
        for entry in entries
    ]


def marked_damaged(entries: Sequence[Entry]) -> set[str]:
    """The saves that an earlier job found damaged."""
    unknown = [entry for entry in entries if not entry.indexed]
    return {e.id for e in unknown if e.id and e.folder.exists(names.marker(e.id, "damaged"))}


def prune(
    directory: Location,
    retention: Retention,
    damaged: Collection[str],
    spare: Collection[str] = (),
    job: str | None = None,
    index: Index | None = None,
) -> Iterator[Entry]:
    """Apply the rules to a directory that `job` owns, and yield each checkpoint once it is removed."""
    index = index or Index(directory)
    entries = annotated(index.entries(job), directory, index.listing, metrics=bool(retention.best_metric))
    expired, last = retention.expired(entries, damaged, job), retention.keep_last
    # A spared checkpoint takes the place of one that would have been kept.
    while last and last > 1 and last + sum(e.id in spare for e in expired) > (retention.keep_last or 0):
        last -= 1
        expired = replace(retention, keep_last=last).expired(entries, damaged, job)
    going = {entry.name: entry for entry in expired if entry.id not in spare}
    index.record([entry for entry in entries if entry.name not in going], job or "0" * 8)
    yield from _remove_each(list(going.values()), directory)


def remove(entry: Entry, directory: Location) -> None:
    """Also on a disk with no room for one more file. Raises `Pinned` if it was pinned since it was listed."""
    try:
        remove_checkpoint(entry.folder, entry.id if entry.summary else None, directory=directory)
    except OSError as error:
        if not is_full(error) or entry.folder.remote or entry.id is None:
            raise
        # One rename both ends the checkpoint and marks its files as leftovers.
        manifest, marker = map(entry.folder.path, (names.MANIFEST, names.marker(entry.id, "pending")))
        with contextlib.suppress(FileNotFoundError):
            os.replace(manifest, marker)
            if is_pinned(directory, entry.id):
                os.replace(marker, manifest)
                raise Pinned(f"{entry.folder.path()} is pinned, and stays.") from None
        discard(entry.folder, entry.id)


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def _remove_each(entries: list[Entry], directory: Location) -> Iterator[Entry]:
    """One that cannot be removed stops no other. Few of those are tried again, however many there are."""
    by_key = {(entry.folder.path(), entry.id): entry for entry in entries}
    again = [key for key in tuple(_undeletable) if key in by_key][:_RETRIES_A_PRUNE]
    for key in [*(key for key in by_key if key not in _undeletable), *again]:
        _undeletable.pop(key, None)
        try:
            remove(by_key[key], directory)
        except Pinned:
            pass
        except (OSError, CheckpointError) as error:
            _undeletable[key] = None
            if key not in again:
                log.warning("%s cannot be removed, and stays. Others are still pruned. %s", key[0], error)
        else:
            yield by_key[key]
