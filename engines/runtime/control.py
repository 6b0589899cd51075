"""The line between a save's writer and whoever waits for it: progress one way, and "give up" the other."""

from __future__ import annotations

import contextlib
import json
from typing import NamedTuple

from engines.errors import DirectoryInUse, SaveFailed, StorageError, printable


class Failure(NamedTuple):
    """Why a save failed, in a form that can travel between ranks."""

    rank: int
    cause: str
    path: str | None = None
    errno: int | None = None
    inferred: bool = False
    """Concluded from a rank's silence. That rank may yet tell the real cause."""
    in_use: bool = False

    @classmethod
    def of(cls, error: BaseException, rank: int, path: str) -> Failure:
        if isinstance(error, Abandoned):
            return error.failure
        if isinstance(error, StorageError) and isinstance(error.__cause__, OSError):
            error = error.__cause__
        if isinstance(error, OSError):
            cause = f"[Errno {error.errno}] {error.strerror}" if error.errno else str(error)
            return cls(rank, cause, str(error.filename or path), error.errno)
        if isinstance(error, SaveFailed):
            in_use = isinstance(error, DirectoryInUse)
            return cls(rank, str(error), error.path or path, error.errno, in_use=in_use)
        return cls(rank, f"{type(error).__name__}: {error}", path)

    def encode(self) -> bytes:
        return json.dumps(self._replace(cause=self.cause[:4000])).encode()

    @classmethod
    def decode(cls, data: bytes) -> Failure | None:
        with contextlib.suppress(ValueError, TypeError):
            return cls(*json.loads(data))
        return None

    def error(self, what: str) -> SaveFailed:
        cause = printable(" ".join(self.cause.split()), 4000).rstrip(".")
        message = f"Saving {what} failed on rank {self.rank} at {self.path}: {cause}. "
        kind = DirectoryInUse if self.in_use else SaveFailed
        return kind(message + "Earlier checkpoints are unharmed.", self.rank, self.path, self.errno)


class Abandoned(SaveFailed):
    """Raised inside a writer whose save has been given up."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause, failure.rank, failure.path, failure.errno)
        self.failure = failure


class Control:
    """Lets a save's writer show that it makes progress, and learn that the save has been given up."""

    def __init__(self) -> None:
        self.progress = 0
        """Changes whenever the save gets on. Its value means nothing."""
        self.failure: Failure | None = None
        self.begun = False
        """Whether a transaction in this process has taken on the clearing up after a failure."""

    def abandon(self, failure: Failure) -> None:
        self.failure = self.failure or failure

    def check(self) -> None:
        """Raise if the save has been given up. Unlike `advance`, this does not count as progress."""
        if self.failure is not None:
            raise Abandoned(self.failure)

    def advance(self) -> None:
        """Note progress, or raise if the save has been given up."""
        self.check()
        self.progress += 1
