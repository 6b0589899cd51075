"""No save commits unless its engine has read the whole snapshot, even if another process does the commit."""

from __future__ import annotations

import contextlib
import os
import select
import threading
from typing import Any, NamedTuple

from engines.errors import SaveFailed


def unread_error() -> SaveFailed:
    return SaveFailed("the engine wrote its files without having read the whole snapshot")


class ReadGuard:
    """The trainer's side. A pickled copy learns of `note_read` by a byte in a pipe."""

    def __init__(self) -> None:
        self._read = False
        self._pipe: tuple[int, int] | None = None
        self._lock = threading.Lock()

    def note_read(self) -> None:
        with self._lock:
            if self._pipe is not None and not self._read:
                os.write(self._pipe[1], b"!")
            self._read = True

    def check(self) -> None:
        if not self._read:
            raise unread_error()

    def close(self) -> None:
        with self._lock:
            pipe, self._pipe = self._pipe, None
        for descriptor in pipe or ():
            os.close(descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            if self._read:
                return _PipeGuard, ("", 0)
            self._pipe = self._pipe or os.pipe()
            return _PipeGuard, (f"/proc/{os.getpid()}/fd/{self._pipe[0]}", os.fstat(self._pipe[0]).st_ino)


class _PipeGuard(NamedTuple):
    """It passes where the pipe is out of reach, as on another machine. The trainer then checks afterwards."""

    path: str
    inode: int

    def check(self) -> None:
        with contextlib.suppress(OSError):
            if os.readlink(self.path) != f"pipe:[{self.inode}]":
                return
            with open(os.open(self.path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
                watcher = select.poll()
                watcher.register(pipe, select.POLLIN)
                if not watcher.poll(0):
                    raise unread_error()
