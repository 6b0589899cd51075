"""The metadata of one checkpoint, from the folders that hold it or parts of it."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from engines.catalog.entries import reading
from engines.errors import CheckpointNotFound, CheckpointWarning, CorruptCheckpoint, printable
from engines.format import documents, manifest, names, table
from engines.format.documents import damaged
from engines.format.manifest import Manifest, Part
from engines.format.regions import Box, Region
from engines.format.table import FileRecord
from engines.runtime.workers import Workers
from engines.state.stored import Stored
from engines.state.tensors import TORCH_DTYPES
from engines.storage.location import Location

_USUAL_SIZE = 16 << 20
"""Manifests and tables are smaller, but for a hundred thousand tensors."""
_FEW_TABLES = 8


class Vanished(CheckpointNotFound):
    """A running job replaced or pruned the checkpoint while it was being read. That is not damage."""


class Placed(NamedTuple):
    """A stored piece: its region, and where its bytes start."""

    region: Region
    file: int
    offset: int


class RankTable:
    """A rank's piece table, checked against the tensors that it speaks of."""

    def __init__(self, data: bytes, part: Part, path: str, shared: dict[str, Stored]) -> None:
        decoded = table.decode(data, part, path)
        self.path, self.files, self.values = path, decoded.files, decoded.values
        self.forms = {part.table_digest: decoded.files}
        """The files of each copy that has been looked at, by its table's checksum."""
        self.tensors = {
            name: Stored(name, shape, TORCH_DTYPES[dtype], owner=part.rank)
            for name, dtype, shape in decoded.tensors
        }
        self.flat: dict[str, tuple[int, int, int, int, int] | None] = {}
        """Of each tensor that has one flat piece here: its start and stop, its file, and its bytes' range."""
        self.ends: list[int] = []
        """Where each file's last piece ends."""
        known, flat = shared | self.tensors if self.tensors else shared, self.flat
        for index, file in enumerate(decoded.files):
            reached, size = 0, file.size
            for (name, start, stop, box), offset in zip(file.pieces, file.offsets, strict=True):
                if start == stop:
                    continue
                stored = known.get(name)
                if stored is None or not (
                    start < stop <= (math.prod(stored.shape) if box is None else _room(box, stored.shape))
                ):
                    raise damaged(path, f"a piece of {printable(name)} lies outside of that tensor")
                width = stored.dtype.itemsize
                end = offset + (stop - start) * width
                if offset < reached or offset % width or end > size:
                    raise damaged(path, f"a piece of {printable(name)} is misplaced in {file.name}")
                flat[name] = None if box or name in flat else (start, stop, index, offset, end)
                reached = end
            self.ends.append(reached)

    @functools.cached_property
    def pieces(self) -> dict[str, list[Placed]]:
        """By tensor. A load in the layout that was saved needs only `flat`."""
        pieces: dict[str, list[Placed]] = {}
        for index, file in enumerate(self.files):
            for (name, start, stop, box), offset in zip(file.pieces, file.offsets, strict=True):
                if start != stop:
                    placed = Placed(Region(start, stop, box and Box(*box)), index, offset)
                    pieces.setdefault(name, []).append(placed)
        return pieces


def _room(box: tuple[tuple[int, ...], tuple[int, ...]], shape: tuple[int, ...]) -> int:
    """The elements of a box, or 0 if it does not lie within the tensor."""
    offsets, sizes = box
    fits = len(offsets) == len(sizes) == len(shape) and all(
        at + size <= limit for at, size, limit in zip(offsets, sizes, shape, strict=True)
    )
    return math.prod(sizes) if fits else 0


def read_manifest(folder: Location) -> bytes:
    path = folder.path(names.MANIFEST)
    with reading(path):
        # Opening an object takes a request of its own, which only a huge one is worth.
        if folder.remote and len(whole := folder.read(names.MANIFEST, _USUAL_SIZE)) < _USUAL_SIZE:
            return whole
        with contextlib.closing(folder.open(names.MANIFEST)) as file:
            if reason := documents.excess(file.size):
                raise damaged(path, reason)
            data = bytearray(file.size)
            # Through the one open file, since a save to the same name may replace it at any moment.
            return bytes(memoryview(data)[: file.read_into(0, memoryview(data))])


def likely_tables(saved_ranks: int, rank: int, ranks: int) -> Sequence[int]:
    """The tables to ask for before the manifest has told which are needed: all of a few, or a rank's own."""
    if saved_ranks <= _FEW_TABLES:
        return range(saved_ranks)
    return [rank] if saved_ranks == ranks else []


@contextlib.contextmanager
def _reading_ahead(folder: Location, files: Sequence[str], into: dict[str, bytes]) -> Iterator[None]:
    """Read files while the block runs. Whatever is wrong with one shows when it is needed."""

    def read(name: str) -> None:
        with contextlib.suppress(OSError):
            into[folder.path(name)] = folder.within(0).read(name, _USUAL_SIZE)

    with Workers(len(files), "read") as workers:
        for name in files:
            workers.submit(read, name)
        yield


class SavedFiles:
    """`folders` are copies of one save, fastest first. All is read from the first that has it sound."""

    def __init__(
        self,
        folders: Sequence[Location],
        save: str | None = None,
        sent: tuple[bytes, str] | None = None,
        *,
        ahead: Sequence[int] = (),
    ) -> None:
        """`sent` is a manifest and its path from another rank, for a rank that has no folder.

        An object store is asked for the tables of the ranks in `ahead` together with the manifest.
        """
        self._read_ahead: dict[str, bytes] = {}
        self._holders: dict[int, list[tuple[Location, Part]]] = {}
        self._tables: dict[int, RankTable] = {}
        self.folders: list[Location] = []
        found: list[tuple[Manifest, str]] = []
        problems: list[CorruptCheckpoint] = []
        for folder in folders:
            tables = [names.table_file(save, rank) for rank in ahead if save and folder.remote and not found]
            try:
                with _reading_ahead(folder, tables, self._read_ahead):
                    copy = manifest.decode(read_manifest(folder), folder.path(names.MANIFEST))
            except CorruptCheckpoint as error:
                problems.append(error)
                continue
            if copy.summary.id != (save or copy.summary.id):
                raise Vanished(f"{folder.path()} was replaced while it was being read.")
            found.append((copy, folder.path(names.MANIFEST)))
            self.folders.append(folder)
            for part in copy.parts:
                self._holders.setdefault(part.rank, []).append((folder, part))
        if sent is not None:
            found.append((manifest.decode(*sent), sent[1]))
        if not found:
            raise problems[0]
        passed_over(problems)
        self._unread = problems
        self.manifest, self.path = found[0]
        self.summary = self.manifest.summary
        self.tensors = {
            name: Stored(name, shape, TORCH_DTYPES[dtype], span)
            for name, dtype, shape, span in self.manifest.tensors
        }
        self.omitted = {
            name: Stored(name, shape, TORCH_DTYPES[dtype], omitted=(exact, rounded))
            for name, dtype, shape, exact, rounded in self.manifest.omitted
        }

    @property
    def remote(self) -> bool:
        return any(folder.remote for folder in self.folders[:1])

    @property
    def reachable(self) -> list[int]:
        """The saving ranks whose files this process can see."""
        return sorted(self._holders)

    def restrict(self, parts: Mapping[str, Collection[int]]) -> None:
        """Of the folders with these paths, read only the files of these saving ranks."""
        allowed = {path: set(ranks) for path, ranks in parts.items()}
        for rank, copies in list(self._holders.items()):
            copies[:] = [copy for copy in copies if rank in allowed.get(copy[0].path(), (rank,))]
            if not copies:
                del self._holders[rank]

    def copies_of(self, rank: int) -> list[tuple[Location, Part]]:
        return self._holders.get(rank, [])

    def record_in(self, folder: Location, part: Part, file: int) -> FileRecord:
        """A file as one of `copies_of` has it. A tier's copy is plain where the directory's is compressed."""
        known = self.table(part.rank)
        if part.table_digest not in known.forms:
            data, _, path = self.read_table(part.rank, among=[(folder, part)])
            files = table.decode(data, part, path).files
            if [(f.size, f.sums) for f in files] != [(f.size, f.sums) for f in known.files]:
                raise damaged(path, f"it describes other data than {known.path}")
            known.forms[part.table_digest] = files
        return known.forms[part.table_digest][file]

    def has_table(self, rank: int) -> bool:
        return rank in self._tables or rank in self._holders

    def table(self, rank: int) -> RankTable:
        if rank not in self._tables:
            self.add_table(*self.read_table(rank))
        return self._tables[rank]

    def add_table(self, data: bytes, part: Part, path: str) -> None:
        self._tables[part.rank] = RankTable(data, part, path, self.tensors)

    def read_table(self, rank: int, among: Sequence[tuple[Location, Part]] = ()) -> tuple[bytes, Part, str]:
        name, problems = names.table_file(self.summary.id, rank), []
        for folder, part in among or self.copies_of(rank):
            path = folder.path(name)
            try:
                if reason := documents.excess(part.table_size):
                    raise damaged(path, reason)
                if len(data := self._read_ahead.pop(path, b"")) != part.table_size:
                    with reading(path):
                        data = folder.read(name, part.table_size + 1)
                table.check(data, part, path)
            except CorruptCheckpoint as error:
                problems.append(error)
                continue
            passed_over(problems)
            return data, part, path
        # A folder whose manifest is damaged may be the one that has it.
        raise (
            (problems or self._unread)[0]
            if problems or self._unread
            else CheckpointNotFound(
                f"{self.path} is one node's part of a checkpoint on node-local disks, and {name} is on "
                "another. Load it from a job that runs on those nodes."
            )
        )


def passed_over(problems: Sequence[CorruptCheckpoint]) -> None:
    for problem in problems:
        warnings.warn(f"{problem} Reading another copy of it.", CheckpointWarning, stacklevel=2)
