"""Listing a directory of checkpoints. Readers take no lock and change nothing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from engines.errors import (
    CheckpointError,
    CorruptCheckpoint,
    LinkRefused,
    StorageError,
    UnsupportedVersion,
    printable,
)
from engines.format import documents, manifest, names, table
from engines.format.documents import damaged
from engines.format.manifest import Part, Summary
from engines.format.table import FileRecord
from engines.runtime.workers import Workers
from engines.storage.direct import LinkedFile, NotPlainFile
from engines.storage.location import Location

T = TypeVar("T")
U = TypeVar("U")

_UNKNOWN_SEQUENCE = 1 << 62
_THREADS = 16


@dataclass(frozen=True)
class Entry:
    """A folder that holds a committed checkpoint, or what is left of one."""

    name: str
    folder: Location
    step: int | None
    id: str | None
    summary: Summary | None
    problem: CheckpointError | None = None
    """Why there is no summary: a `CorruptCheckpoint`, an `UnsupportedVersion` or a `LinkRefused`."""
    indexed: bool = False
    """Known from the directory's index, which holds no folder that has a marker."""
    pinned: bool = False
    recorded: Mapping[str, float | None] = field(default_factory=dict, hash=False)
    """Metrics that were attached after the save. `retention.annotated` fills in these and `pinned`."""

    @property
    def metrics(self) -> dict[str, float | None]:
        return {**(self.summary.metrics if self.summary else {}), **self.recorded}

    @property
    def sequence(self) -> int:
        """One whose age is unknown counts as the newest, so that it is never passed over in silence."""
        return _UNKNOWN_SEQUENCE if self.id is None else names.sequence_of(self.id)

    def order(self) -> tuple[int, int]:
        return self.sequence, self.step or 0


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Tell damage to a committed file from storage that merely fails to answer."""
    try:
        yield
    except FileNotFoundError:
        raise damaged(path, "it is missing") from None
    except LinkedFile as error:
        raise _refused_link(path, error) from None
    except NotPlainFile:
        raise damaged(path, "it is not a regular file") from None
    except OSError as error:
        raise unreadable(path, error) from error


def _refused_link(path: str, error: LinkedFile) -> LinkRefused:
    return LinkRefused(
        f"{printable(path, 1000)} is {str(error.strerror).lower()}. That is no sign of damage. If you trust "
        "its links, fetch what they lead to, and load it with follow_links=True (--follow-links)."
    )


def unreadable(path: str, error: OSError) -> StorageError:
    return StorageError(f"{path} cannot be read: {error}. That is no sign of damage; fix it and try again.")


def read_summary(folder: Location) -> Summary:
    """Raises `FileNotFoundError` if there is no manifest."""
    path = folder.path(names.MANIFEST)
    return manifest.read_summary(lambda limit: folder.read(names.MANIFEST, limit), path)


def committed_id(folder: Location) -> str | None:
    try:
        return read_summary(folder).id
    except FileNotFoundError:
        return None
    except LinkedFile as error:
        raise _refused_link(folder.path(names.MANIFEST), error) from None


def saves_in(listing: list[str]) -> dict[str, bool]:
    """The saves that have files in a folder, and whether each is marked as unfinished."""
    saves: dict[str, bool] = {}
    for save, unfinished in filter(None, map(names.parse, listing)):
        saves[save] = unfinished or saves.get(save, False)
    return saves


def finished_saves(listing: list[str]) -> set[str]:
    return {save for save, unfinished in saves_in(listing).items() if not unfinished}


def look_at(folder: Location, name: str = "", step: int | None = None) -> Entry | None:
    """`None` for a folder that is foreign, or holds only an unfinished save."""
    try:
        entry = _look_at(folder, name, step)
        # The manifest and the listing are not read at one instant, so a commit or a prune can look wrong.
        return entry if entry is None or entry.summary else _look_at(folder, name, step)
    except NotADirectoryError:
        return None
    except OSError as error:
        raise unreadable(folder.path(), error) from error


def _look_at(folder: Location, name: str, step: int | None) -> Entry | None:
    path = folder.path(names.MANIFEST)
    problem: CheckpointError | None
    try:
        summary = read_summary(folder)
        if None not in (step, summary.step) and step != summary.step:
            problem = damaged(path, f"it is the manifest of step {summary.step}")
        elif (step is None or not folder.remote) and _is_misplaced(folder, summary):
            problem = damaged(path, "it is the manifest of another save than the files beside it")
        else:
            return Entry(name, folder, summary.step if step is None else step, summary.id, summary)
    except FileNotFoundError:
        problem = None
    except LinkedFile as error:
        problem = _refused_link(path, error)
    except NotPlainFile:
        problem = damaged(path, "it is not a regular file")
    except (CorruptCheckpoint, UnsupportedVersion) as error:
        problem = error
    finished = finished_saves(folder.names())
    if problem is None and not finished:
        return None
    newest = max(finished, key=names.sequence_of, default=None)
    return Entry(name, folder, step, newest, None, problem or damaged(path, "it is missing"))


def _is_misplaced(folder: Location, summary: Summary) -> bool:
    if folder.exists(names.table_file(summary.id, summary.ranks[0] if summary.ranks else 0)):
        return False
    saves = saves_in(folder.names())
    return summary.id not in saves and not all(saves.values())


def is_linked(folder: Location) -> bool:
    """A step that is a link to a folder elsewhere is someone else's: it is read, and never changed."""
    return not folder.remote and os.path.islink(folder.path())


def names_in(directory: Location) -> list[str]:
    try:
        return directory.names()
    except OSError as error:
        raise unreadable(directory.path(), error) from error


def steps_in(listing: list[str]) -> dict[str, int]:
    """The step folders among a directory's names."""
    return {name: step for name in sorted(listing) if (step := names.folder_step(name)) is not None}


def in_parallel(directory: Location, function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """For work on each of a directory's folders. On a filesystem, threads would cost more than they save."""
    if not directory.remote or len(items) < 2:
        return list(map(function, items))
    results: dict[int, U] = {}
    with Workers(min(_THREADS, len(items)), "list") as workers:
        workers.each(lambda at, _: results.update({at: function(items[at])}), range(len(items)))
    return [results[at] for at in range(len(items))]


def look_at_each(directory: Location, folders: Mapping[str, int]) -> list[Entry]:
    found = in_parallel(
        directory, lambda name: look_at(directory.child(name), name, folders[name]), [*folders]
    )
    return sorted(filter(None, found), key=Entry.order)


def read_table(folder: Location, save: str, part: Part) -> tuple[bytes, list[FileRecord]]:
    """One rank's piece table as it is stored, verified, and the files that it describes."""
    name = names.table_file(save, part.rank)
    with reading(folder.path(name)):
        data = folder.read(name, min(part.table_size, documents.MAX_BYTES) + 1)
    return data, table.decode(data, part, folder.path(name)).files


def real_path(folder: Location) -> str:
    """The same for all names of one folder."""
    return folder.path() if folder.remote else os.path.realpath(folder.path())


def is_gone(entry: Entry) -> bool:
    """Whether it has been pruned or replaced since it was listed, which a reader would take for damage."""
    now = look_at(entry.folder)
    return now is None or now.id != entry.id


def list_entries(directory: Location) -> list[Entry]:
    """Oldest save first, from every folder's own manifest. `Index.entries` is the quick way."""
    return look_at_each(directory, steps_in(names_in(directory)))
