"""A folder on any other fsspec filesystem, through the calls that all drivers share."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import inspect
import os
import posixpath
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any, Protocol, TypeVar

from engines.storage.location import FileReader, FileWriter, Location, for_each, is_temporary, temporary_for
from engines.storage.remote.location import RemoteLocation
from engines.storage.remote.requests import Address, RangeReader, Requests, cause_of, missing_bucket
from engines.storage.remote.server import Server

T = TypeVar("T")

_BUCKETS = {"gs", "gcs", "az", "abfs", "abfss", "oci", "oss"}
_BLOCK = 1 << 20
_HELD = 32 << 20


class FsspecClient:
    """One process's connection to a filesystem."""

    def __init__(self, server: Server[FsspecClient], loop: asyncio.AbstractEventLoop) -> None:
        import fsspec

        url, self.requests = server.url, Requests(server)
        self._url, self._options = url, {**server.options, "skip_instance_cache": True}
        if "::" not in url:
            driver = fsspec.get_filesystem_class(url.partition("://")[0])
            takes = inspect.signature(driver.__init__).parameters.values()
            if driver.async_impl and any(it.name == "loop" or it.kind is it.VAR_KEYWORD for it in takes):
                self._options["loop"] = loop
        self._fs, self._root = fsspec.core.url_to_fs(url, **self._options)
        self._broken = False
        self._found_buckets: set[str] = set()
        protocols = {self._fs.protocol} if isinstance(self._fs.protocol, str) else set(self._fs.protocol)
        self.has_buckets = bool(protocols & _BUCKETS)
        # Elsewhere a file can be seen while it is being written, and so is renamed into place.
        self.puts_whole = self.has_buckets or "memory" in protocols
        # Drivers with one connection, such as FTP's and SFTP's, are not safe for threads.
        self.lock: Any = contextlib.nullcontext() if self._fs.async_impl else threading.RLock()

    def path_of(self, url: str) -> str:
        import fsspec

        return str(self._root if url == self._url else fsspec.core.strip_protocol(url))

    def run(
        self, at: Address, operation: Callable[[Any], T], provided: Callable[[], None] = lambda: None
    ) -> T:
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
                    self.check_bucket(at)
                    raise
                except Exception as error:
                    lost = (errno.EIO, errno.EPIPE, errno.ECONNRESET, errno.ETIMEDOUT)
                    if not self._fs.async_impl and cause_of(error, at).errno in lost:
                        self._broken = True
                    raise

        return self.requests.with_retries(at, once, provided)

    def remove_folder(self, folder: Address) -> None:
        """Not retried, since drivers differ in what they raise when another process was quicker."""
        with self.lock:
            self._fs.rmdir(folder.path)

    def check_bucket(self, at: Address) -> None:
        bucket = at.path.lstrip("/").partition("/")[0]
        if self.has_buckets and bucket not in self._found_buckets:
            try:
                self._fs.info(bucket)
            except FileNotFoundError:
                raise OSError(*missing_bucket(bucket)) from None
            except PermissionError:
                pass  # One may have rights on the objects only.
            self._found_buckets.add(bucket)


class FsspecLocation(RemoteLocation[FsspecClient]):
    def names(self) -> list[str]:
        return [name for name in self._listing() if not is_temporary(name)]

    def temporaries(self) -> list[str]:
        return [] if self._client.puts_whole else [name for name in self._listing() if is_temporary(name)]

    def size(self, name: str) -> int:
        file = self.folder.join(name)
        # Not the driver's `exists`, which takes any failure for a no.
        return self._client.run(file, lambda fs: int(fs.info(file.path)["size"] or 0))

    def read(self, name: str, limit: int) -> bytes:
        file, end = self.folder.join(name), max(limit, 1)
        # Some servers refuse a range that passes the end.
        span = {} if self.size(name) <= end else {"start": 0, "end": end}
        return self._client.run(file, lambda fs: bytes(fs.cat_file(file.path, **span)))[:limit]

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
        client, file, data = self._client, self.folder.join(name), bytes(data)
        temporary, sent = self.folder.join(temporary_for(name, owner)), False

        def publish(fs: Any) -> None:
            nonlocal sent
            if sent:  # The attempt before may have taken effect, and lost its answer.
                with contextlib.suppress(FileNotFoundError):
                    if fs.cat_file(file.path) == data:
                        return
            if exclusive:
                with contextlib.suppress(FileNotFoundError):
                    fs.info(file.path)
                    raise FileExistsError(errno.EEXIST, "File exists")
            sent = True
            if client.puts_whole:
                fs.pipe_file(file.path, data, **({"mode": "create"} if exclusive else {}))
            else:
                fs.mv(temporary.path, file.path)

        if client.puts_whole:
            client.run(file, publish, provided)
            return
        try:
            client.run(file, lambda fs: fs.pipe_file(temporary.path, data))
            client.run(file, publish, provided)
        except Exception:
            with contextlib.suppress(OSError):
                self.within(0).delete(posixpath.basename(temporary.path))
            raise

    def delete(self, *names: str) -> None:
        def remove(file: Address, fs: Any) -> None:
            try:
                fs.rm_file(file.path)
            except Exception:
                # Drivers differ in what they raise for a missing file. This raises FileNotFoundError.
                fs.info(file.path)
                raise

        def delete(name: str) -> None:
            file = self.folder.join(name)
            with contextlib.suppress(FileNotFoundError):
                self._client.run(file, functools.partial(remove, file))

        for_each(delete, names)

    def make(self) -> None:
        client, folder = self._client, self.folder
        if client.has_buckets:  # `makedirs` would create a bucket whose name was mistyped.
            client.run(folder, lambda fs: client.check_bucket(folder))
        else:
            with contextlib.suppress(FileExistsError):
                client.run(folder, lambda fs: fs.makedirs(folder.path, exist_ok=True))

    def remove_if_empty(self) -> None:
        # Some drivers' `rmdir` removes what is inside.
        with contextlib.suppress(Exception):
            if not self._client.has_buckets and not self._listing():
                self._client.remove_folder(self.folder)

    def create(self, name: str, size: int, *, direct: bool = True) -> FileWriter:
        return InOrder(self.folder.join(name), _DriverFile(self, name))

    def open(self, name: str) -> FileReader:
        return RangeReader(self.size(name), functools.partial(self._read_into, self.folder.join(name)))

    def link(self, source: Location, source_name: str, name: str) -> None:
        if not isinstance(source, FsspecLocation) or source.server.client is not self._client:
            raise OSError(errno.EXDEV, "The source is on another filesystem", self.path(name))
        original, target = source.folder.join(source_name), self.folder.join(name)
        self._client.run(target, lambda fs: fs.cp_file(original.path, target.path))

    def _listing(self) -> list[str]:
        folder = self.folder
        try:
            paths = self._client.run(folder, lambda fs: fs.ls(folder.path, detail=False))
        except FileNotFoundError:
            return []
        inside = (path.rstrip("/") for path in paths if path.strip("/") != folder.path.strip("/"))
        return sorted({posixpath.basename(path) for path in inside})

    def _read_into(self, file: Address, offset: int, buffer: memoryview) -> int:
        def once(fs: Any) -> int:
            data = fs.cat_file(file.path, start=offset, end=offset + len(buffer))
            if len(data) < len(buffer) and offset + len(data) < fs.info(file.path)["size"]:
                raise ConnectionResetError(errno.ECONNRESET, "The answer broke off")
            buffer[: len(data)] = data
            return len(data)

        return self._client.run(file, once)


class Stream(Protocol):
    """A file that takes its bytes in order."""

    def send(self, data: memoryview) -> None: ...

    def finish(self, size: int) -> None: ...

    def discard(self) -> None: ...


class InOrder(FileWriter):
    """Puts blocks in order for a stream. Early ones wait in memory, and past a bound on disk."""

    alignment = _BLOCK

    def __init__(self, file: Address, stream: Stream) -> None:
        self._at = file
        self._file: Stream | None = stream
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
            self._send(self._file, data)
            while (block := self._early.pop(self._sent, None)) is not None:
                if isinstance(block, bytes):
                    self._held -= len(block)
                    self._send(self._file, memoryview(block))
                elif self._spill is not None:
                    self._send(self._file, memoryview(os.pread(self._spill.fileno(), block, self._sent)))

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

    def _send(self, file: Stream, data: memoryview) -> None:
        file.send(data)
        self._sent += len(data)

    def finish(self, size: int) -> None:
        try:
            if self._file is None or self._sent != size:
                raise OSError(errno.EINVAL, f"The blocks written do not make up {size} bytes", self._at.url)
            self._file.finish(size)
            self._file = None
        finally:
            self.discard()

    def discard(self) -> None:
        with self._lock:
            file, self._file, self._early = self._file, None, {}
            if self._spill is not None:
                with contextlib.suppress(OSError):
                    self._spill.close()
        if file is not None:
            with contextlib.suppress(OSError):
                file.discard()


class _DriverFile:
    def __init__(self, folder: FsspecLocation, name: str) -> None:
        self._folder, self._name = folder, name
        self._client, self._at = folder.server.client, folder.folder.join(name)
        self._file: Any = self._client.run(self._at, lambda fs: fs.open(self._at.path, "wb"))

    def send(self, data: memoryview) -> None:
        # In small steps, so that other requests get their turn on a driver with one connection.
        for start in range(0, len(data), _BLOCK):
            self._once(self._file.write, bytes(data[start : start + _BLOCK]))

    def _once(self, operation: Callable[..., object], *arguments: object) -> None:
        """A driver's file cannot be told to repeat a write, so retries are left to the driver."""
        with self._client.lock:
            self._client.requests.once(self._at, lambda: operation(*arguments))

    def finish(self, size: int) -> None:
        self._once(self._file.close)
        if (stored := self._folder.size(self._name)) != size:
            raise OSError(errno.EIO, f"The server has {stored} bytes of {size}", self._at.url)

    def discard(self) -> None:
        from fsspec.spec import AbstractBufferedFile

        with contextlib.suppress(Exception), self._client.lock:
            if isinstance(self._file, AbstractBufferedFile):
                # Closing it, as the garbage collector would, publishes what there is.
                try:
                    self._file.discard()
                finally:
                    self._file.closed = True
            else:
                self._file.close()
        self._folder.within(0).delete(self._name)
