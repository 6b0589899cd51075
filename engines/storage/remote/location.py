"""A folder on any fsspec filesystem."""

from __future__ import annotations

import copy
import errno
import os
import re
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from engines.errors import ConfigError, printable
from engines.storage.location import FileReader, FileWriter, Location
from engines.storage.remote.any_fsspec import FsspecStore
from engines.storage.remote.credentials import public_url, scrub, secrets_in
from engines.storage.remote.loop import start_loop
from engines.storage.remote.s3 import S3Store
from engines.storage.remote.store import Address, RangeReader, Store

_S3 = ("s3", "s3a")
_INSTALL = {
    **dict.fromkeys(_S3, "'zero-ckpt[s3]'"),
    **dict.fromkeys(("gs", "gcs"), "'fsspec[gcs]'"),
    **dict.fromkeys(("az", "abfs"), "'fsspec[abfs]'"),
    **dict.fromkeys(("sftp", "ssh"), "'fsspec[sftp]'"),
    **{name: f"'fsspec[{name}]'" for name in ("hdfs", "oci", "smb", "http")},
}
_CACHES = ("blockcache", "cached", "filecache", "simplecache")


class _Process:
    """One process's connections, which locations share because each takes a while to make."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.stores: dict[str, Store] = {}
        self.loop: Any = None


# A forked child keeps its parent's entry untouched: closing those sockets would disturb the parent.
_processes: dict[int, _Process] = {}


class RemoteLocation(Location):
    remote = True

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None = None) -> None:
        url = re.sub(r"^[\w+.-]+(?=://)", lambda scheme: scheme[0].lower(), url)
        shown = public_url(url)
        self._protocols = [
            link.partition("://")[0] for link in shown.split("::") if re.match(r"\w+(://|$)", link)
        ]
        self._protocols = self._protocols or [shown.partition("://")[0]]
        for protocol in self._protocols:
            _check_driver(protocol, shown)
        self._url, self._options = url, dict(storage_options or {})
        self._is_s3 = len(self._protocols) == 1 and self._protocols[0] in _S3
        if self._is_s3:
            self._options = _s3_login(url, shown) | self._options
        self._connected: tuple[int, Store] | None = None
        store = self._store
        path = store.path_of(url) if isinstance(store, FsspecStore) else shown.partition("://")[2].rstrip("/")
        self._folder = Address(path, re.sub(r"(?<=[^:/])/+$", "", shown))

    def __repr__(self) -> str:
        return f"RemoteLocation({self.path()!r})"

    def __getstate__(self) -> dict[str, Any]:
        if "memory" in self._protocols:
            raise ConfigError(
                f"{self.path()} exists in this process only, so another one cannot write to it. "
                "Choose an engine without a writer process, or a real folder."
            )
        return self.__dict__ | {"_connected": None}

    def __copy__(self) -> RemoteLocation:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    @property
    def _store(self) -> Store:
        if self._connected is None or self._connected[0] != os.getpid():
            self._connected = os.getpid(), self._connect()
        return self._connected[1]

    def _connect(self) -> Store:
        from fsspec.utils import tokenize

        server = self._url if "::" in self._url else re.sub(r"(://[^/]*)[^@?]*$", r"\1", self._url)
        settings = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        key = tokenize("s3" if self._is_s3 else server, self._options, settings)
        secrets = secrets_in(self._url, self._options)
        process = _processes.setdefault(os.getpid(), _Process())
        with process.lock:
            if key in process.stores:
                return process.stores[key]
            process.loop = process.loop or start_loop(process)
            try:
                if self._is_s3:
                    process.stores[key] = S3Store(self._options, secrets, process.loop)
                else:
                    process.stores[key] = FsspecStore(self._url, self._options, secrets, process.loop)
                return process.stores[key]
            except Exception as error:
                problem = printable(scrub(f"{type(error).__name__}: {error}", secrets), 500)
        raise ConfigError(
            f"{public_url(self._url)} cannot be opened: {problem}. Check the URL and the storage_options "
            f"(given: {', '.join(map(str, self._options)) or 'none'})."
        )

    def path(self, name: str = "") -> str:
        return self._folder.join(name).url if name else self._folder.url

    def child(self, name: str) -> Location:
        child = copy.copy(self)
        child._folder = self._folder.join(name)
        return child

    def names(self) -> list[str]:
        return self._store.names(self._folder)

    def exists(self, name: str) -> bool:
        try:
            self._store.size(self._folder.join(name))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def read(self, name: str, limit: int) -> bytes:
        return self._store.read(self._folder.join(name), max(limit, 1))[:limit]

    def write(self, name: str, data: bytes, *, durable: bool = False, exclusive: bool = False) -> None:
        self._store.write(self._folder.join(name), bytes(data), exclusive)

    def delete(self, *names: str) -> None:
        self._store.delete([self._folder.join(name) for name in names])

    def make(self) -> None:
        self._store.make(self._folder)

    def remove_if_empty(self) -> None:
        self._store.remove_if_empty(self._folder)

    def sync(self) -> None:
        """What a server has acknowledged is as durable as a client can make it."""

    def create(self, name: str, size: int, *, direct: bool = True) -> FileWriter:
        return self._store.create(self._folder.join(name), size)

    def open(self, name: str) -> FileReader:
        return RangeReader(self._store, self._folder.join(name))

    def link(self, source: Location, source_name: str, name: str) -> None:
        if not isinstance(source, RemoteLocation) or source._store is not self._store:
            raise OSError(errno.EXDEV, "The source is on another filesystem", self.path(name))
        self._store.copy(source._folder.join(source_name), self._folder.join(name))

    def drop_unfinished(self, prefix: str) -> None:
        self._store.drop_unfinished(self._folder, prefix)


def _check_driver(protocol: str, shown: str) -> None:
    import difflib

    import fsspec

    if protocol in _CACHES:
        raise ConfigError(
            f"{shown} goes through a cache, which would hide other ranks' files and later saves. "
            f"Leave out {protocol}::."
        )
    try:
        fsspec.get_filesystem_class(protocol)
        if protocol in _S3:
            import s3fs  # noqa: F401
    except ImportError as error:
        advice = f"pip install {_INSTALL[protocol]}" if protocol in _INSTALL else str(error)
        raise ConfigError(
            f"{shown} needs the fsspec driver for {protocol}, which is missing: {advice}"
        ) from error
    except ValueError:
        close = difflib.get_close_matches(protocol, fsspec.available_protocols(), 1)
        advice = f"Did you mean {close[0]}://?" if close else "Install the package that provides it."
        raise ConfigError(
            f"{shown} has the protocol {protocol}, which fsspec does not know. {advice}"
        ) from None


def _s3_login(url: str, shown: str) -> dict[str, str]:
    """The options for `s3://KEY:SECRET@bucket`, a form that s3fs would take for a bucket's name."""
    rest = shown.partition("://")[2]
    if not rest.partition("/")[0] or not url.endswith(rest):
        raise ConfigError(f"{shown} must have the form s3://BUCKET/PREFIX. Settings go in storage_options.")
    user = url.partition("://")[2].removesuffix(rest).removesuffix("@")
    key, _, secret = user.partition(":")
    if user and not secret:
        raise ConfigError(f"{shown} was given with a user and no secret. Put both in storage_options.")
    return {"key": unquote(key), "secret": unquote(secret)} if user else {}
