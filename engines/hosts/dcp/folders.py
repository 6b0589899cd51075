"""The folder that a call's arguments name, and whose checkpoint is in it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any

import xxhash

from engines.catalog.entries import unreadable
from engines.convert.containers.dcp_folder import FILES, LISTING
from engines.loading.recovery import settled
from engines.reader.checkpoint import Checkpoint
from engines.storage.location import Location
from engines.storage.resolve import resolve
from engines.torch_private import dcp_fsspec_reader, dcp_fsspec_writer, dcp_storage

CheckpointId = str | os.PathLike[str] | None
NOTE = "dcp"
"""Our key among the notes of the state as a whole."""


@dataclass(frozen=True)
class Folder:
    path: str
    options: dict[str, Any]

    @classmethod
    def at(cls, path: str, options: dict[str, Any]) -> Folder:
        """A job whose checkpoints go to a URL may still keep some on disk."""
        return cls(path, options if _is_url(path) else {})

    @classmethod
    def of(cls, storage: Any, options: dict[str, Any]) -> Folder:
        """Where one of DCP's writers or readers points. Its own storage options go over `options`."""
        return cls.at(os.fspath(storage.path), options | _options_of(storage))

    @property
    def location(self) -> Location:
        return resolve(self.path, self.options)


def _is_url(path: str) -> bool:
    return "://" in path.removeprefix("file://")


def _options_of(storage: Any) -> dict[str, Any]:
    fsspec = getattr(getattr(storage, "fs", None), "fs", None)
    return dict(getattr(fsspec, "storage_options", {}))


def pointed(storage: Any, checkpoint_id: CheckpointId, options: dict[str, Any], *, reader: bool) -> Any:
    """The writer or reader that DCP would use, at the folder that it would use."""
    options = options | _options_of(storage)
    if options and checkpoint_id and _is_url(os.fspath(checkpoint_id)):
        # Given an id, DCP makes a client without the options. Azure's fails, and Google's seeks credentials.
        kind = dcp_fsspec_reader() if reader else dcp_fsspec_writer()
        if storage is None:
            return kind(checkpoint_id, **options)
        if isinstance(storage, kind):
            storage.path = storage.fs.init_path(checkpoint_id, **options)
            storage.reset()
            return storage
    return dcp_storage(storage, checkpoint_id, reader=reader)


def dcp_listing(folder: Location) -> str | None:
    """A digest of the listing, if DCP has finished a checkpoint there."""
    try:
        names = folder.names()
        name = next((name for name in (LISTING, f"__0{LISTING}") if name in names), None)
        if name is None:
            return None
        if folder.remote:
            return xxhash.xxh3_64_hexdigest(folder.read(name, folder.size(name)))
        with open(folder.path(name), "rb") as file:  # It may be a link, which a `Location` refuses.
            return xxhash.xxh3_64_hexdigest(file.read())
    except NotADirectoryError:
        return None
    except OSError as error:
        raise unreadable(folder.path(), error) from error


def written_by_dcp(folder: Location, timeout: float) -> bool:
    """A folder has both kinds if DCP saved over ours, or if ours was killed before it removed DCP's."""
    if dcp_listing(folder) is None:
        return False
    if (entry := settled(folder, timeout)) is None or entry.id is None:
        return True
    if entry.problem is not None:
        raise entry.problem
    with Checkpoint(folder) as checkpoint:
        return dcp_listing(folder) not in (None, note_of(checkpoint.notes).get("replaces"))


def note_of(notes: Any) -> dict[str, Any]:
    return dict(notes.get("", {}).get(NOTE, {}))


def remove_dcp_files(folder: Location) -> None:
    files = [name for name in folder.names() if re.fullmatch(FILES, name)]
    folder.delete(*(name for name in files if name.endswith(LISTING)))
    folder.delete(*files)
