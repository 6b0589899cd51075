"""Removing files of ours, in an order that leaves no half checkpoint wherever it is cut short.

A save's files are leftovers only if a marker says that the save is unfinished and the manifest does not name
it. The marker is durable before the first file is written or the manifest is removed, and it goes last.
So files without a manifest or a marker are damage. They are left for a person to look at, until a save to
their folder has committed.

Each temporary starts with the id of the save that writes it, the manifest's too. So removing a save's
temporaries disturbs no other save, and stops that one from renaming its manifest into place.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable

from engines.catalog.entries import committed_id, finished_saves, is_linked, saves_in, step_folders
from engines.catalog.liveness import HeartbeatReader
from engines.errors import CheckpointError
from engines.format import names
from engines.runtime.waiting import polls
from engines.storage.location import Location

log = logging.getLogger("engines")


def mark_unfinished(folder: Location, *saves: str, owner: str = "") -> None:
    """`owner` is the save that replaces these."""
    for save in saves:
        folder.write(names.marker(save, "pending"), b"", owner=owner)
    folder.sync()


def discard(folder: Location, save: str, *, lost: bool = False) -> None:
    """End a save that nobody is writing: remove its markers and, unless it committed, its files.

    What was last done to its files and to the manifest must be synced. With `lost` it is known not to have
    committed, so the manifest need not be readable.
    """
    committed = not lost and committed_id(folder) == save
    listing = folder.names()
    ours = {name: parsed[1] for name in listing if (parsed := names.parse(name)) and parsed[0] == save}
    # The heartbeat tells a save that has just committed from an old one that was marked to be replaced.
    if committed and _heartbeats(listing, save) and (damaged := finished_saves(listing)):
        mark_unfinished(folder, *damaged, owner=save)
        for other in damaged:
            discard(folder, other)
    if not committed and (files := [name for name, marker in ours.items() if not marker]):
        # The manifest that replaced this save's, or its removal, must outlive a power cut if this does.
        folder.sync()
        folder.delete(*files)
        folder.sync()
    folder.drop_unfinished(save)
    pending = names.marker(save, "pending")
    folder.delete(*(name for name, marker in ours.items() if marker and name != pending))
    folder.delete(pending)
    if not committed:
        folder.remove_if_empty()


def remove_checkpoint(folder: Location) -> None:
    """Remove the committed checkpoint in a folder. Foreign files and saves in flight stay."""
    saves = finished_saves(folder.names())
    with contextlib.suppress(CheckpointError):
        saves.update(filter(None, [committed_id(folder)]))
    try:
        mark_unfinished(folder, *saves)
    except (
        FileNotFoundError
    ):  # With no heartbeat beside it, a sweep took the mark's temporary for a leftover.
        mark_unfinished(folder, *saves)
    folder.delete(names.MANIFEST)
    for save in saves:
        discard(folder, save)


def unfinished_saves(folder: Location) -> dict[str, list[HeartbeatReader]]:
    """The unfinished saves in a folder, with the heartbeats of their writers."""
    try:
        listing = folder.names()
    except NotADirectoryError:
        return {}
    return {
        save: [HeartbeatReader(folder, name) for name in _heartbeats(listing, save)]
        for save, unfinished in saves_in(listing).items()
        if unfinished
    }


def _heartbeats(listing: list[str], save: str) -> list[str]:
    return [name for name in listing if name.startswith(names.marker(save, "beat"))]


def _beating(pulse: HeartbeatReader) -> bool:
    pulse.look()
    beat = pulse.beat
    return pulse.present and beat is not None and beat.who.alive() is not False and not beat.silent()


def settle(directory: Location, timeout: float) -> None:
    """Wait for the saves that writers of an ended job are still finishing."""
    await_writers((directory.child(name) for name, _ in step_folders(directory)), timeout)


def await_writers(folders: Iterable[Location], timeout: float) -> None:
    """Wait until the saves now in flight in these folders have ended, or stalled for `timeout`."""
    saves = [writers for folder in folders for writers in unfinished_saves(folder).values()]
    pulses = [pulse for writers in saves for pulse in writers]
    for _ in polls(0.005):
        pulses = [pulse for pulse in pulses if _beating(pulse) and pulse.stalled < timeout]
        if not pulses:
            return


def sweep_directory(directory: Location) -> None:
    """Clear the leftovers of a directory whose lease we hold."""
    for name, _ in step_folders(directory):
        if not is_linked(folder := directory.child(name)):
            sweep_folder(folder, owned=True)


def sweep_folder(folder: Location, *, owned: bool) -> None:
    """Clear a folder's leftovers. Where we do not own it by a lease, another save may be in flight."""
    try:
        # Listed first, so that none belongs to a save that starts once the folder has been found idle.
        temporaries = list(filter(names.is_our_temporary, folder.temporaries()))
        saves = unfinished_saves(folder)
        dead = [save for save, writers in saves.items() if owned or not any(map(_beating, writers))]
        if len(dead) == len(saves):
            # Among them is what a writer left that never got to its first marker.
            folder.delete(*temporaries)
        # Before the manifest is read: a writer that was taken for dead may be about to rename its own.
        for save in dead:
            folder.drop_unfinished(save)
        if dead:
            folder.sync()
        for save in dead:
            discard(folder, save)
        if owned and not saves and not folder.names():
            folder.remove_if_empty()
    except NotADirectoryError:
        pass
    except (OSError, CheckpointError) as error:
        log.warning("Leaving the remains of an unfinished save in %s: %s", folder.path(), error)
