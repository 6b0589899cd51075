"""One job at a time writes to a directory.

The owner is whoever made the lease file with the highest number. Making it is exclusive, so of two jobs
that find the same dead owner only one takes over.

The file is written once. On the owner's own machine the process table tells whether it lives. A job on
another *knocks*: it leaves an empty file beside the lease, which a living owner removes within seconds.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import ClassVar

from engines.catalog import index, liveness
from engines.catalog.entries import real_path
from engines.catalog.index import Index
from engines.catalog.leftovers import await_writers, sweep_directory
from engines.catalog.liveness import Heartbeat, HeartbeatReader, Identity, read_beat
from engines.catalog.retention import is_full
from engines.errors import DirectoryInUse, printable
from engines.runtime.waiting import Ticker, polls
from engines.storage.location import Location

ELECTION_PREFIX = ".zero-ckpt-site-"
_PREFIX = ".zero-ckpt-lease-"
_KNOCK = ".knock"
_NAME = re.compile(re.escape(_PREFIX) + r"([0-9]{1,18})")
_ANSWER_SECONDS = 3.0
# Less than the silence after which another job may take over, so that no such silence goes unchecked.
_CHECK_SECONDS = 8.0
_DYING_SECONDS = 1.0
_unanswered: set[tuple[str, Heartbeat]] = set()
"""The leases whose owners this process has waited for in vain. It need not wait again at the same knock."""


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
        # Neither the answering thread nor the end of the job may sit out a long outage.
        self._directory, self._job, self._who = directory.within(1), job, Identity.own()
        directory.make()
        earlier = _generations(directory)
        if earlier:
            owner = _live_owner(directory, _name(earlier[-1]))
            if owner is not None and owner.who != self._who:
                raise LeaseHeld(directory, owner)
            await_writers(Index(directory).unsettled(), timeout)
        # A notebook cell that is run again: this process still holds the lease, through an older object.
        self._key = real_path(directory)
        if older := self._taken.get(self._key):
            older.release()
        self._name = _name(earlier[-1] + 1 if earlier else 0)
        try:
            beat = Heartbeat(self._who, job, time.time(), _inode(directory))
            directory.write(self._name, beat.encode(), exclusive=True)
        except FileExistsError:
            raise LeaseHeld(directory, read_beat(directory, self._name)) from None
        self._lost = self._released = False
        self._checked = self._polled = time.time()
        self._taken[self._key] = self
        self._ticker = Ticker(self._answer, _ANSWER_SECONDS)
        try:
            check_lease(directory, job)
            folders = Index(directory).unsettled()
            if earlier:  # A writer that started only just now may have seen the old lease still in force.
                await_writers(folders, timeout)
            sweep_directory(directory, folders)
            stale = [name for name in directory.names() if name.startswith((ELECTION_PREFIX, _PREFIX))]
            stale = [name for name in stale if not (_NAME.fullmatch(name) or name.startswith(index.PREFIX))]
            stale += [name for name in directory.temporaries() if name.startswith(ELECTION_PREFIX)]
            directory.delete(*map(_name, earlier), *stale)
        except BaseException:
            self.release()
            raise

    @classmethod
    def is_held_here(cls, directory: Location) -> bool:
        """Whether this process has it, through any object."""
        return real_path(directory) in cls._taken

    @property
    def held(self) -> bool:
        """False once it is released, or is known to have been taken over. This asks nothing of storage."""
        return not (self._lost or self._released)

    def catch_up(self) -> None:
        """After a pause such as Ctrl-Z, another job may have had the directory. Find out now."""
        if time.time() - self._polled > _CHECK_SECONDS:
            with contextlib.suppress(OSError):
                self._check()

    def _check(self) -> bool:
        """Whether the file is still ours. It may have been taken over, or removed with the directory."""
        beat = read_beat(self._directory, self._name)
        self._lost |= beat is None or beat.job != self._job
        self._checked = time.time()
        return not self._lost

    def _answer(self) -> None:
        if self._lost or (time.time() - self._checked > _CHECK_SECONDS and not self._check()):
            return
        if self._directory.exists(self._name + _KNOCK):
            self._directory.delete(self._name + _KNOCK)
        self._polled = time.time()

    def release(self) -> None:
        if not self._released and os.getpid() == self._who.pid:
            self._released = True
            if self._taken.get(self._key) is self:
                del self._taken[self._key]
            self._ticker.stop()
            with contextlib.suppress(OSError):
                if self._check():
                    temporaries = [name for name in self._directory.temporaries() if name.startswith(_PREFIX)]
                    self._directory.delete(*temporaries, self._name)


def check_lease(directory: Location, job: str) -> None:
    """Raise if another job has taken the directory over."""
    generations = _generations(directory)
    owner = read_beat(directory, _name(generations[-1])) if generations else None
    if owner is not None and owner.job != job:
        raise LeaseHeld(directory, owner)


def has_live_owner(directory: Location) -> bool:
    """Whether a running job holds the lease, be it in this very process. One on another machine is asked."""
    generations = _generations(directory)
    try:
        return bool(generations) and _live_owner(directory, _name(generations[-1])) is not None
    except OSError:  # It cannot be asked.
        return True


def await_orphans(directory: Location, listed: Index, timeout: float) -> bool:
    """Before reading: wait for the saves that outlived their job. A running job's are not waited for.

    Returns whether there were any, in which case `listed` is out of date.
    """
    if generations := _generations_in(listed.listing):
        owner = read_beat(directory, _name(generations[-1]))
        if owner is None or not owner.who.alive() or owner.who.dying():
            return await_writers(listed.unsettled(), timeout)
    return False


def _name(generation: int) -> str:
    return f"{_PREFIX}{generation}"


def _generations(directory: Location) -> list[int]:
    return _generations_in(directory.names())


def _generations_in(listing: list[str]) -> list[int]:
    return sorted(int(match[1]) for name in listing if (match := _NAME.fullmatch(name)))


def _live_owner(directory: Location, name: str) -> Heartbeat | None:
    first = read_beat(directory, name)
    if first is None or first.who == Identity.own():
        return first
    for waited in polls(0.02):
        alive = first.who.alive()
        if alive is False:
            return None
        # A copy of a running job's directory names a live process too, which will never answer in the copy.
        if not alive or first.progress != _inode(directory) or waited > liveness.SILENCE_SECONDS:
            break
        if waited > _DYING_SECONDS and not first.who.dying():
            return read_beat(directory, name)
    return first if _answers(directory, name, first) else None


def _answers(directory: Location, name: str, first: Heartbeat) -> bool:
    """An unanswered knock stays for whoever takes the lease: its going would pass for an answer."""
    knock, lease = name + _KNOCK, HeartbeatReader(directory, name)
    if knock not in directory.names():
        _unanswered.discard((directory.path(), first))
        try:
            directory.write(knock, b"")
        except OSError as error:
            if not is_full(error) or directory.remote:
                raise
            directory.link(directory, name, knock)  # A full XFS has no room even for an empty file.
    pause = liveness.SILENCE_SECONDS / 10
    for _ in polls(pause, pause):
        answered = knock not in directory.names()
        lease.look()
        if not lease.present:
            directory.delete(knock)
            return False
        # Version 0.1 knows no knock, and rewrites its lease every two seconds.
        if answered or lease.beat != first:
            directory.delete(knock)
            return True
        if lease.silent > liveness.SILENCE_SECONDS:
            _unanswered.add((directory.path(), first))
        if (directory.path(), first) in _unanswered or first.who.alive() is False:
            break
    return False


def _inode(directory: Location) -> int:
    return 0 if directory.remote else directory.patience.retry(lambda: os.stat(directory.path())).st_ino
