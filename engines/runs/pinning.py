"""Making and removing pins. `catalog/pins.py` says why a pin and a removal cannot both succeed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from engines.catalog.entries import Entry, look_at, saves_in
from engines.catalog.pins import is_pinned, pin_file
from engines.errors import CheckpointNotFound, StorageError, warn
from engines.runs.finding import Found, find, find_step
from engines.runtime.waiting import polls
from engines.storage.location import Location

_REMOVAL_SECONDS = 20.0


def pin(
    path: str | os.PathLike[str], step: int | None = None, *, storage_options: Mapping[str, Any] | None = None
) -> str:
    """Keep a checkpoint from all pruning until `unpin`, and return its folder. A job may be running there.

    `path` is the checkpoint's folder, or a directory, which without `step` stands for its newest. Raises
    `CheckpointNotFound` if the checkpoint is pruned first.
    """
    found = find(path, step, storage_options)
    return pin_entry(found.directory, found.newest()).folder.path()


def unpin(
    path: str | os.PathLike[str], step: int | None = None, *, storage_options: Mapping[str, Any] | None = None
) -> bool:
    """Let the next pruning remove a checkpoint. Returns whether it was pinned.

    `path` is the checkpoint's folder, or a directory together with `step`.
    """
    found = find(path, step, storage_options, or_newest=False)
    found.newest()
    return unpin_all(found)


def pin_entry(directory: Location, entry: Entry) -> Entry:
    """Returns where the checkpoint is now, since a save of the same step moves a pinned one aside."""
    if entry.id is None:
        raise entry.problem or CheckpointNotFound(f"There is no checkpoint at {entry.folder.path()}.")
    with writing(directory, "the pin"):
        if not is_pinned(directory, entry.id):
            directory.write(pin_file(entry.id), b"", durable=True)
        directory.sync()
        _await_removal(entry.folder, entry.id)
        now = look_at(entry.folder, entry.name, entry.step)
        if now is not None and now.id == entry.id:
            return now
        for moved in [] if entry.step is None else find_step(directory, entry.step).entries:
            if moved.id == entry.id:
                return moved
        directory.delete(pin_file(entry.id))
    raise CheckpointNotFound(f"{entry.folder.path()} was pruned or replaced just before it could be pinned.")


def unpin_all(found: Found) -> bool:
    directory = found.directory
    with writing(directory, "the pin"):
        pins = [pin_file(entry.id) for entry in found.entries if entry.id and is_pinned(directory, entry.id)]
        if pins:
            directory.delete(*pins)
            directory.sync()
    return bool(pins)


@contextlib.contextmanager
def writing(directory: Location, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Changing {what} in {directory.path()} failed: {error}.") from error


def _await_removal(folder: Location, save: str) -> None:
    """One that has marked the save either goes through with it, or sees the pin and takes its mark away."""
    for waited in polls(0.2 if folder.remote else 0.002, 1):
        if not saves_in(folder.names()).get(save):
            return
        if waited > _REMOVAL_SECONDS:
            warn(
                f"{folder.path()} is pinned, but a job had begun to remove it or to tidy it, and has not "
                "finished. If that job is only stalled, it may still remove this checkpoint."
            )
            return
