"""Any fsspec filesystem but S3, through the calls that all drivers share."""

from __future__ import annotations

import contextlib
import errno
import inspect
import os
import posixpath
import re
import tempfile
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, TypeVar

from engines.storage.location import FileWriter
from engines.storage.remote.store import Address, Store, missing_bucket

T = TypeVar("T")

_BUCKETS = {"gs", "gcs", "az", "abfs", "abfss", "oci", "oss"}
_TEMPORARY = re.compile(r".+\.[0-9a-f]{8}\.tmp")
_BLOCK = 1 << 20
_HELD = 32 << 20


class FsspecStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any], secrets: list[str], loop: Any) -> None:
        import fsspec

        super().__init__(secrets)
        self._url, self._options = url, {**options, "skip_instance_cache": True}
        if "::" not in url:
            driver = fsspec.get_filesystem_class(url.partition("://")[0])
            if driver.async_impl and "loop" in inspect.signature(driver.__init__).parameters:
                self._options["loop"] = loop
        self._fs, self._root = fsspec.core.url_to_fs(url, **self._options)
        self._broken = False
        protocols = {self._fs.protocol} if isinstance(self._fs.protocol, str) else set(self._fs.protocol)
        self._has_buckets = bool(protocols & _BUCKETS)
        # Elsewhere a file can be seen while it is being written, and so is renamed into place.
        self._puts_whole = self._has_buckets or "memory" in protocols
        # Drivers with one connection, such as FTP's and SFTP's, are not safe for threads.
        self.lock: Any = contextlib.nullcontext() if self._fs.async_impl else threading.RLock()

    def path_of(self, url: str) -> str:
        return str(self._root if url == self._url else self._fs._strip_protocol(url))

    def run(self, at: Address, operation: Callable[[Any], T]) -> T:
        """`operation` gets the filesystem, with nothing cached, and anew if its connection broke."""

        def once() -> T:
            import fsspec

            with self.lock:
                if self._broken:
                    self._fs, self._broken = fsspec.core.url_to_fs(self._url, **self._options)[0], False
                self._fs.invalidate_cache()
                self._fs.dircache.clear()
                try:
                    return operation(self._fs)
                except FileNotFoundError:
                    self._check_bucket(at)
                    raise
                except Exception as error:
                    lost = (errno.EIO, errno.EPIPE, errno.ECONNRESET, errno.ETIMEDOUT)
                    if not self._fs.async_impl and self._explain(error, at)[0] in lost:
                        self._broken = True
                    raise

        return self.attempt(at, once)

    def _check_bucket(self, at: Address) -> None:
        if self._has_buckets:
            bucket = at.path.lstrip("/").partition("/")[0]
            try:
                self._fs.info(bucket)
            except FileNotFoundError:
                raise OSError(*missing_bucket(bucket)) from None

    def _listing(self, folder: Address) -> list[str]:
        try:
            paths = self.run(folder, lambda fs: fs.ls(folder.path, detail=False))
        except FileNotFoundError:
            return []
        inside = (path.rstrip("/") for path in paths if path.strip("/") != folder.path.strip("/"))
        return sorted({posixpath.basename(path) for path in inside})

    def names(self, folder: Address) -> list[str]:
        return [name for name in self._listing(folder) if not _TEMPORARY.fullmatch(name)]

    def size(self, file: Address) -> int:
        # Not `exists`, which takes any failure for a no.
        return self.run(file, lambda fs: int(fs.info(file.path)["size"] or 0))

    def read(self, file: Address, limit: int) -> bytes:
        # Some servers refuse a range that passes the end.
        if self.size(file) <= limit:
            return self.run(file, lambda fs: bytes(fs.cat_file(file.path)))
        return self.run(file, lambda fs: bytes(fs.cat_file(file.path, start=0, end=limit)))

    def read_into(self, file: Address, offset: int, buffer: memoryview) -> int:
        def once(fs: Any) -> int:
            data = fs.cat_file(file.path, start=offset, end=offset + len(buffer))
            if len(data) < len(buffer) and offset + len(data) < fs.info(file.path)["size"]:
                raise ConnectionResetError(errno.ECONNRESET, "The answer broke off")
            buffer[: len(data)] = data
            return len(data)

        return self.run(file, once)

    def write(self, file: Address, data: bytes, exclusive: bool) -> None:
        def once(fs: Any) -> None:
            if exclusive:
                with contextlib.suppress(FileNotFoundError):
                    fs.info(file.path)
                    raise FileExistsError(errno.EEXIST, "File exists")
            if self._puts_whole:
                fs.pipe_file(file.path, data, **({"mode": "create"} if exclusive else {}))
                return
            temporary = f"{file.path}.{uuid.uuid4().hex[:8]}.tmp"
            try:
                fs.pipe_file(temporary, data)
                fs.mv(temporary, file.path)
            except Exception:
                with contextlib.suppress(Exception):
                    fs.rm_file(temporary)
                raise

        self.run(file, once)

    def delete(self, files: Sequence[Address]) -> None:
        def remove(file: Address, fs: Any) -> None:
            try:
                fs.rm_file(file.path)
            except Exception:
                # Drivers differ in what they raise for a missing file. This raises FileNotFoundError.
                fs.info(file.path)
                raise

        for file in files:
            with contextlib.suppress(FileNotFoundError):
                self.run(file, lambda fs: remove(file, fs))  # noqa: B023

    def make(self, folder: Address) -> None:
        if self._has_buckets:  # `makedirs` would create a bucket whose name was mistyped.
            self.run(folder, lambda fs: self._check_bucket(folder))
        else:
            with contextlib.suppress(FileExistsError):
                self.run(folder, lambda fs: fs.makedirs(folder.path, exist_ok=True))

    def remove_if_empty(self, folder: Address) -> None:
        # Some drivers' `rmdir` removes what is inside.
        with contextlib.suppress(Exception):
            if not self._has_buckets and not self._listing(folder):
                with self.lock:
                    self._fs.rmdir(folder.path)

    def create(self, file: Address, size: int) -> FileWriter:
        return _InOrder(self, file, self.run(file, lambda fs: fs.open(file.path, "wb")))

    def copy(self, source: Address, target: Address) -> None:
        self.run(target, lambda fs: fs.cp_file(source.path, target.path))

    def drop_unfinished(self, folder: Address, prefix: str) -> None:
        if not self._puts_whole:
            left = (name for name in self._listing(folder) if _TEMPORARY.fullmatch(name))
            self.delete([folder.join(name) for name in left if name.startswith(prefix)])


class _InOrder(FileWriter):
    """A driver's file takes bytes in order. Early blocks wait in memory, and past a bound on disk."""

    alignment = _BLOCK

    def __init__(self, store: FsspecStore, at: Address, file: Any) -> None:
        self._store, self._at, self._file = store, at, file
        self._lock = threading.Lock()
        self._sent = self._held = 0
        self._early: dict[int, bytes | int] = {}
        self._spill: IO[bytes] | None = None

    def write(self, offset: int, data: memoryview) -> None:
        with self._lock:
            if self._file is None:
                raise OSError(errno.EBADF, "The upload has ended", self._at.url)
            if offset != self._sent:
                self._hold(offset, data)
                return
            self._send(data)
            while (block := self._early.pop(self._sent, None)) is not None:
                if isinstance(block, bytes):
                    self._held -= len(block)
                    self._send(memoryview(block))
                elif self._spill is not None:
                    self._send(memoryview(os.pread(self._spill.fileno(), block, self._sent)))

    def _hold(self, offset: int, data: memoryview) -> None:
        if self._held + len(data) <= _HELD:
            self._early[offset] = bytes(data)
            self._held += len(data)
            return
        self._spill = self._spill or tempfile.TemporaryFile()  # noqa: SIM115
        self._spill.seek(offset)
        self._spill.write(data)
        self._spill.flush()
        self._early[offset] = len(data)

    def _send(self, data: memoryview) -> None:
        # In small steps, so that a heartbeat gets its turn on a driver with one connection.
        for start in range(0, len(data), _BLOCK):
            self._once(self._file.write, bytes(data[start : start + _BLOCK]))
        self._sent += len(data)

    def _once(self, operation: Callable[..., object], *arguments: object) -> None:
        """A stream cannot be told to repeat a write, so retries are left to the driver."""
        try:
            with self._store.lock:
                operation(*arguments)
            return
        except Exception as error:
            failure = self._store.failure(error, self._at)
        raise failure

    def finish(self, size: int) -> None:
        try:
            if self._file is None or self._sent != size:
                raise OSError(errno.EINVAL, f"The blocks written do not make up {size} bytes", self._at.url)
            self._once(self._file.close)
            if (stored := self._store.size(self._at)) != size:
                raise OSError(errno.EIO, f"The server has {stored} bytes of {size}", self._at.url)
            self._file = None
        finally:
            self.discard()

    def discard(self) -> None:
        from fsspec.spec import AbstractBufferedFile

        with self._lock:
            file, self._file, self._early = self._file, None, {}
            if self._spill is not None:
                with contextlib.suppress(OSError):
                    self._spill.close()
        if file is None:
            return
        with contextlib.suppress(Exception), self._store.lock:
            if isinstance(file, AbstractBufferedFile):
                # Closing it, as the garbage collector would, publishes what there is.
                try:
                    file.discard()
                finally:
                    file.closed = True
            else:
                file.close()
        with contextlib.suppress(OSError):
            self._store.delete([self._at])
