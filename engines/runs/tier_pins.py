"""Pinning a step for a job that may have a tier.

An engine persists only some of its saves, and a tier is lost with its node. So a save that only the tier has
is pinned there too, until either the engine has persisted it or, once that is ruled out, this has copied it.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from engines.catalog.entries import Entry, saves_in
from engines.catalog.index import Index
from engines.catalog.lease import has_live_owner
from engines.catalog.liveness import Heartbeat, Identity, read_beat
from engines.catalog.pins import pin_file
from engines.errors import CheckpointError, CheckpointNotFound, warn
from engines.format import names
from engines.runs.copying import Target, copy_entry
from engines.runs.finding import Found, find_step
from engines.runs.pinning import pin_entry, writing
from engines.storage.location import Location

log = logging.getLogger("engines")


def find_anywhere(locations: Sequence[Location], step: int) -> Found:
    """The saves of a step in the tier, if there is one, and in the directory, which is the last location."""
    entries = [entry for location in locations for entry in find_step(location, step).entries]
    return Found(locations[-1], step, sorted(entries, key=Entry.order))


class TierPins:
    """`is_open` tells whether this job's engine may yet persist a save, or is doing so.

    `inherited` has, by its step, a resumed save that the ranks persist together.
    """

    def __init__(
        self, compression: str, is_open: Callable[[str], bool], inherited: Mapping[int, str]
    ) -> None:
        self._compression, self._is_open, self._inherited = compression, is_open, inherited
        self._threads: list[threading.Thread] = []
        self._ending = threading.Event()

    def pin(self, locations: Sequence[Location], step: int, *, saving: bool) -> None:
        """`saving` says that this job is the one that writes to the directory."""
        tier, directory = locations[0], locations[-1]
        if (resumed := self._inherited.get(step)) and _is_ahead_of(directory, resumed):
            _pin_ahead(directory, resumed)  # A node that replaces a lost one has no part of it to pin.
            return
        entry = find_anywhere(locations, step).newest()
        save = entry.id
        persisted = entry if save is None or len(locations) == 1 else _entry_of(save, directory, step)
        if save is None or persisted is not None:
            pin_entry(directory, persisted or entry)
            return
        _pin_ahead(directory, save)
        with writing(directory, "the pin"):
            # Another job's engine may begin the same copy at any moment.
            may_copy = saving or not has_live_owner(directory)
            copies = may_copy and _claim(tier, save)
        try:
            entry = pin_entry(tier, entry)
        except CheckpointNotFound:  # It may have been persisted and evicted just now.
            pin_entry(directory, _entry_of(save, directory, step) or entry)
            return
        if not may_copy:
            warn(
                f"Step {step} is pinned, but only the tier has it, and the running job need not persist it. "
                "Pin it in that job, or again once that has ended, to have it copied to the directory."
            )
        elif copies and saving:
            thread = threading.Thread(
                target=self._copy_later, args=(entry, tier, directory), name="zero-ckpt-pin", daemon=True
            )
            thread.start()
            self._threads.append(thread)
        elif copies:
            self._copy(entry, tier, directory)

    def wait(self) -> None:
        """Once the engine has been flushed."""
        self._ending.set()
        while self._threads:
            self._threads.pop().join()
        self._ending.clear()

    def _copy_later(self, entry: Entry, tier: Location, directory: Location) -> None:
        while self._is_open(str(entry.id)):
            if self._ending.wait(0.2) and self._is_open(str(entry.id)):
                return
        try:
            self._copy(entry, tier, directory)
        except (OSError, CheckpointError) as error:
            log.error("Step %s is pinned, but stays in the tier alone. Pin it again. %s", entry.step, error)

    def _copy(self, entry: Entry, tier: Location, directory: Location) -> None:
        save, step = str(entry.id), entry.step or 0
        if not tier.exists(pin_file(save)):
            return
        if not _entry_of(save, directory, step):
            entry = _entry_of(save, tier, step) or entry  # A later save of its step may have moved it.
            target = Target(directory, _free_folder(directory, step, save), step)
            if copy_entry(entry, target, self._compression).missing_ranks:
                return  # Other nodes have yet to add their parts, so this one keeps its own.
        tier.delete(pin_file(save))


def _is_ahead_of(directory: Location, save: str) -> bool:
    return all(entry.sequence < names.sequence_of(save) for entry in Index(directory).entries() if entry.id)


def _pin_ahead(directory: Location, save: str) -> None:
    """Pin a save that has yet to reach the directory."""
    with writing(directory, "the pin"):
        directory.make()
        directory.write(pin_file(save), b"", durable=True)
        directory.sync()


def _entry_of(save: str, location: Location, step: int) -> Entry | None:
    return next((e for e in find_step(location, step).entries if e.id == save and e.summary), None)


def _claim(tier: Location, save: str) -> bool:
    """Pin it in the tier. Of a node's ranks that do so, one is to see to its copy."""
    own = Heartbeat(Identity.own(), save, time.time(), 0)
    try:
        tier.write(pin_file(save), own.encode(), exclusive=True)
    except FileExistsError:
        earlier = read_beat(tier, pin_file(save))
        if earlier is not None and earlier.who != own.who and earlier.who.alive():
            return False
        tier.write(pin_file(save), own.encode())
    return True


def _free_folder(directory: Location, step: int, save: str) -> Location:
    folder = directory.child(names.step_folder(step))
    taken = saves_in(folder.names()).keys() - {save}
    return directory.child(names.step_folder(step, names.sequence_of(save))) if taken else folder
