"""A prefix in Google's or Azure's store, through requests on objects alone.

Their fsspec drivers supply the credentials. The requests are made here, since the drivers ask about the
bucket, which many roles may not, and since their files cannot repeat a write that failed.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from engines.errors import ConfigError
from engines.storage.location import FileReader, FileWriter, Location, for_each
from engines.storage.remote.location import RemoteLocation
from engines.storage.remote.requests import Address, Cause, RangeReader, Requests, missing_bucket
from engines.storage.remote.server import Server

T = TypeVar("T")


class BlobClient(ABC):
    """One process's connection. Each request method makes one attempt, and raises the driver's own errors."""

    def __init__(self, server: Server[BlobClient], loop: asyncio.AbstractEventLoop) -> None:
        self.requests, self._loop = Requests(server, self._explain), loop
        self.found_buckets: set[str] = set()
        self._fs = self._connect(server)
        # The drivers close their connections at exit, perhaps under a save in flight.
        for reference in weakref.getweakrefs(self._fs):
            if isinstance(reference.__callback__, weakref.finalize):
                reference.__callback__.detach()

    def _run(self, request: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(request, self._loop).result()

    def path_of(self, url: str, shown: str) -> str:
        bucket, key, _ = self._fs.split_path(shown)
        if not bucket or url != shown:
            form = f"{shown.partition('://')[0]}://BUCKET/PREFIX"
            raise ConfigError(f"{shown} must have the form {form}. Credentials go in storage_options.")
        return f"{bucket}/{key}".rstrip("/")

    @abstractmethod
    def _connect(self, server: Server[BlobClient]) -> Any:
        """The fsspec filesystem."""

    @abstractmethod
    def _explain(self, error: Exception, at: Address) -> Cause: ...

    @abstractmethod
    def page(self, folder: Address, token: str | None, count: int | None) -> tuple[list[str], str | None]:
        """Some of the keys and prefixes directly in a folder, and the token for the next ones."""

    @abstractmethod
    def size(self, file: Address) -> int: ...

    @abstractmethod
    def get(self, file: Address, offset: int, count: int) -> bytes: ...

    @abstractmethod
    def put(self, file: Address, data: bytes, *, exclusive: bool = False) -> None: ...

    @abstractmethod
    def delete(self, file: Address) -> None: ...

    @abstractmethod
    def copy(self, source: Address, target: Address) -> None: ...

    @abstractmethod
    def remove_folder(self, folder: Address) -> None:
        """Only if it is empty, and only where folders are more than prefixes."""

    @abstractmethod
    def upload(self, file: Address, size: int, put: Callable[[bytes], None]) -> FileWriter:
        """The writer retries its own requests. It may `put` a small file whole."""


def split(at: Address) -> tuple[str, str]:
    bucket, _, key = at.path.partition("/")
    return bucket, key


def prefix_of(folder: Address) -> str:
    _, key = split(folder)
    return key and f"{key}/"


class BlobLocation(RemoteLocation[BlobClient]):
    def _ask(self, at: Address, request: Callable[[], T], provided: Callable[[], None] = lambda: None) -> T:
        try:
            answer = self._client.requests.with_retries(at, request, provided)
        except FileNotFoundError:
            self.make()  # It may be the bucket that is missing.
            raise
        self._client.found_buckets.add(split(at)[0])
        return answer

    def _page(self, token: str | None = None, count: int | None = None) -> tuple[list[str], str | None]:
        client, folder = self._client, self.folder
        bucket, _ = split(folder)
        try:
            page = client.requests.with_retries(folder, lambda: client.page(folder, token, count))
        except FileNotFoundError:
            raise OSError(*missing_bucket(bucket), folder.url) from None
        client.found_buckets.add(bucket)
        return page

    def names(self) -> list[str]:
        keys, token = self._page()
        while token:
            more, token = self._page(token)
            keys += more
        return sorted({key.removeprefix(prefix_of(self.folder)).rstrip("/") for key in keys} - {""})

    def size(self, name: str) -> int:
        file = self.folder.join(name)
        return self._ask(file, lambda: self._client.size(file))

    def read(self, name: str, limit: int) -> bytes:
        return self._get(self.folder.join(name), 0, max(limit, 1))[:limit]

    def _get(self, file: Address, offset: int, count: int) -> bytes:
        try:
            return self._ask(file, lambda: self._client.get(file, offset, count))
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            return b""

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
        file, data, attempts = self.folder.join(name), bytes(data), 0
        # Some stores ignore the condition, and for them this look is all that there is.
        if exclusive and self.exists(name):
            raise FileExistsError(errno.EEXIST, "File exists", file.url)

        def put() -> None:
            nonlocal attempts
            attempts += 1
            self._client.put(file, data, exclusive=exclusive)

        try:
            self._ask(file, put, provided)
        except FileExistsError:
            # An earlier attempt may have taken effect, and lost its answer.
            if attempts == 1 or self.read(name, len(data) + 1) != data:
                raise

    def delete(self, *names: str) -> None:
        def delete(name: str) -> None:
            file = self.folder.join(name)
            with contextlib.suppress(FileNotFoundError):
                self._ask(file, lambda: self._client.delete(file))

        for_each(delete, names)

    def make(self) -> None:
        """A prefix needs no making, but its bucket must be there. A listing needs no right beyond ours."""
        if split(self.folder)[0] not in self._client.found_buckets:
            self._page(count=1)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self._ask(self.folder.briefly(), lambda: self._client.remove_folder(self.folder))

    def create(self, name: str, size: int, *, direct: bool = True) -> FileWriter:
        return self._client.upload(self.folder.join(name), size, functools.partial(self.write, name))

    def open(self, name: str) -> FileReader:
        def read_range(offset: int, buffer: memoryview) -> int:
            data = self._get(self.folder.join(name), offset, len(buffer))
            buffer[: len(data)] = data
            return len(data)

        return RangeReader(self.size(name), read_range)

    def link(self, source: Location, source_name: str, name: str) -> None:
        if not isinstance(source, BlobLocation) or source.server.client is not self._client:
            raise OSError(errno.EXDEV, "The source is on another filesystem", self.path(name))
        original, target = source.folder.join(source_name), self.folder.join(name)
        self._ask(target, lambda: self._client.copy(original, target))
