"""What the requests of all drivers share: addresses, ranged reads, and how their errors become ours."""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from engines.errors import printable
from engines.storage.location import FileReader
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


class Cause(NamedTuple):
    errno: int
    message: str


def cause_of(error: Exception, at: Address) -> Cause:
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
        return Cause(error.errno, str(error.strerror or error))
    number = next((number for kind, number in _NUMBERS.items() if isinstance(error, kind)), errno.EIO)
    return Cause(number, f"{type(error).__name__}: {error}")


def missing_bucket(bucket: str) -> Cause:
    # Not ENOENT: a mistyped bucket must not pass for a directory where nothing was saved yet.
    advice = "Create it, or check its name and the endpoint"
    return Cause(errno.ENXIO, f"The bucket {bucket} does not exist. {advice}")


class Requests:
    """Runs a driver's calls. Any failure becomes an `OSError` that holds no credentials."""

    def __init__(self, secrets: list[str], explain: Callable[[Exception, Address], Cause] = cause_of) -> None:
        self._secrets, self._explain = secrets, explain

    def once(self, at: Address, operation: Callable[[], T]) -> T:
        try:
            return operation()
        except Exception as error:
            number, message = self._explain(error, at)
        # Raised out here, so that no traceback carries the driver's own error.
        raise OSError(number, printable(scrub(message, self._secrets), 500), at.url)

    def with_retries(self, at: Address, operation: Callable[[], T]) -> T:
        return retry(lambda: self.once(at, operation))


class RangeReader(FileReader):
    """Each read is one request for that range, with no cache and no read-ahead."""

    def __init__(self, size: int, read_range: Callable[[int, memoryview], int]) -> None:
        self.size, self._read_range = size, read_range

    def read_into(self, offset: int, buffer: memoryview) -> int:
        wanted = buffer.cast("B")[: max(self.size - offset, 0)] if buffer.nbytes else buffer
        return self._read_range(offset, wanted) if wanted.nbytes else 0

    def close(self) -> None:
        """There is nothing to let go of between requests."""
