"""What the requests of all drivers share: addresses, ranged reads, and how their errors become ours."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from engines.errors import printable
from engines.storage.location import FileReader
from engines.storage.remote.credentials import scrub
from engines.storage.remote.server import Server
from engines.storage.retry import BRIEF, Patience

T = TypeVar("T")

# After this long without any answer ever, an endpoint is more likely to be mistyped than down.
UNREACHED_SECONDS = 20.0
_STATUS = {
    401: errno.EACCES,
    403: errno.EACCES,
    408: errno.EAGAIN,
    412: errno.EEXIST,
    416: errno.ERANGE,
    429: errno.EAGAIN,
    501: errno.ENOTSUP,
    507: errno.ENOSPC,
}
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
    patience: Patience = BRIEF

    def join(self, name: str) -> Address:
        path, url = (
            part + name if part.endswith("/") else f"{part}/{name}" for part in (self.path, self.url)
        )
        return Address(path, url, self.patience)

    def briefly(self) -> Address:
        """For clearing up after a failure, which must not sit the same outage out again."""
        return self._replace(patience=self.patience.unless(lambda: True))


class Cause(NamedTuple):
    errno: int
    message: str


def cause_of(error: Exception, at: Address) -> Cause:
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
        return Cause(error.errno, str(error.strerror or error))
    # Drivers that speak HTTP keep the status under one of these names.
    for status in (getattr(error, name, None) for name in ("status_code", "status", "code")):
        if isinstance(status, int) and cause_of_status(status, "").errno == errno.EAGAIN and status < 600:
            return Cause(errno.EAGAIN, f"{type(error).__name__}: {error}")
    number = next((number for kind, number in _NUMBERS.items() if isinstance(error, kind)), errno.EIO)
    return Cause(number, f"{type(error).__name__}: {error}")


def cause_of_status(status: int, message: str) -> Cause:
    """For an HTTP status that the store's own error code does not explain better."""
    advice = ". Check the credentials, and their rights on the bucket" if status in (401, 403) else ""
    return Cause(_STATUS.get(status, errno.EAGAIN if status >= 500 else errno.EINVAL), message + advice)


def missing_bucket(bucket: str) -> Cause:
    # Not ENOENT: a mistyped bucket must not pass for a directory where nothing was saved yet.
    advice = "Create it, or check its name and the endpoint"
    return Cause(errno.ENXIO, f"The bucket {bucket} does not exist. {advice}")


class Requests:
    """Runs a driver's calls. Any failure becomes an `OSError` that holds no credentials."""

    def __init__(
        self, server: Server[Any], explain: Callable[[Exception, Address], Cause] = cause_of
    ) -> None:
        self._secrets, self._explain = server.secrets, explain
        self._reached = server.reached
        self._first_refusal: float | None = None

    def once(self, at: Address, operation: Callable[[], T]) -> T:
        try:
            result = operation()
        except Exception as error:
            number, message = self._explain(error, at)
        else:
            self._reached = True
            return result
        self._reached |= number != errno.ECONNREFUSED
        if not self._reached:
            self._first_refusal = self._first_refusal or time.monotonic()
            message += ". It has never answered, so check the endpoint"
            if time.monotonic() - self._first_refusal > UNREACHED_SECONDS:
                number = errno.EIO
        # Raised out here, so that no traceback carries the driver's own error.
        raise OSError(number, printable(scrub(message, self._secrets), 500), at.url)

    def with_retries(
        self, at: Address, operation: Callable[[], T], provided: Callable[[], None] = lambda: None
    ) -> T:
        """`provided` comes before each attempt, and its errors pass as they are."""

        def attempt() -> T:
            provided()
            return self.once(at, operation)

        return at.patience.retry(attempt)


class RangeReader(FileReader):
    """Each read is one request for that range, with no cache and no read-ahead."""

    def __init__(self, size: int, read_range: Callable[[int, memoryview], int]) -> None:
        self.size, self._read_range = size, read_range

    def read_into(self, offset: int, buffer: memoryview) -> int:
        wanted = buffer.cast("B")[: max(self.size - offset, 0)] if buffer.nbytes else buffer
        return self._read_range(offset, wanted) if wanted.nbytes else 0

    def close(self) -> None:
        """There is nothing to let go of between requests."""
