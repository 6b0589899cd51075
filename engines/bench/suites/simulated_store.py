"""An object store in memory, which charges for requests as S3 does."""

from __future__ import annotations

import errno
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from engines.storage.location import FileReader, FileWriter, Location

_NAMES_A_REQUEST = 1000
"""In one page of a listing, and in one deletion."""


@dataclass
class Bucket:
    latency: float = 0.0
    requests: int = 0
    folders: dict[str, dict[str, bytes]] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def charge(self, names: int = 1) -> None:
        """The pages of a listing come one after another, and so do batches of deletions."""
        count = max(1, -(-names // _NAMES_A_REQUEST))
        with self.lock:
            self.requests += count
        time.sleep(count * self.latency)


class SimulatedStore(Location):
    """It holds small files only."""

    remote = True

    def __init__(self, bucket: Bucket, prefix: str = "") -> None:
        self._bucket, self._prefix = bucket, prefix
        self.files = bucket.folders.setdefault(prefix, {})
        """What is put here directly costs nothing."""

    def path(self, name: str = "") -> str:
        return f"simulated://{self._prefix}{name}"

    def child(self, name: str) -> SimulatedStore:
        return SimulatedStore(self._bucket, f"{self._prefix}{name}/")

    def names(self) -> list[str]:
        filled = [prefix for prefix, files in tuple(self._bucket.folders.items()) if files]
        inside = [prefix.removeprefix(self._prefix) for prefix in filled if prefix.startswith(self._prefix)]
        found = [*self.files, *{rest.partition("/")[0] for rest in inside if rest}]
        self._bucket.charge(len(found))
        return found

    def size(self, name: str) -> int:
        return len(self._get(name))

    def read(self, name: str, limit: int) -> bytes:
        return self._get(name)[:limit]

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
        if exclusive and self.exists(name):
            raise FileExistsError(errno.EEXIST, "File exists", self.path(name))
        provided()
        self._bucket.charge()
        self.files[name] = data

    def delete(self, *names: str) -> None:
        if names:
            self._bucket.charge(len(names))
        for name in names:
            self.files.pop(name, None)

    def make(self) -> None:
        """A prefix needs no making."""

    def remove_if_empty(self) -> None:
        """A prefix goes with its last object."""

    def sync(self) -> None:
        """Each request is durable."""

    def create(self, name: str, size: int, *, direct: bool = True) -> FileWriter:
        raise self._no_data(name)

    def open(self, name: str) -> FileReader:
        raise self._no_data(name)

    def link(self, source: Location, source_name: str, name: str) -> None:
        raise self._no_data(name)

    def _get(self, name: str) -> bytes:
        self._bucket.charge()
        if name not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such object", self.path(name))
        return self.files[name]

    def _no_data(self, name: str) -> OSError:
        return OSError(errno.ENOTSUP, "The simulation holds no tensor data", self.path(name))
