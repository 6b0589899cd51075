"""Removing files of ours, in an order that leaves no half checkpoint wherever it is cut short.

A save's files are debris only if a marker says that the save is unfinished and the manifest does not name
it. The marker is durable before the first file is written or the manifest is removed, and it goes last.
So files without a manifest or a marker are damage. They are left for a person to look at, until a save to
their folder has committed.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable

from engines.catalog.entries import committed_id, finished_saves, is_linked, saves_in, step_folders
from engines.catalog.liveness import Pulse, polls
from engines.errors import CheckpointError, CorruptCheckpoint
from engines.format import names
from engines.storage.location import Location

log = logging.getLogger("engines")


def write_despite_sweeps(folder: Location, name: str, data: bytes, *, durable: bool = False) -> None:
    """Without a lease, another save that has just found the folder idle may take our temporary for debris."""
    try:
        folder.write(name, data, durable=durable)
    except FileNotFoundError:
        folder.write(name, data, durable=durable)


def mark_unfinished(folder: Location, *saves: str) -> None:
    for save in saves:
        write_despite_sweeps(folder, names.marker(save, "pending"), b"")
    folder.sync()


def discard(folder: Location, save: str, *, lost: bool = False, keep_marked: bool = False) -> None:
    """End a save that nobody is writing: remove its markers and, unless it committed, its files.

    What was last done to its files and to the manifest must be synced. With `lost` it is known not to have
    committed, so the manifest need not be readable. With `keep_marked` the next sweep comes back to it.
    """
    committed = not lost and committed_id(folder) == save
    listing = folder.names()
    ours = {name: parsed[1] for name in listing if (parsed := names.parse(name)) and parsed[0] == save}
    # The heartbeat tells a save that has just committed from an old one that was marked to be replaced.
    if committed and _heartbeats(listing, save) and (damaged := finished_saves(listing)):
        mark_unfinished(folder, *damaged)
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
    if not keep_marked:
        folder.delete(pending)
    if not committed:
        folder.remove_if_empty()


def discard_in_doubt(folder: Location, save: str) -> None:
    """End a save that has just failed, and may have got as far as its manifest."""
    try:
        committed = committed_id(folder)
    except CorruptCheckpoint:  # The one that it was to replace: its own would be sound.
        committed = None
    if committed == save:
        discard(folder, save)
        return
    others = {other: writers for other, writers in unfinished_saves(folder).items() if other != save}
    tidy = False
    # Beside a live save, the manifest's temporary and the mark on the checkpoint may be that one's.
    if not any(_beating(pulse) for writers in others.values() for pulse in writers):
        with contextlib.suppress(OSError):
            _drop_publishing_temporaries(folder)
            if committed in others:
                discard(folder, committed)
            tidy = True
    discard(folder, save, lost=True, keep_marked=not tidy)


def _drop_publishing_temporaries(folder: Location) -> None:
    """Those that do not bear their writer's id: of the manifest, and of the mark on what it replaces."""
    for prefix in (names.MANIFEST, *finished_saves(folder.names())):
        folder.drop_unfinished(prefix)


def remove_checkpoint(folder: Location) -> None:
    """Remove the committed checkpoint in a folder. Foreign files and saves in flight stay."""
    saves = finished_saves(folder.names())
    with contextlib.suppress(CheckpointError):
        saves.update(filter(None, [committed_id(folder)]))
    mark_unfinished(folder, *saves)
    folder.delete(names.MANIFEST)
    for save in saves:
        discard(folder, save)


def unfinished_saves(folder: Location) -> dict[str, list[Pulse]]:
    """The unfinished saves in a folder, with the heartbeats of their writers."""
    try:
        listing = folder.names()
    except NotADirectoryError:
        return {}
    return {
        save: [Pulse(folder, name) for name in _heartbeats(listing, save)]
        for save, unfinished in saves_in(listing).items()
        if unfinished
    }


def _heartbeats(listing: list[str], save: str) -> list[str]:
    return [name for name in listing if name.startswith(names.marker(save, "beat"))]


def _beating(pulse: Pulse) -> bool:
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


def sweep_directory(directory: Location, *, after_crash: bool) -> None:
    """Clear the debris of a directory whose lease we hold."""
    for name, _ in step_folders(directory):
        if not is_linked(folder := directory.child(name)):
            sweep_folder(folder, owned=True, thorough=after_crash)


def sweep_folder(folder: Location, *, owned: bool, thorough: bool = True) -> None:
    """Clear a folder's debris. Where we do not own it by a lease, another save may be in flight."""
    try:
        saves = unfinished_saves(folder)
        dead = [save for save, writers in saves.items() if owned or not any(map(_beating, writers))]
        idle, empty = len(dead) == len(saves), owned and not saves and not folder.names()
        if saves and idle:
            _drop_publishing_temporaries(folder)
        if empty or (idle and not folder.remote):
            # What a writer left that never got to its first marker. Nearly every id starts with 0.
            for digit in "0123456789" if empty or thorough else "0":
                folder.drop_unfinished(digit)
        if dead:
            folder.sync()
        for save in dead:
            discard(folder, save)
        if empty:
            folder.remove_if_empty()
    except NotADirectoryError:
        pass
    except (OSError, CheckpointError) as error:
        log.warning("Leaving the remains of an unfinished save in %s: %s", folder.path(), error)
