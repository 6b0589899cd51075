"""Listing a directory in which a running job may be saving and pruning."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from engines.catalog.divergence import judge_all
from engines.catalog.entries import Entry, saves_in, steps_in, unreadable
from engines.catalog.index import Index
from engines.errors import CheckpointNotFound, warn
from engines.format import names
from engines.runtime.waiting import polls
from engines.storage.location import Location

_ATTEMPTS = 3


def list_at_rest(index: Index) -> list[Entry]:
    """The entries if every step folder that was named holds a valid checkpoint, and otherwise none.

    Then nothing has overtaken the look, so an object store need not be asked for the names again.
    """
    entries = index.entries()
    valid = {entry.name for entry in entries if entry.summary}
    return entries if valid == steps_in(index.listing).keys() else []


def list_beside_writer(
    directory: Location, look: Callable[[Location], list[Entry]], timeout: float
) -> list[Entry]:
    """The names and the manifests are not read at one instant, and all that was named may be pruned between.

    So "there is none" and "the newest is damaged" are believed only if nothing changed around the look.
    """
    before = None
    for attempt, waited in enumerate(polls(0.001, 1), 1):
        entries = look(directory)
        after = _saves(directory, entries)
        if after is not None and after == before:
            break
        finished = {
            save for saves in (after or {}).values() for save, unfinished in saves.items() if not unfinished
        }
        overtaken = not finished <= {entry.id for entry in entries}
        # A job may save faster than this can list, so a valid checkpoint need not be the very newest.
        if entries and entries[-1].summary and (not overtaken or attempt >= _ATTEMPTS):
            break
        if waited > timeout:
            raise CheckpointNotFound(
                f"Checkpoints in {directory.path()} are removed faster than they are listed."
            )
        before = after
    return entries


def _saves(directory: Location, entries: list[Entry]) -> dict[str, dict[str, bool]] | None:
    """The saves in the step folders that are not valid. `None` if a listed folder has gone."""
    valid, found = {entry.name for entry in entries if entry.summary}, {}
    try:
        for name in directory.names():
            if names.folder_step(name) is not None and name not in valid:
                folder = directory.child(name)
                if folder.remote or os.path.isdir(folder.path()):
                    found[name] = saves_in(folder.names())
                elif not os.path.lexists(folder.path()):
                    return None
    except OSError as error:
        raise unreadable(directory.path(), error) from error
    return found


def mention_divergence(listed: Iterable[Entry], step: int) -> None:
    """After a resume from `step`: a job that restarts by itself would otherwise train on NaN in silence."""
    saves = {entry.sequence: entry.summary for entry in listed if entry.summary}
    summaries = [saves[sequence] for sequence in sorted(saves)]
    verdicts = judge_all(summaries)
    if summaries and summaries[-1].step == step and any(verdicts[-1]):
        finite = [summary for summary, verdict in zip(summaries, verdicts, strict=True) if not any(verdict)]
        warn(
            f"Step {step} looks diverged: {verdicts[-1]}. It was resumed, since it is the newest. To go back "
            f"to the last finite checkpoint, call load(state, step={finite[-1].step})."
        )
