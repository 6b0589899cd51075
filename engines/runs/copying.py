"""Copying a checkpoint to another folder or store.

The copy is a save with the same id, and commits as one does: it is marked as unfinished, and its manifest
goes in last. Unlike a save, it leaves its files where it is cut short, so that the next attempt can go on.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from engines.catalog import index, liveness, recorded
from engines.catalog.entries import Entry, is_gone, is_linked, look_at, reading, real_path, saves_in
from engines.catalog.index import Index
from engines.catalog.lease import has_live_owner
from engines.catalog.leftovers import await_writers, discard, sweep_folder
from engines.catalog.liveness import Heartbeat, Identity
from engines.commit.peer_watch import read_part
from engines.compression.registry import check_setting
from engines.errors import (
    CheckpointError,
    CheckpointNotFound,
    ConfigError,
    CorruptCheckpoint,
    DirectoryInUse,
    StorageError,
    warn,
)
from engines.format import documents, manifest, names
from engines.format.manifest import Manifest
from engines.runs.file_copies import FileCopies, Progress, verify
from engines.runs.finding import find
from engines.runtime.control import Control
from engines.runtime.waiting import Ticker
from engines.storage.location import Location
from engines.storage.resolve import is_url, resolve, split
from engines.storage.retry import DEFAULT_TIMEOUT


@dataclass(frozen=True)
class CopyResult:
    """What `copy_checkpoint` has done."""

    path: str
    """The copy's folder."""
    source: str
    step: int | None
    nbytes: int
    """Of data files that this call wrote, as they are stored."""
    reused_bytes: int
    """Of those that were there from an earlier call, and were found intact."""
    compression: str | None
    missing_ranks: tuple[int, ...] = ()
    """If the source is one node's part: the ranks whose files must also be copied before the copy commits."""


class Target(NamedTuple):
    directory: Location
    folder: Location
    step: int | None
    """If the folder is named as a step."""


def target_for(out: str | os.PathLike[str], options: Mapping[str, Any] | None, step: int | None) -> Target:
    """`out` is the directory for a step. It is the folder itself without one, or if it is named as one."""
    place = resolve(out, options)
    if not place.remote and os.path.isfile(place.path()):
        raise ConfigError(f"{place.path()} is a file, and a checkpoint is a folder. Choose another path.")
    above, name = split(out, place)
    named = names.folder_step(name)
    if None not in (named, step) and named != step:
        raise ConfigError(f"{place.path()} is named as step {named}, and the checkpoint is of step {step}.")
    if named is not None or step is None:
        return Target(resolve(above, options), place, named)
    return Target(place, place.child(names.step_folder(step)), step)


def copy_checkpoint(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    step: int | None = None,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    out_storage_options: Mapping[str, Any] | None = None,
    follow_links: bool = False,
    progress: Progress | None = None,
) -> CopyResult:
    """Copy a checkpoint, with its recorded metrics. Every byte is verified at the source and in the copy.

    The copy appears whole or not at all. After an interruption, the same call keeps the finished files.

    Args:
        source: A checkpoint's folder, or a directory for its newest.
        out: The directory in which the copy appears under its step. For a checkpoint that has no step, the
            copy's own folder.
        step: Copy this step of the directory.
        compression: A value of `checkpoint.compression`. By default it stays as it is.
        storage_options: For those of the two paths that are URLs.
        out_storage_options: For `out`, if it needs others.
        follow_links: Read files that are symbolic links.
        progress: Called with the bytes done and the bytes in all.
    """
    shared = storage_options if is_url(out) else None
    unused = shared is None or out_storage_options is not None
    options = storage_options if is_url(source) or unused else None
    found = find(source, step, options, follow_links=follow_links)
    entry = found.valid()
    entry = replace(entry, folder=entry.folder.within(DEFAULT_TIMEOUT))
    target = target_for(out, shared if out_storage_options is None else out_storage_options, entry.step)
    if real_path(target.folder) == real_path(entry.folder) and out_storage_options is None:
        raise ConfigError(f"{entry.folder.path()} cannot be copied onto itself. Choose another place.")
    if target.step is not None and has_live_owner(target.directory):
        raise DirectoryInUse(
            f"A job is writing checkpoints to {target.directory.path()}, and would take the copy for one of "
            "its own. Copy once it has ended, or to another directory."
        )
    metrics = {}
    with contextlib.suppress(StorageError):  # Its neighbours need not be readable.
        metrics = recorded.recorded_in(found.directory).get(entry.id or "", {})
    result = copy_entry(entry, target, compression, progress)
    if metrics and entry.id is not None:
        with _storage_errors(entry, target):
            recorded.record(target.directory, entry.id, metrics)
    if target.step is not None and not result.missing_ranks:
        _mention_other_run(entry, target.directory)
    return result


def copy_entry(
    entry: Entry, target: Target, compression: str | None, progress: Progress | None = None
) -> CopyResult:
    with _storage_errors(entry, target):
        saved, body = _manifest_of(entry.folder, entry.id)
        setting = (saved.summary.compression or "none") if compression is None else compression
        check_setting(setting)
        folder, save = target.folder, saved.summary.id
        result = CopyResult(folder.path(), entry.folder.path(), entry.step, 0, 0, None)
        with _sole_writer(target, save) as control:
            if control is None:
                return _check_existing(result, folder, compression, progress)
            with contextlib.closing(FileCopies(entry.folder, folder, save, setting, control)) as files:
                parts = files.copy(saved.parts, progress)
            result = replace(result, nbytes=files.written, reused_bytes=files.reused)
            listing, own = set(folder.names()), {part.rank for part in parts}
            others = [rank for rank in range(saved.summary.world_size) if rank not in own]
            if missing := tuple(rank for rank in others if names.table_file(save, rank) not in listing):
                return replace(result, missing_ranks=missing)
            parts = sorted([*parts, *(read_part(folder, save, rank) for rank in others)])
            summary = manifest.as_stored(replace(saved.summary, ranks=None), parts)
            _publish(folder, save, manifest.encode(summary, parts, body))
        return replace(result, compression=summary.compression)


def _manifest_of(folder: Location, save: str | None) -> tuple[Manifest, bytes]:
    path = folder.path(names.MANIFEST)
    with reading(path):
        data = folder.read(names.MANIFEST, documents.MAX_BYTES)
    saved = manifest.decode(data, path)
    if save not in (None, saved.summary.id):
        raise CheckpointNotFound(f"{folder.path()} was replaced before it could be copied. Try again.")
    return saved, manifest.body_of(data)


@contextlib.contextmanager
def _storage_errors(entry: Entry, target: Target) -> Iterator[None]:
    try:
        yield
    except CorruptCheckpoint:
        if is_gone(entry):
            raise CheckpointNotFound(
                f"{entry.folder.path()} was pruned while it was being copied. Pin a checkpoint first."
            ) from None
        raise
    except OSError as error:
        raise StorageError(
            f"The copy to {target.folder.path()} failed: {error}. Run it again to go on from there."
        ) from error


@contextlib.contextmanager
def _sole_writer(target: Target, save: str) -> Iterator[Control | None]:
    """Mark the copy as unfinished, once any other has ended. `None` if the folder has this save already."""
    folder, control, beat = target.folder, Control(), names.marker(save, "beat", 0)

    def write_beat(*, exclusive: bool = False) -> None:
        folder.write(
            beat, Heartbeat(Identity.own(), save, time.time(), control.progress).encode(), exclusive=exclusive
        )

    while True:
        before = liveness.read_beat(folder, beat)
        await_writers([folder], DEFAULT_TIMEOUT)
        if _holds(target, save):
            yield None
            return
        folder.make()
        if liveness.read_beat(folder, beat) != before:
            continue
        if before is not None or folder.exists(beat):
            folder.delete(beat)
        with contextlib.suppress(FileExistsError):  # Another copy has begun just now.
            write_beat(exclusive=True)
            break
    ticker = Ticker(write_beat, liveness.BEAT_SECONDS)
    try:
        if target.step is not None:
            index.forget(target.directory)  # It may describe a folder of this name that was removed by hand.
        folder.write(names.marker(save, "pending"), b"")
        folder.delete(names.marker(save, "failed"))
        folder.drop_unfinished(f"{save}-rank")
        folder.sync()
        yield control
    finally:
        ticker.stop()
        with contextlib.suppress(OSError, CheckpointError):
            committed = (now := look_at(folder)) is not None and now.summary is not None and now.id == save
            if committed or not any(name.startswith(f"{save}-rank") for name in folder.names()):
                discard(folder, save)
            else:
                folder.delete(beat)


def _holds(target: Target, save: str) -> bool:
    folder = target.folder
    if (there := look_at(folder)) is None:
        if target.step is not None and is_linked(folder):
            raise ConfigError(f"{folder.path()} is a link to a folder elsewhere. Remove the link.")
        if saves_in(folder.names()).keys() - {save}:
            sweep_folder(folder, owned=False)
        return False
    if there.id != save or there.summary is None or there.summary.ranks is not None:
        what = (
            "another checkpoint" if there.id != save else "only a part or a damaged copy of this checkpoint"
        )
        raise CheckpointError(f"{folder.path()} holds {what}. Choose another place, or remove it.")
    sweep_folder(folder, owned=False)  # A copy may have been killed just after its commit.
    return True


def _check_existing(
    result: CopyResult, folder: Location, compression: str | None, progress: Progress | None
) -> CopyResult:
    there, _ = _manifest_of(folder, None)
    if compression not in (None, "auto", there.summary.compression or "none"):
        raise CheckpointError(
            f"{folder.path()} holds this checkpoint already, with the compression "
            f'"{there.summary.compression or "none"}". Choose another place, or remove it.'
        )
    try:
        verify(folder, there.summary.id, there.parts, progress)
    except CorruptCheckpoint as error:
        message = f"{error} It is an earlier copy of this checkpoint. Remove it, and copy again."
        raise CorruptCheckpoint(message, error.path) from None
    size = sum(part.data_size for part in there.parts)
    return replace(result, reused_bytes=size, compression=there.summary.compression)


def _publish(folder: Location, save: str, data: bytes) -> None:
    def check_standing() -> None:
        listing = folder.names()
        if names.marker(save, "failed") in listing or names.marker(save, "pending") not in listing:
            raise DirectoryInUse(f"A job cleared {folder.path()} while it was being copied to. Copy again.")

    folder.sync()
    folder.write(names.MANIFEST, data, durable=True, exclusive=True, owner=save, provided=check_standing)
    folder.sync()


def _mention_other_run(copied: Entry, directory: Location) -> None:
    """Checkpoints are ordered by their saves' numbers, which mean nothing between two runs."""
    dated = [(entry.summary.created, entry) for entry in Index(directory).entries() if entry.summary]
    if dated and copied.summary is not None:
        created, newest = dated[-1]
        if created < max(at for at, _ in dated):
            warn(
                f"{directory.path()} now has checkpoints of different runs, and resume() there would load "
                f"{newest.name}, which is not the most recent. Give each run a directory of its own."
            )
