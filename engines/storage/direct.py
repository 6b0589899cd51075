"""Large local files, by direct I/O wherever the filesystem and the caller's memory allow it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import stat
import sys
from collections.abc import Callable, Iterator

from engines.runtime.memory import address_of
from engines.storage.location import FileReader, FileWriter
from engines.storage.retry import retry

BLOCK = 4096
_WORTH_DIRECT = 256 << 10
_libc = ctypes.CDLL(None, use_errno=True)


class NotPlainFile(OSError):
    """A link, pipe, device or folder stands where a file should."""


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Errors from calls on a descriptor do not say which file it is."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or path
        raise


def open_plain(path: str) -> tuple[int, int]:
    """Open a regular file to read, and give its size. A link could lead anywhere, and a pipe would block."""
    try:
        descriptor = retry(lambda: os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
    except OSError as error:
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


def write_all(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = retry(lambda: os.pwrite(descriptor, data, offset))  # noqa: B023
        if count == 0:
            raise OSError(errno.EIO, "Nothing could be written")
        data, offset = data[count:], offset + count


class _DirectLane:
    """A second descriptor on a file, for the aligned part of each transfer. It retires if it is refused."""

    def __init__(self, path: str, flags: int, wanted: bool) -> None:
        self._descriptor = -1
        if wanted and hasattr(os, "O_DIRECT"):
            # Whatever is wrong with the file itself, the ordinary descriptor will say.
            with contextlib.suppress(OSError):
                self._descriptor = os.open(path, flags | os.O_DIRECT | os.O_NOFOLLOW)
        self.usable = self._descriptor >= 0

    def transfer(self, call: Callable[[int, memoryview], int], offset: int, data: memoryview) -> int:
        """Move a first part of `data`, perhaps none of it, and return its length."""
        aligned = len(data) // BLOCK * BLOCK
        if not (self.usable and aligned) or data.readonly or (offset | address_of(data)) % BLOCK:
            return 0
        try:
            return retry(lambda: call(self._descriptor, data[:aligned]))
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

    def __init__(self, path: str, size: int, direct: bool) -> None:
        self._path = path
        with contextlib.ExitStack() as opened, naming(path):
            self._descriptor = retry(lambda: os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666))
            opened.callback(os.close, self._descriptor)
            # A lost write-back is reported once to each descriptor, so a retried write could swallow it.
            self._witness = retry(lambda: os.open(path, os.O_WRONLY))
            opened.callback(os.close, self._witness)
            self._direct = _DirectLane(path, os.O_WRONLY, direct and size >= _WORTH_DIRECT)
            opened.callback(self._direct.close)
            if size >= _WORTH_DIRECT:
                _reserve(self._descriptor, size)
            self._opened = opened.pop_all()

    @property
    def direct(self) -> bool:
        """Whether aligned writes bypass the page cache. Some filesystems refuse only at the first one."""
        return self._direct.usable

    def write(self, offset: int, data: memoryview) -> None:
        with naming(self._path):
            done = self._direct.transfer(lambda fd, part: os.pwrite(fd, part, offset), offset, data)
            write_all(self._descriptor, data[done:], offset + done)

    def finish(self, size: int) -> None:
        with naming(self._path), self._opened:
            retry(lambda: os.ftruncate(self._descriptor, size))
            # Never retried: after a failure the kernel forgets the lost pages, and a second try succeeds.
            os.fsync(self._witness)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._opened.close()


class LocalReader(FileReader):
    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor, self.size = open_plain(path)
        self._direct = _DirectLane(path, os.O_RDONLY, self.size >= _WORTH_DIRECT)
        if not self._direct.is_on(self._descriptor):  # The name was given to another file in between.
            self._direct.close()

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with naming(self._path):
            done = self._direct.transfer(lambda fd, part: os.preadv(fd, [part], offset), offset, buffer)
            while done < len(buffer):
                count = retry(lambda: os.preadv(self._descriptor, [buffer[done:]], offset + done))  # noqa: B023
                if count == 0:
                    break
                done += count
            return done

    def close(self) -> None:
        self._direct.close()
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def _reserve(descriptor: int, size: int) -> None:
    """Direct writes that extend a file take turns, and a full disk is best found before any work."""
    # Not `os.posix_fallocate`: where the filesystem lacks the call, glibc writes to every block instead.
    if sys.platform == "linux" and _libc.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))
