"""Telling a missing file from one whose absence a network mount has cached."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_ATTEMPTS = 3
"""For a name that is listed, and that another client may be replacing."""


def past_cached_misses(path: str, operation: Callable[[], T]) -> T:
    """Run an operation that needs `path`, and believe that it is missing only if a listing agrees."""
    for _ in range(_ATTEMPTS):
        try:
            return operation()
        except FileNotFoundError:
            if not listed(*os.path.split(path)):
                raise
    return operation()


def listed(folder: str, *names: str) -> set[str]:
    """Those of `names` that the folder has now. One that still cannot be opened is a transient error."""
    found = _listing(folder).intersection(names)
    # NFS forgets its misses at a listing. FUSE keeps them for a set time, but for a name that is being made.
    for path in [path for name in found if not os.path.lexists(path := os.path.join(folder, name))]:
        with contextlib.suppress(OSError):
            os.link(folder, path)  # This makes nothing, since a folder cannot be linked.
        if not os.path.lexists(path) and os.path.basename(path) in _listing(folder):
            raise OSError(errno.EAGAIN, "The mount lists it, but has it cached as missing", path)
    return found


def _listing(folder: str) -> set[str]:
    try:
        return set(past_cached_misses(folder, lambda: os.listdir(folder)))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return set()
