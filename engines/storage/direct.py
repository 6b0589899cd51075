"""Large local files, by direct I/O wherever the filesystem and the caller's memory allow it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import stat
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from engines.runtime.memory import address_of
from engines.storage.location import FileReader, FileWriter
from engines.storage.misses import listed, past_cached_misses
from engines.storage.retry import BRIEF, Patience

T = TypeVar("T")

BLOCK = 4096
_WORTH_DIRECT = 256 << 10
_libc = ctypes.CDLL(None, use_errno=True)


class NotPlainFile(OSError):
    """A link, pipe, device or folder stands where a file should."""


class LinkedFile(NotPlainFile):
    """A symbolic link that is not to be followed, or that leads nowhere."""


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Errors from calls on a descriptor do not say which file it is."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or path
        raise


def open_plain(path: str, *, follow_links: bool = False) -> tuple[int, int]:
    """Open a regular file to read, and give its size. A link could lead anywhere, and a pipe would block."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | (0 if follow_links else os.O_NOFOLLOW))
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENOENT) and os.path.islink(path):
            what = "A symbolic link that leads nowhere" if follow_links else "A symbolic link"
            raise LinkedFile(errno.ELOOP, what, path) from None
        if error.errno in (errno.ELOOP, errno.ENXIO):
            raise NotPlainFile(error.errno, "Not a regular file", path) from None
        raise
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise NotPlainFile(errno.EINVAL, "Not a regular file", path)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor, status.st_size


def write_all(descriptor: int, data: memoryview, offset: int, path: str, patience: Patience) -> None:
    while data:
        count = _while_there(path, patience, lambda: os.pwrite(descriptor, data, offset))  # noqa: B023
        if count == 0:
            raise OSError(errno.EIO, "Nothing could be written")
        data, offset = data[count:], offset + count


def _while_there(path: str, patience: Patience, call: Callable[[], T]) -> T:
    """Retry a call on a descriptor. That of a file which another client has removed stays stale for ever."""

    def attempt() -> T:
        try:
            return call()
        except OSError as error:
            if error.errno == errno.ESTALE and not listed(*os.path.split(path)):
                raise FileNotFoundError(errno.ENOENT, "It was removed while it was open", path) from None
            raise

    return patience.retry(attempt)


class _DirectLane:
    """A second descriptor on a file, for the aligned part of each transfer. It retires if it is refused."""

    def __init__(self, path: str, flags: int, wanted: bool) -> None:
        self._descriptor = -1
        if wanted and hasattr(os, "O_DIRECT"):
            # Whatever is wrong with the file itself, the ordinary descriptor will say.
            with contextlib.suppress(OSError):
                self._descriptor = os.open(path, flags | os.O_DIRECT)
        self.usable = self._descriptor >= 0

    def transfer(self, call: Callable[[int, memoryview], int], offset: int, data: memoryview) -> int:
        """Move a first part of `data`, perhaps none of it, and return its length."""
        aligned = len(data) // BLOCK * BLOCK
        if not (self.usable and aligned) or data.readonly or (offset | address_of(data)) % BLOCK:
            return 0
        try:
            return call(self._descriptor, data[:aligned])
        except OSError as error:
            # EFAULT: memory that a device driver has mapped.
            if error.errno not in (errno.EINVAL, errno.EFAULT, errno.ENOTSUP):
                raise
            self.usable = False
            return 0

    def is_on(self, descriptor: int) -> bool:
        return self._descriptor < 0 or os.path.sameopenfile(self._descriptor, descriptor)

    def close(self) -> None:
        descriptor, self._descriptor, self.usable = self._descriptor, -1, False
        if descriptor >= 0:
            os.close(descriptor)


class LocalWriter(FileWriter):
    alignment = BLOCK

    def __init__(self, path: str, size: int, direct: bool, patience: Patience = BRIEF) -> None:
        self._path, self._patience = path, patience
        flags = os.O_WRONLY | os.O_NOFOLLOW
        with contextlib.ExitStack() as opened, naming(path):
            self._descriptor = os.open(path, flags | os.O_CREAT, 0o666)
            opened.callback(os.close, self._descriptor)
            # A lost write-back is reported once to each descriptor, so a retried write could swallow it.
            self._witness = os.open(path, flags)
            opened.callback(os.close, self._witness)
            self._direct = _DirectLane(path, flags, direct and size >= _WORTH_DIRECT)
            opened.callback(self._direct.close)
            if size >= _WORTH_DIRECT:
                _reserve(self._descriptor, size)
            self._opened = opened.pop_all()

    @property
    def direct(self) -> bool:
        """Whether aligned writes bypass the page cache. Some filesystems refuse only at the first one."""
        return self._direct.usable

    def write(self, offset: int, data: memoryview) -> None:
        def directly() -> int:
            return self._direct.transfer(lambda fd, part: os.pwrite(fd, part, offset), offset, data)

        with naming(self._path):
            done = _while_there(self._path, self._patience, directly)
            write_all(self._descriptor, data[done:], offset + done, self._path, self._patience)

    def finish(self, size: int) -> None:
        with naming(self._path), self._opened:
            _while_there(self._path, self._patience, lambda: os.ftruncate(self._descriptor, size))
            # Never retried: after a failure the kernel forgets the lost pages, and a second try succeeds.
            os.fsync(self._witness)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._opened.close()


class LocalReader(FileReader):
    def __init__(self, path: str, patience: Patience = BRIEF, *, follow_links: bool = False) -> None:
        self._path, self._patience, self._follow_links = path, patience, follow_links
        self._descriptor, self.size = open_plain(path, follow_links=follow_links)
        flags = os.O_RDONLY | (0 if follow_links else os.O_NOFOLLOW)
        self._direct = _DirectLane(path, flags, self.size >= _WORTH_DIRECT)
        try:
            if not self._direct.is_on(self._descriptor):  # The name was given to another file in between.
                self._direct.close()
        except OSError:
            self.close()
            raise

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with naming(self._path):
            return self._patience.retry(lambda: self._read(offset, buffer))

    def _read(self, offset: int, buffer: memoryview) -> int:
        try:
            done = self._direct.transfer(lambda fd, part: os.preadv(fd, [part], offset), offset, buffer)
            return done + _read_all(self._descriptor, buffer[done:], offset + done)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        # Only the name can tell a file that another client has removed from a server that has changed.
        path, follow = self._path, self._follow_links
        descriptor, _ = past_cached_misses(path, lambda: open_plain(path, follow_links=follow))
        try:
            return _read_all(descriptor, buffer, offset)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        self._direct.close()
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def _read_all(descriptor: int, buffer: memoryview, offset: int) -> int:
    done = 0
    while done < len(buffer) and (count := os.preadv(descriptor, [buffer[done:]], offset + done)):
        done += count
    return done


def _reserve(descriptor: int, size: int) -> None:
    """Direct writes that extend a file take turns, and a full disk is best found before any work."""
    # Not `os.posix_fallocate`: where the filesystem lacks the call, glibc writes to every block instead.
    if sys.platform == "linux" and _libc.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))
