"""Lightning's `.ckpt` paths as checkpoint folders: writing, removing and choosing them."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import re
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from engines.catalog.entries import Entry, look_at
from engines.catalog.leftovers import remove_checkpoint, sweep_folder
from engines.errors import CheckpointNotFound, ConfigError, SaveFailed, warn
from engines.hosts.rotation import is_last_finite, removing
from engines.hosts.writer_pool import WriterPool, wait_for
from engines.loading.recovery import settled
from engines.saving.handle import SaveHandle
from engines.storage.location import Location
from engines.storage.resolve import resolve

_LAST = re.compile(r"last(-v[0-9]+)?\.ckpt")
_REQUEUE = re.compile(r"hpc_ckpt_[0-9]+\.ckpt")
# The files of Lightning's own sharded checkpoints. It writes the first of them last.
_SHARDED_LAST_FILE = "meta.pt"
_SHARDED_FILE = re.compile(r"meta\.pt|\.metadata|__[0-9]+_[0-9]+\.distcp")
_SPARE_WRITER = -1


class _Target(NamedTuple):
    path: str
    is_file: bool


class LightningFolders:
    """With `collective` all ranks save together, to rank 0's path, and only rank 0 removes."""

    def __init__(self, keys: Mapping[str, Any], in_flight: int, *, collective: bool) -> None:
        if type(in_flight) is not int or in_flight < 1:
            raise ConfigError(f"in_flight must be a whole number from 1 up, not {in_flight!r}.")
        self._keys, self._in_flight, self._collective = dict(keys), in_flight, collective
        self.writers = WriterPool(keys, collective=collective, rebuilds=True)
        self._lock = threading.RLock()
        self._step: object = None
        self._writer = 0
        self._saving = False
        self._swept: set[str] = set()
        self._uncommitted: dict[object, SaveHandle | None] = {}
        self._spared: set[str] = set()
        """Checkpoints that Lightning has let go of, and that stay for as long as the run is diverged."""
        self._doomed: dict[str, tuple[str, set[object]]] = {}
        """Checkpoints to remove, each with the saves that must commit first."""

    def __getstate__(self) -> tuple[Any, ...]:
        """`ddp_spawn` pickles the plugin, and each copy has its own engines."""
        return self._keys, self._in_flight, self._collective

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        LightningFolders.__init__(self, state[0], state[1], collective=state[2])

    def save(self, checkpoint: dict[str, Any], path: str, step: object) -> None:
        again = type(step) is int and step == self._step
        self._step, self._writer = step, (self._writer + 1) % self._in_flight if again else 0
        # Slurm's signal is handled wherever it finds this thread, which may be within another save.
        interrupting, self._saving = self._saving, True
        try:
            self._save(checkpoint, path, _SPARE_WRITER if interrupting else self._writer)
        except Exception:
            # It may be an earlier save's failure, which later removals must not wait for.
            with contextlib.suppress(SaveFailed):
                self.wait()
            raise
        finally:
            self._saving = interrupting

    def _save(self, checkpoint: dict[str, Any], path: str, writer: int) -> None:
        team, save, config = self.writers.team(), object(), self.writers.config
        target = team.on_rank_zero("save_checkpoint()", lambda: self._begin(path, save), _Target)
        folder = self.writers.locate(target.path)

        def committed(_: object) -> None:
            folder.delete(*filter(_SHARDED_FILE.fullmatch, folder.names()))  # Of an older save to this path.
            self._committed(save)

        if not target.is_file:
            handle = self.writers.save(checkpoint, target.path, writer, committed)
            self._started(save, handle)
            if _REQUEUE.fullmatch(os.path.basename(target.path)):
                wait_for(handle, config)  # Lightning's next act is to have Slurm kill the job.
            return
        # No one rename can put a folder in a file's place, so the file stays until the folder is whole.
        beside = f"{folder.path()}.new"
        self._started(save, handle := self.writers.save(checkpoint, beside, writer))
        if not wait_for(handle, config):
            return
        with team.exchange("save_checkpoint()"):
            if team.rank == 0:
                os.remove(folder.path())
                os.rename(beside, folder.path())
                resolve(os.path.dirname(beside)).sync()
                self._committed(save)

    def _begin(self, path: str, save: object) -> _Target:
        folder = self.writers.locate(path)
        self._sweep_beside(folder, path)
        with self._lock:
            self._doomed.pop(folder.path(), None)
            self._spared.discard(path)
            self._uncommitted[save] = None
        return _Target(path, _is_file_or_link(folder))

    def _started(self, save: object, handle: SaveHandle) -> None:
        with self._lock:
            if save in self._uncommitted:
                self._uncommitted[save] = handle

    def remove(self, path: str) -> None:
        """Lightning asks as soon as it has started the successor's save, so this waits for its commit."""
        with self._lock:
            if self._uncommitted:
                self._doomed[self.writers.locate(path).path()] = path, set(self._uncommitted)
            else:
                self._remove(path)

    def wait(self) -> None:
        try:
            self.writers.wait()
        finally:
            self._forget_failed()

    def close(self) -> None:
        try:
            self.writers.close()
        finally:
            self._forget_failed()

    def _sweep_beside(self, folder: Location, path: str) -> None:
        """Lightning avoids a name that exists, so no later save would clear what a killed one left there."""
        parent = _parent(folder, path)
        if parent and parent not in self._swept:
            self._swept.add(parent)
            directory = self.writers.locate(parent)
            with contextlib.suppress(OSError):
                for name in directory.names():
                    if name.endswith(".ckpt"):
                        sweep_folder(directory.child(name), owned=False)

    def _committed(self, save: object) -> None:
        with self._lock:
            # Under `on_failure: warn`, this save also stands in for those that failed before it began.
            earlier = itertools.takewhile(lambda other: other is not save, self._uncommitted)
            failed = {other for other in earlier if (handle := self._uncommitted[other]) and handle.error}
            ended = {save, *failed}
            self._uncommitted = {key: handle for key, handle in self._uncommitted.items() if key not in ended}
            for path in tuple(self._spared):
                self._remove(path)
            for key, (path, awaited) in tuple(self._doomed.items()):
                awaited -= ended
                if not awaited:
                    del self._doomed[key]
                    self._remove(path)

    def _forget_failed(self) -> None:
        """With no save in flight, those left have failed. What they were to replace stays."""
        with self._lock:
            self._uncommitted.clear()
            self._doomed.clear()

    def _remove(self, path: str) -> None:
        folder = self.writers.locate(path)
        self._spared.discard(path)
        with removing(folder.path()):
            if _is_file_or_link(folder):
                os.remove(folder.path())
            elif (entry := look_at(folder)) is not None and entry.id is not None:
                if is_last_finite(folder.path(), self._run_of(folder, path)):
                    self._spared.add(path)
                else:
                    remove_checkpoint(folder, directory=self.writers.locate(_parent(folder, path) or "/"))
            elif _SHARDED_LAST_FILE in (names := folder.names()):
                folder.delete(_SHARDED_LAST_FILE)  # First, so that the rest is never taken for a checkpoint.
                folder.delete(*filter(_SHARDED_FILE.fullmatch, names))
                folder.remove_if_empty()

    def _run_of(self, folder: Location, path: str) -> list[Entry]:
        """Those beside it, oldest first. Not `last.ckpt`, which the next save replaces whatever it holds."""
        directory = self.writers.locate(_parent(folder, path) or "/")
        names = [name for name in directory.names() if name.endswith(".ckpt") and not _LAST.fullmatch(name)]
        entries = filter(None, (look_at(directory.child(name)) for name in names))
        return sorted(entries, key=lambda entry: entry.summary.created if entry.summary else 0)


class Source(NamedTuple):
    path: str
    is_ours: bool
    """Otherwise it is for Lightning to load. What is absent counts as ours, for our error."""


def source_for(path: str, options: Mapping[str, Any] | None, timeout: float) -> Source:
    """What to load for `path`, once any save to it has ended."""
    if path.startswith(("http://", "https://")) and not options:
        return Source(path, is_ours=False)
    folder = resolve(path, options, timeout=timeout)
    if settled(folder, timeout) is not None:
        return Source(path, is_ours=True)
    parent, _, name = path.rpartition("/")
    is_file = resolve(parent, options).exists(name) if folder.remote else os.path.isfile(folder.path())
    if is_file or folder.exists(_SHARDED_LAST_FILE):
        return Source(path, is_ours=False)
    name = os.path.basename(folder.path())
    if os.path.lexists(folder.path()) and (_LAST.fullmatch(name) or _REQUEUE.fullmatch(name)):
        return _instead_of(folder.path(), timeout)
    return Source(path, is_ours=True)


def _instead_of(path: str, timeout: float) -> Source:
    """Lightning takes `last.ckpt`, or the highest `hpc_ckpt`, by name, also if a kill has cut it short."""
    directory, name = os.path.split(path)
    searches = [["*.ckpt"]]
    if _REQUEUE.fullmatch(name):
        # Failing an earlier requeue's: where ModelCheckpoint saves this job's by default.
        version = glob.escape(f"version_{os.environ.get('SLURM_JOB_ID')}")
        searches = [["hpc_ckpt_*.ckpt"], ["*.ckpt", "checkpoints/*.ckpt", f"*/{version}/checkpoints/*.ckpt"]]
    for patterns in searches:
        names = [name for pattern in patterns for name in glob.glob(pattern, root_dir=directory)]
        if found := list(filter(None, (_dated(os.path.join(directory, name), timeout) for name in names))):
            newest = max(found)[1]
            warn(
                f"The save to {path} did not finish. Loading the newest checkpoint beside it, {newest.path}."
            )
            return newest
    raise CheckpointNotFound(
        f"The save to {path} did not finish, and there is no checkpoint beside it. Remove it to start afresh."
    )


def _dated(path: str, timeout: float) -> tuple[float, Source] | None:
    if (entry := settled(resolve(path), timeout)) is not None:
        return (entry.summary.created, Source(path, is_ours=True)) if entry.summary else None
    for file in (path, os.path.join(path, _SHARDED_LAST_FILE)):
        if os.path.isfile(file):
            return os.path.getmtime(file), Source(path, is_ours=False)
    return None


def _parent(folder: Location, path: str) -> str:
    """A URL as it was given, since the one for display has lost its credentials."""
    return (path if folder.remote else folder.path()).rpartition("/")[0]


def _is_file_or_link(folder: Location) -> bool:
    return not folder.remote and (os.path.islink(folder.path()) or os.path.isfile(folder.path()))
