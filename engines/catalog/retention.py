"""Which checkpoints to keep."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from engines.catalog.entries import Entry, is_linked, list_entries
from engines.catalog.leftovers import remove_checkpoint
from engines.errors import UnsupportedVersion
from engines.format import names
from engines.storage.location import Location


@dataclass(frozen=True)
class Retention:
    """A checkpoint stays if any rule keeps it. The newest always stays, and with no rule all do."""

    keep_last: int | None = None
    keep_every: int | None = None
    best_metric: str | None = None
    best_is_max: bool = False
    best_count: int = 1

    @property
    def keeps_all(self) -> bool:
        return (self.keep_last, self.keep_every, self.best_metric) == (None, None, None)

    def expired(self, entries: Sequence[Entry], damaged: Collection[str] = ()) -> list[Entry]:
        """Of entries listed oldest first, those to remove. Damaged ones take no valid one's place."""
        by_step = {entry.step: entry for entry in entries if entry.summary and entry.id not in damaged}
        valid = sorted(by_step.values(), key=lambda entry: entry.sequence)
        if not valid:
            return []
        recent = valid if self.keeps_all else valid[-(self.keep_last or 1) :]
        kept = {entry.name for entry in (*recent, *self._best(valid))}

        def stays(entry: Entry) -> bool:
            if entry.name in kept or entry.id is None or isinstance(entry.problem, UnsupportedVersion):
                return True
            successor = by_step.get(entry.step)
            if successor is not None and successor.sequence > entry.sequence:
                return False
            if self.keeps_all or (self.keep_every and (entry.step or 0) % self.keep_every == 0):
                return True
            # A damaged one may still be worth mending, until enough valid ones have followed it.
            return len(recent) < (self.keep_last or 1) or entry.sequence > recent[0].sequence

        return [entry for entry in entries if not (stays(entry) or is_linked(entry.folder))]

    def _best(self, valid: list[Entry]) -> list[Entry]:
        scored = [
            (-score if self.best_is_max else score, -entry.sequence, index)
            for index, entry in enumerate(valid)
            if entry.summary and (score := entry.summary.metrics.get(self.best_metric or "")) is not None
        ]
        return [valid[index] for _, _, index in sorted(scored)[: self.best_count]] if self.best_metric else []


def marked_damaged(entries: Sequence[Entry]) -> set[str]:
    """The saves that an earlier job found damaged."""
    return {e.id for e in entries if e.id and e.folder.exists(names.marker(e.id, "damaged"))}


def prune(
    directory: Location, retention: Retention, damaged: Collection[str], spare: Collection[str] = ()
) -> Iterator[Entry]:
    """Apply the rules to a directory that the caller owns, and yield each checkpoint once it is removed."""
    entries, last = list_entries(directory), retention.keep_last
    # A spared checkpoint takes the place of one that would have been kept.
    while last and last > 1:
        held = sum(
            entry.id in spare for entry in replace(retention, keep_last=last).expired(entries, damaged)
        )
        if last + held <= (retention.keep_last or 0):
            break
        last -= 1
    for entry in replace(retention, keep_last=last).expired(entries, damaged):
        if entry.id not in spare:
            remove_checkpoint(entry.folder)
            yield entry
