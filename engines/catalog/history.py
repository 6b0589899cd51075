"""The file with a directory's history: one line of JSON for each event, of which the oldest are dropped.

While a job runs, the file lies in the directory. A job that ends well moves it into its newest checkpoint's
folder, so that the directory then holds nothing but checkpoints, and the next job takes it out again, as does
the pruning of that folder.
"""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from engines.catalog.entries import in_parallel, is_linked, names_in, steps_in
from engines.catalog.index import Index
from engines.catalog.merged_files import read_all
from engines.errors import StorageError, UnsupportedVersion
from engines.format import documents
from engines.format.documents import Count
from engines.storage.direct import LinkedFile, NotPlainFile
from engines.storage.location import Location

PREFIX = ".zero-ckpt-history-"
MAX_BYTES = 1 << 20
_NAME = re.compile(re.escape(PREFIX) + "[0-9a-f]{16}")
_FOLDERS_SEARCHED = 3

_Seconds = Annotated[float, Field(ge=0, lt=1e11)]


@dataclass(frozen=True)
class HistoryEvent:
    """One thing that happened to a run, as rank 0 saw it. What does not apply or is not known is `None`."""

    kind: Literal["start", "resume", "save", "persist", "end"]
    """A job's `start` and `end`, a `resume`, a `save`, or a failure to `persist` a save from a tier."""
    time: _Seconds
    """When it began, in seconds since the epoch."""
    step: Count | None = None
    """Of an `end`, the last step that `maybe_save` was given."""
    id: str | None = None
    """The save's id."""
    stall: _Seconds | None = None
    """Seconds that training waited for the save."""
    duration: _Seconds | None = None
    """Seconds until the commit or the end of the load. Of an `end`, seconds since that last step."""
    nbytes: Count | None = None
    """The size of the tensors that the ranks share."""
    world_size: Count | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    failure: str | None = None


_EVENT = TypeAdapter(HistoryEvent)


def read(directory: Location) -> list[HistoryEvent]:
    """Oldest first. Every step folder is looked into."""
    listing = names_in(directory)
    folders = [directory.child(name) for name in steps_in(listing)]
    # Before and after the folders, since a job that starts meanwhile moves the file out of one.
    found = [read_all(directory, _NAME, listing), *in_parallel(directory, _in_folder, folders)]
    return [event for event, _ in _merged([*found, read_all(directory, _NAME)])]


def move_up(folder: Location, listing: list[str], directory: Location) -> None:
    """Before a checkpoint's folder is removed. `listing` has its names."""
    with contextlib.suppress(OSError):  # The folder then stays, and the file is found there.
        for name in filter(_NAME.fullmatch, listing):
            directory.write(name, folder.read(name, documents.MAX_BYTES), durable=True)
            directory.sync()
            folder.delete(name)


class HistoryFile:
    """A job's hold on the file. Two at once lose nothing, since each removes only what it has taken in."""

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        self._lines: bytes | None = None
        self._unwritten = b""
        self._written: list[tuple[Location, list[str]]] = []

    @property
    def is_behind(self) -> bool:
        return bool(self._unwritten)

    def add(self, event: HistoryEvent) -> None:
        self._unwritten = _newest(self._unwritten + _EVENT.dump_json(event, exclude_defaults=True) + b"\n")

    def write(self, folder_name: str | None = None) -> None:
        """With `folder_name` the file is put there. If this raises, the events wait for the next call."""
        lines = _newest(self._earlier() + self._unwritten)
        folder = self._directory if folder_name is None else self._directory.child(folder_name)
        name = PREFIX + secrets.token_hex(8)
        folder.write(name, lines, durable=True)
        self._lines, self._unwritten = lines, b""
        self._written.append((folder, [name]))
        with contextlib.suppress(OSError):  # The next call tries again, and a reader merges the files.
            folder.sync()
            while len(self._written) > 1:
                place, files = self._written[0]
                place.delete(*files)
                if place is not self._directory:
                    place.remove_if_empty()
                    self._directory.delete(*files)  # Pruning may have moved them up since they were read.
                del self._written[0]

    def _earlier(self) -> bytes:
        if self._lines is None:
            directory, index = self._directory, Index(self._directory)
            found = {directory: read_all(directory, _NAME, index.listing)}
            for name in [] if found[directory] else _likely_folders(index):
                if not is_linked(folder := directory.child(name)) and (files := _in_folder(folder)):
                    found[folder] = files
                    break
            if not any(found.values()):  # Pruning may have moved it up just now.
                found[directory] = read_all(directory, _NAME)
            if not directory.remote:
                directory.delete(*(name for name in directory.temporaries() if name.startswith(PREFIX)))
            self._written = [(folder, [*files]) for folder, files in found.items() if files]
            self._lines = b"".join(line + b"\n" for _, line in _merged(found.values()))
        return self._lines


def _newest(lines: bytes) -> bytes:
    return lines if len(lines) <= MAX_BYTES else lines[lines.index(b"\n", len(lines) - MAX_BYTES - 1) + 1 :]


def _likely_folders(index: Index) -> list[str]:
    """The newest few, and those that version 0.1 has pruned, which takes the file for a foreign one."""
    entries = index.entries()
    emptied = sorted(steps_in(index.listing).keys() - {entry.name for entry in entries}, reverse=True)
    listed = [entry.name for entry in reversed(entries) if not isinstance(entry.problem, UnsupportedVersion)]
    return [*emptied[:_FOLDERS_SEARCHED], *listed[:_FOLDERS_SEARCHED]]


def _in_folder(folder: Location) -> dict[str, bytes]:
    try:
        return read_all(folder, _NAME)
    except StorageError as error:
        if isinstance(error.__cause__, NotADirectoryError | NotPlainFile | LinkedFile):
            return {}
        raise


def _merged(found: Iterable[Mapping[str, bytes]]) -> list[tuple[HistoryEvent, bytes]]:
    """A line that is damaged, or of a later release, costs only itself."""
    events = []
    for line in dict.fromkeys(
        line for files in found for data in files.values() for line in data.split(b"\n")
    ):
        with contextlib.suppress(ValidationError):
            events.append((_EVENT.validate_json(line), line))
    return sorted(events, key=lambda pair: pair[0].time)
