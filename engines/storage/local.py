"""A folder on a local or network filesystem."""

from __future__ import annotations

import contextlib
import errno
import os

from engines.storage.direct import LocalReader, LocalWriter, naming, open_plain, write_all
from engines.storage.location import FileReader, FileWriter, Location, is_temporary, temporary_for
from engines.storage.retry import retry


class LocalLocation(Location):
    remote = False

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def path(self, name: str = "") -> str:
        return os.path.join(self._folder, name) if name else self._folder

    def child(self, name: str) -> Location:
        return LocalLocation(self.path(name))

    def names(self) -> list[str]:
        return [name for name in self._listing() if not is_temporary(name)]

    def temporaries(self) -> list[str]:
        return [name for name in self._listing() if is_temporary(name)]

    def size(self, name: str) -> int:
        return retry(lambda: os.lstat(self.path(name))).st_size

    def read(self, name: str, limit: int) -> bytes:
        def attempt() -> bytes:
            descriptor, size = open_plain(self.path(name))
            with open(descriptor, "rb") as file:
                return file.read(min(size, limit))

        with naming(self.path(name)):
            return retry(attempt)

    def write(
        self, name: str, data: bytes, *, durable: bool = False, exclusive: bool = False, owner: str = ""
    ) -> None:
        path, temporary = self.path(name), self.path(temporary_for(name, owner))
        try:
            _write_new(temporary, data, durable)
            if exclusive:
                _publish_once(temporary, path, data, durable)
            else:
                retry(lambda: os.replace(temporary, path))
                return
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            error.filename = path
            raise
        with contextlib.suppress(OSError):
            os.unlink(temporary)

    def delete(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                retry(lambda: os.unlink(self.path(name)))  # noqa: B023

    def make(self) -> None:
        parent = LocalLocation(os.path.dirname(self._folder))
        if parent.path() == self._folder:
            return
        if not os.path.isdir(parent.path()):
            parent.make()
        try:
            retry(lambda: os.mkdir(self._folder))
        except FileExistsError:
            # On NFS the answer to `isdir` may be stale, so only a definite file is an error.
            if os.path.isfile(self._folder):
                raise NotADirectoryError(errno.ENOTDIR, "Not a folder", self._folder) from None
        # Also if it was there: its maker may have died before this. A parent need not be readable.
        with contextlib.suppress(PermissionError):
            parent.sync()

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self._folder)

    def sync(self) -> None:
        descriptor = retry(lambda: os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY))
        try:
            with naming(self._folder):
                os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some filesystems cannot sync a folder.
                raise
        finally:
            os.close(descriptor)

    def create(self, name: str, size: int, *, direct: bool = True) -> FileWriter:
        return LocalWriter(self.path(name), size, direct)

    def open(self, name: str) -> FileReader:
        return LocalReader(self.path(name))

    def link(self, source: Location, source_name: str, name: str) -> None:
        if not isinstance(source, LocalLocation):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV), self.path(name))
        retry(lambda: os.link(source.path(source_name), self.path(name), follow_symlinks=False))

    def _listing(self) -> list[str]:
        try:
            return retry(lambda: os.listdir(self._folder))
        except FileNotFoundError:
            return []


def _write_new(path: str, data: bytes, durable: bool) -> None:
    descriptor = retry(lambda: os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
    try:
        write_all(descriptor, memoryview(data), 0)
        if durable:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _publish_once(temporary: str, path: str, data: bytes, durable: bool) -> None:
    try:
        retry(lambda: os.link(temporary, path))
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # Without hard links the file is briefly empty, which its readers allow for.
        _write_new(path, data, durable)
