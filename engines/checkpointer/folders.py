"""Checkpoints as single folders with names of the caller's choosing: the stand-ins for `torch.save`."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Callable
from typing import Any, Self

from engines.catalog.debris import remove_checkpoint
from engines.catalog.entries import list_entries, look_at
from engines.config import load_config
from engines.errors import ConfigError, SaveFailed, StorageError
from engines.format import names
from engines.ranks.team import Team
from engines.saving.handle import SaveHandle
from engines.saving.request import Request
from engines.saving.saver import Saver
from engines.storage.location import Location
from engines.storage.resolve import resolve
from engines.tiers import sequence_ranges

_NEED_A_DIRECTORY = (
    "directory",
    "keep_last",
    "keep_every",
    "keep_best",
    "every_steps",
    "every_seconds",
    "save_on_signal",
    "incremental",
)


class FolderWriter:
    """Saves objects to folders, from this process alone, through one long-lived engine.

    Keywords are keys of the `checkpoint` section. For trainers that name and prune checkpoints themselves.
    """

    def __init__(self, **keys: Any) -> None:
        self.config = load_config(checkpoint=keys).checkpoint
        if refused := [key for key in _NEED_A_DIRECTORY if getattr(self.config, key)]:
            raise ConfigError(f"{', '.join(refused)}: that is for a directory of steps. Use a Checkpointer.")
        self._saver = Saver(self.config, None, Team)
        weakref.finalize(self, self._saver.close_unwatched).atexit = False

    def save(
        self,
        obj: Any,
        path: str | os.PathLike[str],
        *,
        on_commit: Callable[[SaveHandle], object] | None = None,
    ) -> SaveHandle:
        """A checkpoint that is at `path` already stays whole until this one replaces it."""
        folder = resolve(path, self.config.storage_options)
        request = Request(obj, time.perf_counter(), folder=folder, on_commit=on_commit)
        if not folder.remote and os.path.isfile(folder.path()):
            problem = "is a file, and a checkpoint is a folder. Remove it, or choose another name."
            raise SaveFailed(f"{folder.path()} {problem}", 0, folder.path())
        # A URL as it was given, since the one for display has lost its credentials.
        parent, _, name = (os.fspath(path) if folder.remote else folder.path()).rstrip("/").rpartition("/")
        if names.folder_step(name) is not None:
            request.follows = _last_sequence(resolve(parent or "/", self.config.storage_options))
        return self._saver.save(request)

    def remove(self, path: str | os.PathLike[str]) -> None:
        """Remove the checkpoint at `path`, if any, once a save to it has ended. Foreign files stay."""
        folder = resolve(path, self.config.storage_options)
        self._saver.await_path(folder.path())
        try:
            if (entry := look_at(folder)) is not None and entry.id is not None:
                remove_checkpoint(folder)
        except OSError as error:
            raise StorageError(f"{folder.path()} cannot be removed: {error}.") from error

    def wait(self) -> None:
        """Block until every save so far is committed. Raises `SaveFailed` if one was not."""
        self._saver.wait()

    def close(self) -> None:
        self._saver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._saver.close_during(error)


def _last_sequence(directory: Location) -> int:
    """A save that is named as a step must count as its directory's newest, or `resume` would pass it over."""
    with contextlib.suppress(OSError, StorageError):  # The save itself says what is wrong with the storage.
        saves = [entry.sequence for entry in list_entries(directory) if entry.id]
        return max([sequence_ranges.reserved(directory), *saves])
    return 0


def save(obj: Any, path: str | os.PathLike[str], *, writer: Any = "fast", **keys: Any) -> SaveHandle:
    """Write `obj` as one checkpoint folder, from this process alone, and return when it is durable."""
    with FolderWriter(writer=writer, **keys) as folders:
        return folders.save(obj, path)
