"""Removing files of ours, in an order that leaves no half checkpoint wherever it is cut short.

A save's files are leftovers only if a marker says that the save is unfinished and the manifest does not name
it. The marker is durable before the first file is written or the manifest is removed, and it goes last.
So files without a manifest or a marker are damage. They are left for a person to look at, until a save to
their folder has committed.

Each temporary starts with the id of the save that writes it, the manifest's too. So removing a save's
temporaries disturbs no other save, and stops that one from renaming its manifest into place.

A sweep may be wrong about a writer's death, so it *fences* the save off first: it marks the save as failed,
removes its temporaries, and only then reads the manifest. A coordinator looks for that mark after making its
manifest's temporary. Either it finds the mark or its own markers gone, or its temporary is removed, or its
manifest is in place before the sweep reads it.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Sequence

from engines.catalog import history
from engines.catalog.entries import committed_id, finished_saves, in_parallel, is_linked, saves_in
from engines.catalog.liveness import HOPELESS, HeartbeatReader
from engines.catalog.pins import Pinned, is_pinned
from engines.errors import CheckpointError
from engines.format import names
from engines.runtime.waiting import polls
from engines.storage.location import Location

log = logging.getLogger("engines")
_WRITERS_WATCHED = 32


def mark_unfinished(folder: Location, *saves: str, owner: str = "") -> None:
    """Before committed saves are removed. `owner` is the save that replaces them."""
    for save in saves:
        folder.write(_removal_mark(folder, save), b"", owner=owner)
    folder.sync()


def _removal_mark(folder: Location, save: str) -> str:
    # Some stores take one write a second to a name, and the save began by writing `pending`.
    return names.marker(save, "left", 0) if folder.remote else names.marker(save, "pending")


def discard(
    folder: Location,
    save: str,
    *,
    lost: bool = False,
    writing: Collection[int] = (),
    listing: list[str] | None = None,
) -> None:
    """End a save that nobody is writing: remove its markers and, unless it committed, its files.

    What was last done to its files and to the manifest must be synced. With `lost` it is known not to have
    committed, so the manifest need not be readable. The ranks in `writing` may yet add files, so their
    markers stay, with the word that it has failed. `listing` has the folder's names, if they are known.
    """
    committed = not lost and committed_id(folder) == save
    listing = folder.names() if listing is None else listing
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
    stay = {names.marker(save, "beat", rank) for rank in writing} & ours.keys()
    if stay:
        stay.add(names.marker(save, "failed"))
    else:
        folder.delete(*(name for name in folder.temporaries() if name.startswith(save)))
    markers = [name for name, marker in ours.items() if marker and name not in stay]
    if names.marker(save, "failed") in markers:  # It fences the save off for as long as this one is there.
        folder.delete(names.marker(save, "pending"))
    folder.delete(*markers)
    if not committed:
        folder.remove_if_empty()


def remove_checkpoint(
    folder: Location, only: str | None = None, *, directory: Location | None = None, first: str | None = None
) -> None:
    """Remove the committed checkpoint in a folder. Foreign files and saves in flight stay.

    `only` is the save that a listing showed there, which may be out of date by now. Raises `Pinned`
    if it is pinned in `directory`, which is the one above. `first` is a host's file that goes before ours.
    """
    listing, committed = folder.names(), None
    saves = finished_saves(listing)
    with contextlib.suppress(CheckpointError):
        committed = committed_id(folder)
    if committed is not None:
        if only not in (None, committed):
            raise CheckpointError("It holds another checkpoint than it did when it was listed.")
        saves.add(committed)
    try:
        mark_unfinished(folder, *saves)
    except FileNotFoundError:
        # With no heartbeat beside it, a sweep took the mark's temporary for a leftover.
        mark_unfinished(folder, *saves)
    if directory is not None and any(is_pinned(directory, save) for save in saves):
        folder.delete(*(_removal_mark(folder, save) for save in saves))
        raise Pinned(f"{folder.path()} is pinned, and stays. `zero-ckpt unpin` lets it go.")
    if directory is not None:
        history.move_up(folder, listing, directory)
    if first is not None:
        folder.delete(first)
    folder.delete(names.MANIFEST)
    for save in saves:
        # A committed save gains no files, and in an object store another listing is another request.
        known = [*listing, _removal_mark(folder, save)] if folder.remote and save == committed else None
        discard(folder, save, lost=True, listing=known)


def unfinished_saves(folder: Location) -> dict[str, list[HeartbeatReader]]:
    """The unfinished saves in a folder, with the heartbeats of their first writers."""
    try:
        listing = folder.names()
    except NotADirectoryError:
        return {}
    return {
        save: [HeartbeatReader(folder, name) for name in _heartbeats(listing, save)[:_WRITERS_WATCHED]]
        for save, unfinished in saves_in(listing).items()
        if unfinished
    }


def _heartbeats(listing: list[str], save: str) -> list[str]:
    """In the order of their ranks, so that the coordinator's comes first."""
    prefix = names.marker(save, "beat")
    return sorted((name for name in listing if name.startswith(prefix)), key=lambda name: (len(name), name))


def _beating(pulse: HeartbeatReader) -> bool:
    pulse.look()
    if not pulse.present or pulse.beat is None:
        return False
    alive = pulse.beat.who.alive()
    return not pulse.beat.silent() if alive is None else alive


def await_writers(folders: Sequence[Location], timeout: float) -> bool:
    """Wait until the saves now in flight in these folders have ended, fallen silent or stalled.

    Returns whether any save was unfinished.
    """

    def at_work(pulse: HeartbeatReader) -> bool:
        if not _beating(pulse) or pulse.beat is None:
            return False
        return not pulse.beat.silent() and pulse.beat.progress != HOPELESS and pulse.stalled < timeout

    found = in_parallel(folders[0], unfinished_saves, folders) if folders else []
    writers = [
        (folder, pulse)
        for folder, saves in zip(folders, found, strict=True)
        for pulses in saves.values()
        for pulse in pulses
    ]
    # All at once first, so that their silences are counted together.
    for folder, pulse in [(folder, pulse) for folder, pulse in writers if at_work(pulse)]:
        for _ in polls(1, 1) if folder.remote else polls(0.005, 1):
            if not at_work(pulse):
                break
    return any(found)


def sweep_directory(directory: Location, folders: list[Location]) -> None:
    """Clear the leftovers in these folders of a directory whose lease we hold."""
    own = [folder for folder in folders if not is_linked(folder)]
    in_parallel(directory, lambda folder: sweep_folder(folder, owned=True), own)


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
        for save in dead:
            if saves[save]:
                _fence(folder, save)
            folder.drop_unfinished(save)
        if dead:
            folder.sync()
        for save in dead:
            discard(folder, save)
        if owned and not saves and not folder.remote and not folder.names():
            folder.remove_if_empty()
    except NotADirectoryError:
        pass
    except (OSError, CheckpointError) as error:
        log.warning("Leaving the remains of an unfinished save in %s: %s", folder.path(), error)


def _fence(folder: Location, save: str) -> None:
    try:
        folder.write(names.marker(save, "failed"), b"")
    except OSError:  # A full disk must be swept too. A coordinator also gives up if this marker has gone.
        folder.delete(names.marker(save, "pending"))
