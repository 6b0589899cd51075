"""Reading a checkpoint folder in one process, with no live state to load into."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch

from engines.catalog.entries import list_entries, look_at
from engines.errors import (
    CheckpointError,
    CheckpointNotFound,
    CorruptCheckpoint,
    StateMismatch,
    printable,
    warn,
)
from engines.format import names
from engines.format.documents import damaged
from engines.format.regions import tiles
from engines.reader.plan import whole_file
from engines.reader.session import Session
from engines.reader.source import SavedFiles, Vanished
from engines.reader.transfer import ReadOptions, Transfer
from engines.runtime.gc_pause import gc_paused
from engines.state.objects import without_classes
from engines.state.own_code import with_metadata
from engines.state.restore import LoadContext, LoadPlan
from engines.state.sharded import Piece
from engines.state.stored import Stored, top_level
from engines.storage.location import Location
from engines.storage.resolve import resolve
from engines.trees import DROP, map_leaves

_ATTEMPTS = 5


class Checkpoint:
    """One committed checkpoint. Everything that is read from it is verified.

    Threads that share one take turns, and a forked process may go on using its parent's.
    """

    def __init__(self, folder: Location, options: ReadOptions | None = None) -> None:
        self._options = options or ReadOptions()
        with gc_paused():
            self._source = SavedFiles([folder])
        self._sessions: dict[int, Session] = {}
        self._turns: dict[int, threading.RLock] = {}
        self._closed = False
        self.path = folder.path()
        self.summary = self._source.summary
        self.notes: Mapping[str, Mapping[str, Any]] = self._source.manifest.notes
        self.tensors: Mapping[str, Stored] = self._source.tensors
        """By name, each tensor but those under a `PerRank`. A tie is listed once."""
        self.aliases: Mapping[str, list[str]] = self._source.manifest.aliases
        self.omitted: Mapping[str, Stored] = self._source.omitted
        """The frozen weights that `trainable_only` left out."""
        self.missing_codecs: set[str] = set()
        """Those that `tree` has met so far, and that are not registered."""
        self.file_bytes = sum(part.table_size + part.data_size for part in self._source.manifest.parts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        with self._turns.setdefault(os.getpid(), threading.RLock()):
            if session := self._sessions.pop(os.getpid(), None):
                session.close()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Session]:
        """A session's buffers serve one read at a time, and its threads do not survive a fork."""
        pid = os.getpid()
        with self._turns.setdefault(pid, threading.RLock()):
            if self._closed:
                raise CheckpointError(f"{self.path} has been closed. Read it within the `with` block.")
            if pid not in self._sessions:
                self._sessions[pid] = Session(self._source, self._options)
            yield self._sessions[pid]

    def tree(self, *keys: Any, described: bool = False) -> Any:
        """The state, or only the given top-level entries of it, with a `Stored` for each tensor.

        `PerRank` state is a list with each rank's value. A dataclass or the like is its plain data, or with
        `described` stays as `LoadContext.adopt` needs it to make the object again.
        """
        ranks, tree = range(self.summary.world_size), self._source.manifest.tree

        def build(decode: Callable[[Any], Any]) -> Any:
            if not keys:
                return decode(tree)
            return {
                key: decode(node)
                for coded, node in top_level(tree) or ()
                if without_classes(key := decode(coded)) in keys
            }

        with self._turn() as session, gc_paused():
            state = session.decode(build, lambda share: [share(rank) for rank in ranks])
            self.missing_codecs |= session.met.missing_codecs
            if session.met.objects and not described:
                state = without_classes(state)
            return _without_omitted(state) if self.omitted else state

    def read(self, tree: Any) -> Any:
        """`tree` with whole CPU tensors in the place of each `Stored`."""
        with self._turn() as session:
            with gc_paused():
                context = LoadContext(LoadPlan())
                values = context.fetch(tree)
                blocks = session.plan(context.plan.reads)
            session.read(blocks)
        return values

    def read_objects(self, owners: Iterable[type]) -> Any:
        """The whole state, with each dataclass or the like whose class the modules of `owners` show."""
        tree, context = self.tree(described=True), LoadContext(LoadPlan())
        for owner in owners:
            context.classes.add_owner(owner)
        with self._turn() as session:
            state = context.adopt(None, tree)
            if context.plan.mismatched:
                raise StateMismatch(f"{self.path} cannot be read: {'; '.join(context.plan.mismatched)}.")
            session.read(session.plan(context.plan.reads))
        for message in dict.fromkeys(context.plan.warnings):
            warn(message)
        return state

    def read_range(self, stored: Stored, start: int, stop: int) -> Any:
        """Elements `start` to `stop` of a tensor, in row-major order, as a vector."""
        if not 0 <= start <= stop <= stored.nbytes // stored.dtype.itemsize:
            raise IndexError(f"elements {start} to {stop} are not within {stored.name}")
        vector = torch.empty(stop - start, dtype=stored.dtype, device="cpu")
        with self._turn() as session:
            session.read(session.plan([(stored, [Piece(vector, None, start)])]))
        return vector

    def verify(self, progress: Callable[[int, int], object] | None = None) -> None:
        """Check every byte in this folder. `progress` is given the bytes done and the bytes in all."""
        with self._turn() as session:
            self._verify(session.transfer, progress)

    def _verify(self, transfer: Transfer, progress: Callable[[int, int], object] | None) -> None:
        source, done = self._source, 0
        blocks = [
            block
            for rank in source.reachable
            for index, record in enumerate(source.table(rank).files)
            for block in whole_file(rank, index, record, transfer.block_size)
        ]
        total = sum(block.high - block.low for block in blocks)

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if progress is not None:
                progress(done, total)

        transfer.check_files(blocks)
        transfer.run(blocks, advance)
        for stored in self.tensors.values() if self.summary.ranks is None else ():
            ranks = {rank for rank, _, _ in source.manifest.spans[stored.span]}
            pieces = [piece for rank in ranks for piece in source.table(rank).pieces.get(stored.name, ())]
            if not tiles(stored.nbytes // stored.dtype.itemsize, [piece.region for piece in pieces]):
                raise damaged(source.path, f"its pieces do not make up {printable(stored.name)}")


def _without_omitted(tree: Any) -> Any:
    return map_leaves(tree, lambda leaf: DROP if isinstance(leaf, Stored) and leaf.omitted else leaf)


def open_checkpoint(
    path: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
    *,
    read_threads: int | None = None,
    read_block_size: int | None = None,
    follow_links: bool = False,
) -> Checkpoint:
    """Open a checkpoint folder. Use the result in a `with` block."""
    options = ReadOptions(read_threads, read_block_size)
    options.check()
    folder = resolve(path, storage_options, follow_links=follow_links)
    entry = look_at(folder)
    if entry is None:
        raise CheckpointNotFound(why_none_at(folder))
    if entry.problem is not None:
        raise entry.problem
    return Checkpoint(folder, options)


def load(
    path: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    read_threads: int | None = None,
    read_block_size: int | None = None,
    follow_links: bool = False,
) -> Any:
    """Read any checkpoint folder as plain containers and whole CPU tensors."""
    for _ in range(_ATTEMPTS):
        with open_checkpoint(
            path,
            storage_options,
            read_threads=read_threads,
            read_block_size=read_block_size,
            follow_links=follow_links,
        ) as checkpoint:
            try:
                state = checkpoint.read(checkpoint.tree())
                if codecs := printable(", ".join(sorted(checkpoint.missing_codecs))):
                    warn(f"No codec is registered for {codecs}, so {checkpoint.path} gives plain data there.")
                return with_metadata(state, checkpoint.notes, of_modules=True)
            except CorruptCheckpoint:
                now = look_at(resolve(path, storage_options, follow_links=follow_links))
                if now is not None and now.id == checkpoint.summary.id:
                    raise
    raise Vanished(f"{checkpoint.path} is being replaced faster than it can be read.")


def why_none_at(folder: Location) -> str:
    if not folder.remote and os.path.isfile(folder.path()):
        return f"{folder.path()} is a file, not a checkpoint folder. `zero-ckpt import` reads other formats."
    if entries := list_entries(folder):
        return (
            f"{folder.path()} is a directory of checkpoints. Name one, such as {entries[-1].folder.path()}."
        )
    return f"There is no checkpoint at {folder.path()}: it has no {names.MANIFEST}."
