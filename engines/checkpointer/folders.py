"""Checkpoints as single folders with names of the caller's choosing: the stand-ins for `torch.save`."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Collection, Mapping, MutableMapping
from types import NoneType
from typing import TYPE_CHECKING, Any, Self

from engines.catalog import index
from engines.catalog.entries import list_entries, look_at
from engines.catalog.leftovers import remove_checkpoint
from engines.catalog.pins import Pinned
from engines.checkpointer.loads import loading
from engines.checkpointer.preparation import Preparation
from engines.config import load_config
from engines.errors import ConfigError, StorageError, warn
from engines.format import names
from engines.loading.loader import LoadResult
from engines.loading.peeking import peek_folder
from engines.loading.recovery import load_folder
from engines.ranks.team import Team, team_finder
from engines.saving.handle import SaveHandle
from engines.saving.request import SaveRequest
from engines.saving.run import in_on_commit
from engines.saving.saver import Saver
from engines.state.changes import Changes, OptimizerSettings, Rename
from engines.storage.location import Location
from engines.storage.resolve import resolve, split
from engines.tiers import sequence_ranges

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_NEED_A_DIRECTORY = (
    "directory",
    "keep_last",
    "keep_every",
    "keep_best",
    "every_steps",
    "every_seconds",
    "max_overhead",
    "save_on_signal",
    "incremental",
)


class FolderWriter:
    """Saves objects to folders, and loads them, through one long-lived engine.

    It is for trainers that name and prune checkpoints themselves. It works from this process alone, unless
    it is `collective`: then all ranks, or those of `process_group`, make the same calls and each writes its
    share. Other keywords are keys of the `checkpoint` section.
    """

    def __init__(
        self, *, collective: bool = False, process_group: ProcessGroup | None = None, **keys: Any
    ) -> None:
        self.config = load_config(checkpoint=keys).checkpoint
        if refused := [key for key in _NEED_A_DIRECTORY if getattr(self.config, key)]:
            raise ConfigError(f"{', '.join(refused)}: that is for a directory of steps. Use a Checkpointer.")
        self._find_team = team_finder(self.config.timeout, collective=collective, group=process_group)
        self._saver = Saver(self.config, None, self._find_team)
        weakref.finalize(self, self._saver.close_unwatched).atexit = False
        self._preparation = Preparation(self.config, self._saver)

    @property
    def engine(self) -> str:
        """The name of the engine in use, which is the fallback's if it came to that."""
        return self._saver.choice.name

    def save(
        self,
        obj: Any,
        path: str | os.PathLike[str],
        *,
        metrics: Mapping[str, Any] | None = None,
        on_commit: Callable[[SaveHandle], object] | None = None,
    ) -> SaveHandle:
        """A checkpoint that is at `path` already stays whole until this one replaces it."""
        folder = self._locate(path)
        request = SaveRequest(obj, folder=folder, metrics=metrics, on_commit=on_commit)
        parent, name = split(path, folder)
        if names.folder_step(name) is not None and self._saver.team.rank == 0:
            request.follows = _last_sequence(self._locate(parent))
        return self._saver.save(request)

    def load(
        self,
        state: MutableMapping[Any, Any],
        path: str | os.PathLike[str],
        *,
        strict: bool = True,
        optional: Collection[Any] = (),
        rename: Rename | None = None,
        resize: bool = False,
        optimizer_settings: OptimizerSettings = "saved",
    ) -> LoadResult:
        """Load the checkpoint at `path` in place, as `Checkpointer.load` does, after any save to it."""
        folder, changes = self._locate(path), Changes(rename, resize, optimizer_settings)
        with loading(
            self._saver, self.config, state, folder, strict=strict, optional=optional, changes=changes
        ) as loader:
            return load_folder(loader, folder)

    def peek(self, path: str | os.PathLike[str]) -> Any:
        """The plain values of the checkpoint at `path`, as `Checkpointer.peek` gives them."""
        folder = self._locate(path)
        self._saver.queue.await_path(folder.path())
        return peek_folder(folder, self.config.timeout)

    def _locate(self, path: str | os.PathLike[str]) -> Location:
        config = self.config
        return resolve(path, config.storage_options, follow_links=config.follow_links, timeout=config.timeout)

    def remove(self, path: str | os.PathLike[str]) -> None:
        """Remove the checkpoint at `path`, if any, once a save to it has ended. Foreign files stay.

        A checkpoint that is pinned stays too, with a warning.
        """
        folder = self._locate(path)
        directory = self._locate(split(path, folder)[0])
        self._saver.queue.await_path(folder.path())
        team = Team(self.config.timeout) if in_on_commit() else self._find_team()
        team.on_rank_zero("remove()", lambda: _remove(folder, directory), NoneType)
        with team.exchange("remove()"):
            if team.rank and os.environ.get("LOCAL_RANK") == "0":  # For a part on another node's own disk.
                _remove(folder, directory)

    def wait(self) -> None:
        """Block until every save so far is committed. Raises `SaveFailed` if one was not."""
        self._saver.wait()

    def close(self) -> None:
        """Wait for all saves, and give back the engine's resources."""
        self._saver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._saver.close(error)


def preparation_of(writer: FolderWriter) -> Preparation:
    """For a host that knows its state before the first save."""
    return writer._preparation  # noqa: SLF001


def _remove(folder: Location, directory: Location) -> None:
    try:
        if (entry := look_at(folder)) is not None and entry.id is not None:
            remove_checkpoint(folder, directory=directory)
    except Pinned as error:
        warn(str(error))
    except OSError as error:
        raise StorageError(f"{folder.path()} cannot be removed: {error}.") from error


def _last_sequence(directory: Location) -> int:
    """A save that is named as a step must count as its directory's newest, or `resume` would pass it over."""
    with contextlib.suppress(OSError, StorageError):  # The save itself says what is wrong with the storage.
        index.forget(directory)  # It may hold the very step that is about to be replaced.
        saves = [entry.sequence for entry in list_entries(directory) if entry.id]
        return max([sequence_ranges.reserved(directory), *saves])
    return 0


def save(obj: Any, path: str | os.PathLike[str], *, writer: Any = "fast", **keys: Any) -> SaveHandle:
    """Write `obj` as one checkpoint folder, from this process alone, and return when it is durable."""
    with FolderWriter(writer=writer, **keys) as folders:
        return folders.save(obj, path)
