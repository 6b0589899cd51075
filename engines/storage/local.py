"""A folder on a local or network filesystem.

A network mount may carry a call out and lose its answer, so a call that fails is checked against the folder.
"""

from __future__ import annotations

import contextlib
import copy
import errno
import os
from collections.abc import Callable
from typing import TypeVar

from engines.storage.direct import LocalReader, LocalWriter, naming, open_plain, write_all
from engines.storage.location import (
    FileReader,
    FileWriter,
    Location,
    for_each,
    is_temporary,
    temporary_for,
)
from engines.storage.misses import listed, past_cached_misses

T = TypeVar("T")

_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
_NO_RENAME = (
    "This mount cannot rename files, which a commit needs. If it shows a bucket, as Mountpoint for S3 does, "
    "give the bucket's URL in place of the path, such as s3://BUCKET/PREFIX"
)


class LocalLocation(Location):
    remote = False

    def __init__(self, folder: str, *, follow_links: bool = False) -> None:
        """With `follow_links`, a symbolic link to a regular file is read as that file."""
        self._folder, self._follow_links = folder, follow_links

    def path(self, name: str = "") -> str:
        return os.path.join(self._folder, name) if name else self._folder

    def child(self, name: str) -> Location:
        return self._at(self.path(name))

    def _at(self, folder: str) -> LocalLocation:
        other = copy.copy(self)
        vars(other).update(_folder=folder)
        return other

    def _on(self, name: str, operation: Callable[[str], T]) -> T:
        """Run a call on the path of `name`, which is expected to be there."""
        path = self.path(name)
        with naming(path):
            return self.patience.retry(lambda: past_cached_misses(path, lambda: operation(path)))

    def names(self) -> list[str]:
        return [name for name in self._listing() if not is_temporary(name)]

    def temporaries(self) -> list[str]:
        return [name for name in self._listing() if is_temporary(name)]

    def size(self, name: str) -> int:
        status = self._on(name, os.lstat)
        if self._follow_links:
            with contextlib.suppress(FileNotFoundError):  # A link that dangles is there, and `open` tells.
                status = self._on(name, os.stat)
        return status.st_size

    def read(self, name: str, limit: int) -> bytes:
        def attempt(path: str) -> bytes:
            descriptor, size = open_plain(path, follow_links=self._follow_links)
            with open(descriptor, "rb") as file:
                data = file.read(min(size + 1, limit))
                # The size may be cached from a file that another client has since replaced.
                return data + file.read(limit - len(data)) if len(data) > size else data

        return self._on(name, attempt)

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
        path, temporary = self.path(name), self.path(temporary_for(name, owner))
        try:
            self._write_file(temporary, data, durable, os.O_TRUNC)
            provided()
            if not exclusive:
                self._rename(temporary, name, data)
                return
            self._publish_once(temporary, path, data, durable)
        except Exception as error:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            if isinstance(error, OSError) and error.filename in (None, temporary):
                error.filename = path
            raise
        with contextlib.suppress(OSError):
            self.delete(os.path.basename(temporary))

    def _write_file(self, path: str, data: bytes, durable: bool, flags: int) -> None:
        flags |= os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
        with naming(path):
            descriptor = self._on("", lambda _: os.open(path, flags, 0o666))
        try:
            write_all(descriptor, memoryview(data), 0, path, self.patience)
            if durable:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def _rename(self, temporary: str, name: str, data: bytes) -> None:
        try:
            self.patience.retry(lambda: os.replace(temporary, self.path(name)))
        except FileNotFoundError:
            with contextlib.suppress(FileNotFoundError):
                if self.read(name, len(data) + 1) == data:
                    return
            raise
        except OSError as error:
            # EPERM is also the answer for a file that is immutable, or another user's.
            if error.errno in (*_UNSUPPORTED, errno.EXDEV) and not (
                error.errno == errno.EPERM and self.exists(name)
            ):
                raise OSError(error.errno, _NO_RENAME, self._folder) from None
            raise

    def _publish_once(self, temporary: str, path: str, data: bytes, durable: bool) -> None:
        try:
            self._link(temporary, path)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            # Without hard links the file is briefly empty, which its readers allow for.
            self._write_file(path, data, durable, os.O_EXCL)

    def _link(self, source: str, path: str) -> None:
        try:
            self.patience.retry(lambda: os.link(source, path, follow_symlinks=False))
        except FileExistsError:
            with contextlib.suppress(FileNotFoundError):
                if self.patience.retry(lambda: os.path.samestat(os.lstat(source), os.lstat(path))):
                    return
            raise

    def delete(self, *names: str) -> None:
        missed = []

        def unlink(name: str) -> None:
            try:
                self.patience.retry(lambda: os.unlink(self.path(name)))
            except FileNotFoundError:
                missed.append(name)

        for_each(unlink, names)
        if missed:
            for_each(unlink, list(self.patience.retry(lambda: listed(self._folder, *missed))))

    def make(self) -> None:
        parent = self._at(os.path.dirname(self._folder))
        if parent.path() == self._folder:
            return
        if not os.path.isdir(parent.path()):
            parent.make()
        try:
            self.patience.retry(lambda: os.mkdir(self._folder))
        except FileExistsError:
            # On NFS the answer to `isdir` may be stale, so only a definite file is an error.
            if os.path.isfile(self._folder):
                raise NotADirectoryError(errno.ENOTDIR, "Not a folder", self._folder) from None
        # Also if it was there: its maker may have died before this. A parent need not be readable.
        with contextlib.suppress(PermissionError):
            parent.sync()

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.patience.retry(lambda: os.rmdir(self._folder), doubtful=False)

    def sync(self) -> None:
        descriptor = self._on("", lambda path: os.open(path, os.O_RDONLY | os.O_DIRECTORY))
        try:
            with naming(self._folder):
                os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some filesystems cannot sync a folder.
                raise
        finally:
            os.close(descriptor)

    def create(self, name: str, size: int, *, direct: bool = True) -> FileWriter:
        return self._on("", lambda _: LocalWriter(self.path(name), size, direct, self.patience))

    def open(self, name: str) -> FileReader:
        return self._on(name, lambda path: LocalReader(path, self.patience, follow_links=self._follow_links))

    def link(self, source: Location, source_name: str, name: str) -> None:
        if not isinstance(source, LocalLocation) or os.path.islink(source.path(source_name)):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV), self.path(name))
        self._link(source.path(source_name), self.path(name))

    def _listing(self) -> list[str]:
        try:
            return self._on("", os.listdir)
        except FileNotFoundError:
            return []
