"""What `RemoteLocation` needs of a driver, and how a driver's errors become ours."""

from __future__ import annotations

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from engines.errors import printable
from engines.storage.location import FileReader, FileWriter
from engines.storage.remote.credentials import scrub
from engines.storage.retry import retry

T = TypeVar("T")

_NUMBERS: dict[type[BaseException], int] = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
    NotADirectoryError: errno.ENOTDIR,
    IsADirectoryError: errno.EISDIR,
    TimeoutError: errno.ETIMEDOUT,
    ConnectionError: errno.ECONNRESET,
    EOFError: errno.ECONNRESET,
    NotImplementedError: errno.ENOTSUP,
}


class Address(NamedTuple):
    path: str
    """As the driver takes it: `bucket/folder/file`."""
    url: str
    """As people see it."""

    def join(self, name: str) -> Address:
        return Address(*(part + name if part.endswith("/") else f"{part}/{name}" for part in self))


class Store(ABC):
    """One process's connection to a filesystem. Methods promise what their namesakes in `Location` do."""

    def __init__(self, secrets: list[str]) -> None:
        self._secrets = secrets

    def attempt(self, at: Address, operation: Callable[[], T]) -> T:
        """Run `operation` with retries. Any failure becomes an `OSError` that holds no credentials."""

        def once() -> T:
            try:
                return operation()
            except Exception as error:
                failure = self.failure(error, at)
            # Raised out here, so that no traceback carries the driver's own error.
            raise failure

        return retry(once)

    def failure(self, error: Exception, at: Address) -> OSError:
        number, message = self._explain(error, at)
        return OSError(number, printable(scrub(message, self._secrets), 500), at.url)

    def _explain(self, error: Exception, at: Address) -> tuple[int, str]:
        number = next((number for kind, number in _NUMBERS.items() if isinstance(error, kind)), errno.EIO)
        if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
            return error.errno, str(error.strerror or error)
        return number, f"{type(error).__name__}: {error}"

    @abstractmethod
    def names(self, folder: Address) -> list[str]: ...

    @abstractmethod
    def size(self, file: Address) -> int:
        """Raises `FileNotFoundError` if it is not there."""

    @abstractmethod
    def read(self, file: Address, limit: int) -> bytes: ...

    @abstractmethod
    def read_into(self, file: Address, offset: int, buffer: memoryview) -> int: ...

    @abstractmethod
    def write(self, file: Address, data: bytes, exclusive: bool) -> None: ...

    @abstractmethod
    def delete(self, files: Sequence[Address]) -> None: ...

    @abstractmethod
    def make(self, folder: Address) -> None: ...

    @abstractmethod
    def remove_if_empty(self, folder: Address) -> None: ...

    @abstractmethod
    def create(self, file: Address, size: int) -> FileWriter: ...

    @abstractmethod
    def copy(self, source: Address, target: Address) -> None: ...

    @abstractmethod
    def drop_unfinished(self, folder: Address, prefix: str) -> None: ...


class RangeReader(FileReader):
    """Each read is one request for that range, with no cache and no read-ahead."""

    def __init__(self, store: Store, file: Address) -> None:
        self._store, self._file = store, file
        self.size = store.size(file)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        wanted = buffer.cast("B")[: max(self.size - offset, 0)] if buffer.nbytes else buffer
        return self._store.read_into(self._file, offset, wanted) if wanted.nbytes else 0

    def close(self) -> None:
        """There is nothing to let go of between requests."""


def missing_bucket(bucket: str) -> tuple[int, str]:
    # Not ENOENT: a mistyped bucket must not pass for a directory where nothing was saved yet.
    return errno.ENXIO, f"The bucket {bucket} does not exist. Create it, or check its name and the endpoint"
