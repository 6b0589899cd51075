"""Local storage that stalls or fails on demand. The switches are files, to reach writer processes too."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

from engines.storage.local import LocalLocation
from engines.storage.location import FileWriter


class Faults:
    """Acts on the writes of data files whose path has a match for a regex. `folder` holds the switches."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def installed(self) -> Iterator[Faults]:
        """Applies to each Checkpointer that this process makes, and first saves with, in the block."""
        with mock.patch("engines.storage.resolve.LocalLocation", partial(_Location, self._before_write)):
            yield self

    def hold(self, match: str = "") -> None:
        """Make writes block, before they look at their data, until `mend()`."""
        (self._folder / "held").unlink(missing_ok=True)
        self._set("hold", match)

    def fail(self, match: str = "") -> None:
        """Make writes find the disk full, until `mend()`."""
        self._set("fail", match)

    def mend(self) -> None:
        for switch in ("hold", "fail"):
            (self._folder / switch).unlink(missing_ok=True)

    def await_held(self, timeout: float = 30) -> None:
        """Block until a write has run into `hold()`."""
        deadline = time.monotonic() + timeout
        while not self.has_held():
            if time.monotonic() > deadline:
                raise TimeoutError(f"No data file was written within {timeout:g} s.")
            time.sleep(0.002)

    def has_held(self) -> bool:
        """Whether a write has run into the last `hold()`."""
        return (self._folder / "held").exists()

    def _set(self, switch: str, match: str) -> None:
        LocalLocation(str(self._folder)).write(switch, match.encode())

    def _applies(self, switch: str, path: str) -> bool:
        try:
            return bool(re.search((self._folder / switch).read_text(), path))
        except FileNotFoundError:
            return False

    def _before_write(self, path: str) -> None:
        while self._applies("hold", path):
            (self._folder / "held").touch()
            time.sleep(0.002)
        if self._applies("fail", path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)


class _Location(LocalLocation):
    def __init__(self, before_write: Callable[[str], None], folder: str, *, follow_links: bool) -> None:
        super().__init__(folder, follow_links=follow_links)
        self._before_write = before_write

    def create(self, name: str, size: int, *, direct: bool = True) -> FileWriter:
        return _Writer(super().create(name, size, direct=direct), lambda: self._before_write(self.path(name)))


class _Writer(FileWriter):
    def __init__(self, real: FileWriter, before_write: Callable[[], None]) -> None:
        self._real, self._before_write = real, before_write
        self.alignment = real.alignment

    def write(self, offset: int, data: memoryview) -> None:
        self._before_write()
        self._real.write(offset, data)

    def finish(self, size: int) -> None:
        self._real.finish(size)

    def discard(self) -> None:
        self._real.discard()
