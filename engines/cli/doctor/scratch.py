"""The one folder that the doctor writes to."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engines.cli.places import each
from engines.storage.location import Location
from engines.storage.remote.credentials import public_url
from engines.storage.resolve import resolve

# A URL's path ends at its query, or at the next link of a chain.
_URL = re.compile(r"(?P<server>.*?://[^/]*)(?P<path>.*?)/*(?P<rest>\?[^/]*=.*|::[\w+]+://.*|)")


@dataclass(frozen=True)
class Scratch:
    parent: str
    """A path, or a URL with any credentials."""
    options: dict[str, Any] = field(repr=False)
    remote: bool
    absent: tuple[str, ...] = ()
    """The URLs of folders that making the scratch folder will make too, deepest first."""
    name: str = field(default_factory=lambda: f".zero-ckpt-doctor-{secrets.token_hex(4)}")

    @property
    def folder(self) -> Location:
        return resolve(self.parent, self.options, timeout=None).child(self.name)

    @property
    def shown(self) -> str:
        """Its path or URL without credentials. Unlike `folder`, this connects to nothing."""
        return public_url(self.address()).rstrip("/")

    def address(self, name: str = "") -> str:
        """A folder in the scratch folder, as `checkpoint.directory` takes it."""
        if self.remote and (url := _URL.fullmatch(self.parent)):
            return f"{url['server']}{url['path']}/{self.name}/{name}{url['rest']}"
        return os.path.join(self.parent, self.name, name)

    def remove(self) -> None:
        folder = self.folder
        if not self.remote:
            if os.path.lexists(folder.path()):
                shutil.rmtree(folder.path())
            return
        # The last request of a killed worker may arrive during the first pass.
        _empty(folder)
        _empty(folder)
        for url in self.absent:
            resolve(url, self.options, timeout=None).remove_if_empty()


def choose_scratch(directory: str, options: dict[str, Any]) -> Scratch:
    """Changes nothing. A local directory that is not there yet is judged by the folder that would hold it."""
    place = resolve(directory, options, timeout=None)
    if place.remote:
        # Not above it, as on a disk: a role's rights may end at this prefix.
        return Scratch(
            directory, options, remote=True, absent=() if place.names() else _absent(directory, options)
        )
    path = Path(place.path())
    nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    if not nearest.exists():
        raise FileNotFoundError(
            errno.ENOENT, "A link leads nowhere. Mount or create its target", str(nearest)
        )
    if not nearest.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "Not a folder", str(nearest))
    return Scratch(str(nearest), options, remote=False)


def _absent(directory: str, options: dict[str, Any]) -> tuple[str, ...]:
    url, absent = _URL.fullmatch(directory), []
    path = url["path"] if url else ""
    with contextlib.suppress(OSError):
        while url and path:
            above, _, name = path.rpartition("/")
            if resolve(f"{url['server']}{above}/{url['rest']}", options, timeout=None).exists(name):
                break
            absent.append(f"{url['server']}{path}{url['rest']}")
            path = above
    return tuple(absent)


def _empty(folder: Location) -> None:
    """A listing does not tell files from folders, so each name is treated as both."""
    with contextlib.suppress(NotADirectoryError):
        names = folder.names()
        each(folder, _empty, [folder.child(name) for name in names])
        folder.drop_unfinished("")
        folder.delete(*names)
        folder.remove_if_empty()
