"""Listing a directory of many checkpoints without reading each one's manifest.

The *index* is one file with the summaries of the checkpoints that are *at rest*: committed, and with no
marker beside them. The lease's owner takes a folder out of it before changing that folder. So only the
folders that it lacks need a look, and the newest always gets one. It is only a shortcut: without it, or at
any sign that another program has saved here, every folder is read.

Each version has a new name, so that no name is written twice and no cache can serve an old one.
"""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Iterable

from engines.catalog.entries import Entry, in_parallel, is_linked, look_at, look_at_each, names_in, steps_in
from engines.errors import CheckpointError
from engines.format import documents, manifest, names
from engines.storage.location import Location

# Version 0.1 saves without keeping the index up. As it takes the lease, it removes names that begin so.
PREFIX = ".zero-ckpt-site-index-"
_NAME = re.compile(re.escape(PREFIX) + r"[0-9a-f]{8}-[0-9a-f]{8}")
# Up to this many folders, reading them all costs about what the index does.
_FEW_REMOTE, _FEW_LOCAL = 4, 32
_last_written: dict[str, bytes] = {}
"""By its URL. A version never changes, so the process that wrote it need not fetch it."""


class Index:
    """A directory's step folders, and what its index says of them."""

    def __init__(self, directory: Location, saving: str | None = None) -> None:
        """`saving` is the caller's own save, which is known not to be at rest."""
        self._saving = saving
        self._directory, self.listing = directory, names_in(directory)
        self._folders = steps_in(self.listing)
        self._files = list(filter(_NAME.fullmatch, self.listing))
        self._heads: dict[str, bytes] = {}
        """By folder, the first two lines of a manifest, which carry their own checksum and version."""
        self._job = ""
        # Two mean that a change was cut short, or that two were made at once.
        if len(self._files) == 1:
            with contextlib.suppress(OSError, ValueError):
                data = _last_written.get(directory.path(self._files[0]))
                lines = (data or directory.read(self._files[0], documents.MAX_BYTES)).split(b"\n")[:-1]
                records = zip(lines[::3], lines[1::3], lines[2::3], strict=True)
                self._heads = {name.decode(): b"%s\n%s\n" % (one, two) for name, one, two in records}
                self._job = self._files[0].removeprefix(PREFIX)[:8]

    @property
    def in_use(self) -> bool:
        """Whether the directory has an index, or enough checkpoints to need one."""
        return bool(self._files) or self._worthwhile

    @property
    def _worthwhile(self) -> bool:
        return len(self._folders) > (_FEW_REMOTE if self._directory.remote else _FEW_LOCAL)

    def unsettled(self) -> list[Location]:
        """The folders that may hold an unfinished save."""
        return [self._directory.child(name) for name in self._folders if name not in self._heads]

    def entries(self, job: str | None = None) -> list[Entry]:
        """Oldest save first. `job` is the caller's, if it owns the directory."""
        with contextlib.suppress(CheckpointError):
            known = [self._entry(name) for name in self._folders if name in self._heads]
            if known and (found := self._beside(known, job)) is not None:
                return sorted([*known, *found], key=Entry.order)
        self._heads = {}
        return look_at_each(self._directory, self._folders)

    def record(self, entries: Iterable[Entry], job: str) -> None:
        """For the directory's owner: make it hold those of `entries` that are at rest, and no others."""
        heads: dict[str, bytes] = {}
        if self._worthwhile:
            valid = [entry for entry in entries if entry.summary and entry.id != self._saving]
            new = [entry for entry in valid if not entry.indexed]
            made = zip(new, in_parallel(self._directory, _head_at_rest, new), strict=True)
            heads = {entry.name: self._heads[entry.name] for entry in valid if entry.indexed}
            heads |= {entry.name: head for entry, head in made if head}
        if heads != self._heads or len(self._files) != bool(heads) or (heads and job != self._job):
            self._replace(heads, job)

    def drop(self, name: str) -> None:
        """For the directory's owner, before it changes that folder."""
        if name in self._heads or not self._heads:
            self._replace({other: head for other, head in self._heads.items() if other != name}, self._job)

    def _entry(self, name: str) -> Entry:
        summary = manifest.decode_summary(self._heads[name], self._files[0])
        folder = self._directory.child(name)
        return Entry(name, folder, self._folders[name], summary.id, summary, indexed=True)

    def _beside(self, known: list[Entry], job: str | None) -> list[Entry] | None:
        """What the other folders hold, or `None` if that shows the index to be out of date."""
        others = {name: step for name, step in self._folders.items() if name not in self._heads}
        found, newest = look_at_each(self._directory, others), max(known, key=Entry.order)
        if later := [entry.summary.id for entry in found if entry.summary and entry.order() > newest.order()]:
            return found if all(names.job_of(save) in (self._job, job) for save in later) else None
        actual = look_at(newest.folder, newest.name, newest.step)
        return found if actual is not None and actual.summary == newest.summary else None

    def _replace(self, heads: dict[str, bytes], job: str) -> None:
        stale, self._files, self._heads, self._job = self._files, [], heads, job
        if heads:
            self._files = [f"{PREFIX}{job}-{secrets.token_hex(4)}"]
            data = b"".join(b"%s\n%s" % (name.encode(), head) for name, head in heads.items())
            with contextlib.suppress(OSError):  # As on a full disk. Having none is only slower.
                self._directory.write(self._files[0], data)
                if self._directory.remote:
                    _last_written.clear()
                    _last_written[self._directory.path(self._files[0])] = data
        _delete(self._directory, stale)


def forget(directory: Location) -> None:
    """Before changing a step's folder without keeping the index up. The next save makes a new one."""
    _delete(directory, list(filter(_NAME.fullmatch, directory.names())))


def _delete(directory: Location, files: list[str]) -> None:
    if files:
        directory.delete(*files)
        directory.sync()


def _head_at_rest(entry: Entry) -> bytes:
    if entry.summary is None or is_linked(entry.folder):
        return b""
    if not all(name.startswith(f"{entry.id}-rank") for name in entry.folder.names() if names.parse(name)):
        return b""
    return b"".join(manifest.encode(entry.summary, [], b"").splitlines(keepends=True)[:2])
