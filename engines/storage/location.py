"""What the catalog and the reader need of a place that holds files.

Names are relative to the location and use `/`. Failures are `OSError`s that carry the path: a missing
file is `FileNotFoundError`, and nothing else is, not even a miss that a mount has cached. Each operation
retries transient errors, for as long as `within` says. Locations are pickled to reach a writer process, and
all methods may be called from several threads.
"""

from __future__ import annotations

import copy
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

from engines.runtime.workers import Workers
from engines.storage.retry import BRIEF, Patience

_FEW = 64
_TEMPORARY = re.compile(r".+\.[0-9a-f]{8}\.tmp")


class FileWriter(ABC):
    """A large file being written, in any order and from several threads."""

    alignment: int
    """A power of two. Each write starts at a multiple of it, and ends at one or at the end of the file."""

    @abstractmethod
    def write(self, offset: int, data: memoryview) -> None:
        """Store `data`. The caller may reuse the memory once this returns."""

    @abstractmethod
    def finish(self, size: int) -> None:
        """Make the file's `size` bytes durable, and let go of it."""

    @abstractmethod
    def discard(self) -> None:
        """Let go of an unfinished file. Never raises."""


class FileReader(ABC):
    """A large file being read, from several threads."""

    size: int

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fill `buffer`, stopping short only at the end of the file. Returns the count of bytes read."""

    @abstractmethod
    def close(self) -> None: ...


class Location(ABC):
    """A folder on a filesystem, or a prefix in an object store."""

    remote: bool
    """Whether each operation is a network request, so that few large ones are better than many small."""

    patience: Patience = BRIEF

    def within(self, timeout: float, cancelled: Callable[[], bool] | None = None) -> Self:
        """This folder, where each operation is retried for `timeout` seconds, as are those of its children.

        With 0 there is one attempt. Once `cancelled()` says so, an operation gets only its first few, which
        leaves enough for clearing up. `cancelled` does not reach another process.
        """
        patient = copy.copy(self)
        patient.patience = Patience(timeout) if cancelled is None else Patience(timeout, cancelled)
        return patient

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.path()!r})"

    @abstractmethod
    def path(self, name: str = "") -> str:
        """The path or URL to show to people. It holds no credentials."""

    @abstractmethod
    def child(self, name: str) -> Location:
        """The folder `name` in this one, which need not exist."""

    @abstractmethod
    def names(self) -> list[str]:
        """The files and folders directly in this one, never from a cache. Empty if it does not exist."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    def exists(self, name: str) -> bool:
        """On a network mount, a yes may come from a cache."""
        try:
            self.size(name)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes:
        """The first `limit` bytes of a file, or all of a shorter one."""

    @abstractmethod
    def write(
        self,
        name: str,
        data: bytes,
        *,
        durable: bool = False,
        exclusive: bool = False,
        owner: str = "",
        provided: Callable[[], None] = lambda: None,
    ) -> None:
        """Put a small file in place atomically. With `exclusive`, `FileExistsError` if it is there.

        With `durable` the contents survive a power cut, and after `sync()` the name does too. Where the
        file passes through a temporary, `drop_unfinished(owner)` removes that, and so makes this write fail.
        `provided` is called just before the file would appear, and may raise to prevent that.
        """

    @abstractmethod
    def delete(self, *names: str) -> None:
        """Remove files, in no fixed order. One that is not there is no error."""

    @abstractmethod
    def make(self) -> None:
        """Create this folder and its parents, durably."""

    @abstractmethod
    def remove_if_empty(self) -> None: ...

    @abstractmethod
    def sync(self) -> None:
        """Make the creations, renames and deletions in this folder durable."""

    @abstractmethod
    def create(self, name: str, size: int, *, direct: bool = True) -> FileWriter:
        """Start a large file of about `size` bytes. `direct` asks to bypass the page cache if possible."""

    @abstractmethod
    def open(self, name: str) -> FileReader: ...

    @abstractmethod
    def link(self, source: Location, source_name: str, name: str) -> None:
        """Give this folder a file with the bytes of another, without sending them. `OSError` if it cannot."""

    def temporaries(self) -> list[str]:
        """The files that `write` has yet to rename into place, which `names()` does not show."""
        return []

    def drop_unfinished(self, prefix: str) -> None:
        """Free what killed writers of files named `prefix`... left behind that `names()` does not show."""
        self.delete(*(name for name in self.temporaries() if name.startswith(prefix)))


def for_each(operation: Callable[[str], object], names: Sequence[str]) -> None:
    """With many names it uses threads, since each call may wait for a server."""
    if len(names) <= _FEW:
        for name in names:
            operation(name)
        return
    with Workers(16, "storage") as workers:
        workers.each(lambda name, lane: operation(name), names)


def temporary_for(name: str, owner: str) -> str:
    return ".".join(filter(None, [owner, name, secrets.token_hex(4), "tmp"]))


def is_temporary(name: str) -> bool:
    return _TEMPORARY.fullmatch(name) is not None
