"""One job at a time writes to a directory.

The owner is whoever made the lease file with the highest number. Making it is exclusive, so of two jobs
that find the same dead owner only one takes over.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import ClassVar

from engines.catalog.leftovers import settle, sweep_directory
from engines.catalog.liveness import Heartbeat, HeartbeatReader, Identity, read_beat
from engines.errors import DirectoryInUse, printable
from engines.runtime.waiting import Ticker, polls
from engines.storage.location import Location

ELECTION_PREFIX = ".zero-ckpt-site-"
_PREFIX = ".zero-ckpt-lease-"
_NAME = re.compile(re.escape(_PREFIX) + r"([0-9]{1,18})")
_BEAT_SECONDS = 2.0
_DYING_SECONDS = 1.0


class LeaseHeld(DirectoryInUse):
    def __init__(self, directory: Location, owner: Heartbeat | None) -> None:
        who = f" (process {owner.who.pid} on {printable(owner.who.host)})" if owner else ""
        self.writer = f"Another job{who} is writing checkpoints to {directory.path()}"
        super().__init__(
            f"{self.writer}. Two jobs would prune and replace each other's checkpoints: stop that one, or "
            "give this one a directory of its own.",
            path=directory.path(),
        )

    def __reduce__(self) -> tuple[type[DirectoryInUse], tuple[object, ...]]:
        return DirectoryInUse, (str(self), self.rank, self.path)


class Lease:
    _taken: ClassVar[dict[str, Lease]] = {}

    def __init__(self, directory: Location, job: str, timeout: float) -> None:
        """Take the directory, once the saves of the job before have ended, and clear what they left."""
        self._directory, self._job, self._who = directory, job, Identity.own()
        directory.make()
        earlier = _generations(directory)
        if earlier:
            owner = _live_owner(directory, _name(earlier[-1]))
            if owner is not None and owner.who != self._who:
                raise LeaseHeld(directory, owner)
            settle(directory, timeout)
        # A notebook cell that is run again: this process still holds the lease, through an older object.
        self._key = directory.path() if directory.remote else os.path.realpath(directory.path())
        if older := self._taken.get(self._key):
            older.release()
        self._name = _name(earlier[-1] + 1 if earlier else 0)
        try:
            directory.write(self._name, self._beat(), exclusive=True)
        except FileExistsError:
            raise LeaseHeld(directory, read_beat(directory, self._name)) from None
        self._lost = self._released = False
        self._renewed = time.time()
        self._taken[self._key] = self
        self._ticker = Ticker(self._renew, _BEAT_SECONDS)
        try:
            check_lease(directory, job)
            if earlier:  # A writer that started only just now may have seen the old lease still in force.
                settle(directory, timeout)
            sweep_directory(directory)
            elections = [name for name in directory.names() if name.startswith(ELECTION_PREFIX)]
            directory.delete(*map(_name, earlier), *elections)
            directory.drop_unfinished(ELECTION_PREFIX)
        except BaseException:
            self.release()
            raise

    @property
    def held(self) -> bool:
        """False once it is released, or another job may have had the directory since it was taken."""
        if time.time() - self._renewed > 2 * _BEAT_SECONDS:  # As after Ctrl-Z, before the next renewal.
            with contextlib.suppress(OSError):
                self._look()
        return not (self._lost or self._released)

    def _beat(self) -> bytes:
        return Heartbeat(self._who, self._job, time.time(), _inode(self._directory)).encode()

    def _look(self) -> bool:
        """Whether the file is still ours. It may have been taken over, or removed with the directory."""
        beat = read_beat(self._directory, self._name)
        self._lost |= beat is None or beat.job != self._job
        return not self._lost

    def _renew(self) -> None:
        if self._look():
            self._directory.write(self._name, self._beat())
            self._renewed = time.time()

    def release(self) -> None:
        if not self._released and os.getpid() == self._who.pid:
            self._released = True
            if self._taken.get(self._key) is self:
                del self._taken[self._key]
            self._ticker.stop()
            with contextlib.suppress(OSError):
                if self._look():
                    self._directory.drop_unfinished(_PREFIX)
                    self._directory.delete(self._name)


def check_lease(directory: Location, job: str) -> None:
    """Raise if another job has taken the directory over."""
    generations = _generations(directory)
    owner = read_beat(directory, _name(generations[-1])) if generations else None
    if owner is not None and owner.job != job:
        raise LeaseHeld(directory, owner)


def has_live_owner(directory: Location) -> bool:
    """Whether a running job holds the lease, be it in this very process."""
    generations = _generations(directory)
    return bool(generations) and _live_owner(directory, _name(generations[-1])) is not None


def await_orphans(directory: Location, timeout: float) -> None:
    """Before reading: wait for the saves that outlived their job. A running job's are not waited for."""
    if generations := _generations(directory):
        owner = read_beat(directory, _name(generations[-1]))
        if owner is not None:
            owner.silent()  # Starts the count, so that the first save need not wait for a dead job's lease.
        if owner is None or not owner.who.alive() or owner.who.dying():
            settle(directory, timeout)


def _name(generation: int) -> str:
    return f"{_PREFIX}{generation}"


def _generations(directory: Location) -> list[int]:
    return sorted(int(match[1]) for name in directory.names() if (match := _NAME.fullmatch(name)))


def _live_owner(directory: Location, name: str) -> Heartbeat | None:
    pulse = HeartbeatReader(directory, name)
    pulse.look()
    first = pulse.beat
    if first is None or first.who == Identity.own():
        return first
    for waited in polls(0.02, 0.5):
        alive = first.who.alive()
        if alive is False or not pulse.present:
            break
        if pulse.beat != first:
            return first
        # A copy of a running job's directory names a live process too, which will never renew the copy.
        if alive and not first.who.dying() and first.progress == _inode(directory):
            if waited > _DYING_SECONDS:
                return first
        elif first.silent():
            break
        pulse.look()
    return None


def _inode(directory: Location) -> int:
    return 0 if directory.remote else os.stat(directory.path()).st_ino
