"""A checkpoint's plain values, from its manifest alone. Nothing here is collective, and nothing writes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from engines.catalog.entries import Entry, is_gone, unreadable
from engines.catalog.index import Index
from engines.catalog.lease import await_orphans
from engines.errors import CheckpointNotFound, CorruptCheckpoint, warn
from engines.loading import fresh_start
from engines.loading.listing import list_beside_writer
from engines.loading.recovery import settled
from engines.reader.checkpoint import why_none_at
from engines.reader.source import SavedFiles, Vanished
from engines.runtime.gc_pause import gc_paused
from engines.state.objects import like_sequence, without_classes
from engines.state.stored import Decoder, Stored, Unread
from engines.storage.location import Location
from engines.trees import DROP, is_container

_LISTINGS = 10


def peek_step(locations: Sequence[Location], step: int | None, timeout: float) -> Any:
    """Of that step, or of the newest whose manifest is valid. Empty if nothing was ever saved."""
    directory = locations[-1]

    def choose() -> list[Entry]:
        entries = [entry for location in locations for entry in _entries(location, timeout)]
        entries.sort(key=Entry.order, reverse=True)
        chosen = [entry for entry in entries if step in (None, entry.step)]
        if step is None:
            return chosen
        if not chosen:
            steps = ", ".join(dict.fromkeys(str(entry.step) for entry in entries[:20])) or "none"
            raise CheckpointNotFound(f"{directory.path()} has no step {step}. It has: {steps}.")
        return [entry for entry in chosen if entry.id == chosen[0].id]

    if (values := _first_valid(choose, directory)) is DROP:
        fresh_start.check(directory)
        return {}
    return values


def peek_folder(folder: Location, timeout: float) -> Any:
    values = _first_valid(lambda: list(filter(None, [settled(folder, timeout)])), folder)
    if values is DROP:
        raise CheckpointNotFound(why_none_at(folder))
    return values


def _entries(location: Location, timeout: float) -> list[Entry]:
    """As a resume lists them, so that both choose the same checkpoint."""
    try:
        await_orphans(location, Index(location), timeout)
    except OSError as error:
        raise unreadable(location.path(), error) from error
    return list_beside_writer(location, lambda place: Index(place).entries(), timeout)


def _first_valid(choose: Callable[[], list[Entry]], where: Location) -> Any:
    """`DROP` if there is nothing to choose from."""
    for _ in range(_LISTINGS):
        problems: list[CorruptCheckpoint] = []
        for entry in choose():
            try:
                if entry.problem is not None:
                    raise entry.problem
                values = _plain_values(SavedFiles([entry.folder], entry.id))
            except Vanished:
                break
            except CorruptCheckpoint as error:
                if entry.problem is None and is_gone(entry):
                    break
                problems.append(error)
                continue
            for problem in problems:
                warn(f"Peeking at {entry.folder.path()} instead of a damaged checkpoint. {problem}")
            return values
        else:
            if problems:
                raise problems[0]
            return DROP
    raise CheckpointNotFound(f"Checkpoints in {where.path()} are removed faster than they are read.")


def _plain_values(source: SavedFiles) -> Any:
    decoder = Decoder(source.path, {**source.tensors, **source.omitted}, lambda _: Unread(), {}, [])
    with gc_paused():
        tree = decoder.decode(source.manifest.tree)
        values = _without_tensors(without_classes(tree) if decoder.met.objects else tree)
    return {} if values is DROP else values


def _without_tensors(value: Any) -> Any:
    """A container that held nothing else goes too. In a sequence, `None` keeps the others in their places."""
    if isinstance(value, Stored | Unread):
        return DROP
    if not is_container(value) or not value:
        return value
    if not isinstance(value, dict):
        items = list(map(_without_tensors, value))
        kept = [None if item is DROP else item for item in items]
        return DROP if all(item is DROP for item in items) else like_sequence(value, kept)
    plain = copy.copy(value)
    for key, item in value.items():
        plain[key] = _without_tensors(item)
        if plain[key] is DROP:
            del plain[key]
    return plain or DROP
