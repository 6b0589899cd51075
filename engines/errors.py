"""Every error and warning that the package raises."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence

_NOT_THE_USER = ("engines", "zero_core", "contextlib", "threading")


class CheckpointError(Exception):
    """The base of all errors in `engines`."""


class ConfigError(CheckpointError):
    """A setting is unknown, malformed or at odds with another."""


class EngineNotFound(CheckpointError):
    """The chosen engine is not installed, or cannot be loaded or started."""


class CompressorError(CheckpointError):
    """A compressor is not installed, or does not work. That says nothing about the checkpoint's health."""


class CheckpointNotFound(CheckpointError):
    """No committed checkpoint is where one was asked for."""


class CorruptCheckpoint(CheckpointError):
    """A file of a committed checkpoint is missing or is not what was written."""

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path


class UnsupportedVersion(CheckpointError):
    """The checkpoint was written in a newer format than this release reads."""


class StorageError(CheckpointError):
    """Storage refused or failed an operation. That says nothing about the checkpoint's health."""


class LinkRefused(StorageError):
    """A file of a checkpoint is a symbolic link that `follow_links` does not allow, or that leads nowhere."""


class RankMismatch(CheckpointError):
    """Some ranks did not join a collective call in time, or joined a different one."""


class StateMismatch(CheckpointError):
    """The live state and the checkpoint, or the states of two ranks, do not fit each other."""

    def __init__(
        self,
        message: str,
        missing: Sequence[str] = (),
        unexpected: Sequence[str] = (),
        mismatched: Sequence[str] = (),
    ) -> None:
        super().__init__(message)
        self.missing = list(missing)
        self.unexpected = list(unexpected)
        self.mismatched = list(mismatched)


class SaveFailed(CheckpointError):
    """A save did not commit. Earlier checkpoints are unharmed."""

    def __init__(
        self, message: str, rank: int | None = None, path: str | None = None, errno: int | None = None
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.path = path
        self.errno = errno


class DirectoryInUse(SaveFailed):
    """Another live job writes to the checkpoint directory."""


class CheckpointWarning(UserWarning):
    """The call went on, but not quite as asked."""


def warn(message: str) -> None:
    """Give a `CheckpointWarning` at the line of the user's that led to it, however many calls lie between."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        frame, level = frame.f_back, level + 1
    # On a thread of our own, and at the exit, there is no such line.
    warnings.warn(message, CheckpointWarning, stacklevel=2 if frame is None else level)


def printable(text: object, limit: int = 300) -> str:
    """Make text from a checkpoint safe for a terminal: no control characters, and a bounded length."""
    text = str(text)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:limit])
    return shown + "..." if len(text) > limit else shown
