"""Who wrote a lease or a marker, and what another job may conclude from it.

Silence is measured on the reader's own clock, so clocks need not agree. On the writer's own machine the
process table gives the answer at once. No commit rests on any of this: a writer that is wrongly taken for
dead finds out before its manifest goes in.
"""

from __future__ import annotations

import functools
import json
import os
import signal
import socket
import time
from typing import NamedTuple

from engines.storage.location import Location

BEAT_SECONDS = 3.0
SILENCE_SECONDS = 10.0
HOPELESS = -1
"""As a coordinator's progress: it waits for a silent writer, so no other job should wait for it."""
# Clocks that are set to the wrong time zone differ by up to 26 hours. An older heartbeat needs no watching.
_SURELY_STALE_SECONDS = 48 * 3600
_EXITING_OR_SIGNALLED = 0x404


class Identity(NamedTuple):
    """Names one process, even after its pid has been reused."""

    host: str
    machine: str
    pid: int
    started: str

    @classmethod
    def own(cls) -> Identity:
        return cls(socket.gethostname(), _machine(), os.getpid(), _started(os.getpid()) or "")

    def alive(self) -> bool | None:
        """`None` where this machine cannot tell."""
        if not self.started or not self.machine or self.machine != _machine():
            return None
        try:
            os.kill(self.pid, 0)
        except PermissionError:  # Another user's, which /proc may hide.
            return None if _started(self.pid) is None else _started(self.pid) == self.started
        except (OSError, OverflowError):
            return False
        started = _started(self.pid)
        return None if started is None else started == self.started

    def dying(self) -> bool:
        """Of one that is `alive`: whether it has been killed. Freeing a large process takes seconds."""
        fields = _stat(self.pid)
        if fields is None:
            return True
        return bool(int(fields[6]) & _EXITING_OR_SIGNALLED or int(fields[28]) >> (signal.SIGKILL - 1) & 1)


@functools.cache
def _machine() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{socket.gethostname()}/{file.read().strip()}/{os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def _stat(pid: int) -> list[bytes] | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split() or None
    except OSError:
        return None


def _started(pid: int) -> str | None:
    if (fields := _stat(pid)) is None:
        return None
    # A zombie whose other threads are still exiting may yet finish a system call.
    return "ended" if fields[0] in (b"Z", b"X") and fields[17] == b"1" else fields[19].decode()


class Heartbeat(NamedTuple):
    who: Identity
    job: str
    time: float
    progress: int

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    def silent(self) -> bool:
        """For another job's latest beat: whether this process has known it for too long, over all calls."""
        return time.monotonic() - _first_seen(self.encode()) > SILENCE_SECONDS or (
            time.time() - self.time > _SURELY_STALE_SECONDS and not self.who.alive()
        )


@functools.lru_cache(maxsize=1 << 15)
def _first_seen(beat: bytes) -> float:
    return time.monotonic()


def read_beat(folder: Location, name: str) -> Heartbeat | None:
    try:
        (host, machine, pid, started), job, at, progress = json.loads(folder.read(name, 4096))
        who = Identity(str(host), str(machine), max(int(pid), 1), str(started))
        return Heartbeat(who, str(job), float(at), int(progress))
    except (FileNotFoundError, ValueError, TypeError, OverflowError, RecursionError):
        return None


class HeartbeatReader:
    """Follows one heartbeat file over time."""

    def __init__(self, folder: Location, name: str) -> None:
        self._folder, self._name = folder, name
        self.beat: Heartbeat | None = None
        self.present = False
        self.silent = self.stalled = 0.0
        self._looked = time.monotonic()

    def look(self) -> None:
        beat, now = read_beat(self._folder, self._name), time.monotonic()
        # A long gap means that we were suspended ourselves, perhaps along with the writer.
        passed, self._looked = min(now - self._looked, SILENCE_SECONDS / 3), now
        self.present = beat is not None
        self.silent = self.silent + passed if beat in (None, self.beat) else 0.0
        moved = beat is not None and (self.beat is None or beat.progress != self.beat.progress)
        self.stalled = 0.0 if moved else self.stalled + passed
        self.beat = beat or self.beat
