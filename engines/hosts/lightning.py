"""Lightning's checkpoints, written by our engines. Each `.ckpt` is a checkpoint folder."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
import threading
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import torch

from engines.catalog.entries import look_at
from engines.catalog.leftovers import remove_checkpoint, sweep_folder
from engines.config import CheckpointConfig
from engines.errors import CheckpointNotFound, ConfigError, SaveFailed, StorageError, warn
from engines.hosts.extras import needs
from engines.hosts.lightning_values import register_codecs, restored, storable
from engines.hosts.map_location import MapLocation, moved
from engines.hosts.writer_pool import WriterPool
from engines.loading.recovery import settled
from engines.reader.checkpoint import load
from engines.storage.location import Location
from engines.storage.resolve import resolve

with needs("lightning", "lightning"):
    from lightning.fabric.plugins import CheckpointIO, TorchCheckpointIO
    from lightning.fabric.utilities import AttributeDict

__all__ = ["EngineCheckpointIO", "load_from_checkpoint"]

T = TypeVar("T")
_LAST = re.compile(r"last(-v[0-9]+)?\.ckpt")

register_codecs(AttributeDict)


class EngineCheckpointIO(CheckpointIO):
    """For `plugins=` of a `Trainer` or `Fabric`. Keywords are keys of the `checkpoint` section.

    `in_flight` is how many saves of one step, such as the best and the last, are written at once. With an
    asynchronous engine each holds a copy of the state.
    """

    def __init__(self, *, in_flight: int = 2, **keys: Any) -> None:
        if type(in_flight) is not int or in_flight < 1:
            raise ConfigError(f"in_flight must be a whole number from 1 up, not {in_flight!r}.")
        self._in_flight, self._keys, self._writers = in_flight, keys, WriterPool(keys)
        self._lock = threading.Lock()
        self._step: object = None
        self._writer = 0
        self._swept: set[str] = set()
        self._uncommitted: set[object] = set()
        self._doomed: dict[str, tuple[Location, set[object]]] = {}
        """Checkpoints to remove, each with the saves that must commit first."""
        if twin := sys.modules.get("lightning_fabric.plugins"):  # pytorch_lightning has its own base class.
            twin.CheckpointIO.register(EngineCheckpointIO)

    def __getstate__(self) -> dict[str, Any]:
        """`ddp_spawn` pickles the plugin, and each copy has its own engines."""
        return {"in_flight": self._in_flight, **self._keys}

    def __setstate__(self, keys: dict[str, Any]) -> None:
        EngineCheckpointIO.__init__(self, **keys)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise ConfigError("Give storage_options to EngineCheckpointIO, and not to save_checkpoint.")
        path, step = os.fspath(path), checkpoint.get("global_step")
        folder = self._writers.locate(path)
        self._sweep_beside(folder, path)
        again = type(step) is int and step == self._step
        self._step, self._writer = step, (self._writer + 1) % self._in_flight if again else 0
        checkpoint, save = storable(checkpoint), object()
        with self._lock:
            self._doomed.pop(folder.path(), None)
            self._uncommitted.add(save)
        try:
            if not _is_file_or_link(folder):
                self._writers.save(checkpoint, path, self._writer, lambda _: self._committed(save))
                return
            # No one rename can put a folder in a file's place, so the file stays until the folder is whole.
            beside = f"{folder.path()}.new"
            self._writers.save(checkpoint, beside, self._writer).wait()
            os.remove(folder.path())
            os.rename(beside, folder.path())
            resolve(os.path.dirname(beside)).sync()
            self._committed(save)
        except Exception:
            # It may be an earlier save's failure, which later removals must not wait for.
            with contextlib.suppress(SaveFailed):
                self.wait()
            raise

    def load_checkpoint(
        self,
        path: str | os.PathLike[str],
        map_location: MapLocation = None,
        weights_only: bool | None = None,
        **_: Any,
    ) -> dict[str, Any]:
        """`weights_only` is for Lightning's own files, which load as ever. Ours hold no pickle."""
        self.wait()
        path = os.fspath(path)
        checkpoint = _read(path, self._writers.options_for(path), self._writers.config)
        if checkpoint is None:
            return TorchCheckpointIO().load_checkpoint(path, map_location or "cpu", weights_only)  # type: ignore[arg-type]
        loaded: dict[str, Any] = moved(checkpoint, map_location)
        return loaded

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Lightning asks as soon as it has started the successor's save, so this waits for its commit."""
        folder = self._writers.locate(os.fspath(path))
        with self._lock:
            if self._uncommitted:
                self._doomed[folder.path()] = folder, set(self._uncommitted)
            else:
                _remove(folder)

    def wait(self) -> None:
        """Block until every save so far is committed. Raises `SaveFailed` if one was not."""
        try:
            self._writers.wait()
        finally:
            self._forget_failed()

    def teardown(self) -> None:
        try:
            self._writers.close()
        finally:
            self._forget_failed()

    def _sweep_beside(self, folder: Location, path: str) -> None:
        """Lightning avoids a name that exists, so no later save would clear what a killed one left there."""
        parent = (path if folder.remote else folder.path()).rpartition("/")[0]
        if parent and parent not in self._swept:
            self._swept.add(parent)
            directory = self._writers.locate(parent)
            with contextlib.suppress(OSError):
                for name in directory.names():
                    if name.endswith(".ckpt"):
                        sweep_folder(directory.child(name), owned=False)

    def _committed(self, save: object) -> None:
        with self._lock:
            self._uncommitted.discard(save)
            for path, (folder, awaited) in tuple(self._doomed.items()):
                awaited.discard(save)
                if not awaited:
                    del self._doomed[path]
                    _remove(folder)

    def _forget_failed(self) -> None:
        """With no save in flight, those left have failed. What they were to replace stays."""
        with self._lock:
            self._uncommitted.clear()
            self._doomed.clear()


def load_from_checkpoint(
    cls: type[T],
    checkpoint_path: str | os.PathLike[str],
    map_location: MapLocation = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> T:
    """`cls.load_from_checkpoint(...)`, for a module or a data module, from our folders as from files."""
    method = cls.load_from_checkpoint  # type: ignore[attr-defined]
    checkpoint = _read(os.fspath(checkpoint_path), storage_options, CheckpointConfig())
    if checkpoint is None:
        loaded: T = method(checkpoint_path, map_location=map_location, **kwargs)
        return loaded
    with _Reference(moved(checkpoint, map_location)) as stream:
        loaded = method(stream, **kwargs | {"weights_only": False})
    return loaded


class _Reference:
    """Lightning's method takes only a `torch.save` stream. This one unpickles to what we already hold."""

    _held: ClassVar[dict[int, Any]] = {}

    def __init__(self, value: Any) -> None:
        self._value = value

    def __enter__(self) -> io.BytesIO:
        self._held[id(self)], stream = self._value, io.BytesIO()
        torch.save(self, stream)
        return io.BytesIO(stream.getvalue())

    def __exit__(self, *error: object) -> None:
        del self._held[id(self)]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reference._find, (id(self),)

    @staticmethod
    def _find(key: int) -> Any:
        return _Reference._held[key]


def _read(path: str, options: Mapping[str, Any] | None, config: CheckpointConfig) -> dict[str, Any] | None:
    """`None` for what may be a file of Lightning's own."""
    if path.startswith(("http://", "https://")) and not options:
        return None
    folder = resolve(path, options)
    if settled(folder, config.timeout) is None:
        parent, _, name = path.rpartition("/")
        if resolve(parent, options).exists(name) if folder.remote else os.path.isfile(folder.path()):
            return None
        if os.path.lexists(folder.path()) and _LAST.fullmatch(os.path.basename(folder.path())):
            path = _instead_of_last(folder.path(), config.timeout)
    return restored(
        load(
            path,
            storage_options=options,
            read_threads=config.read_threads,
            read_block_size=config.read_block_size,
        )
    )


def _instead_of_last(path: str, timeout: float) -> str:
    """Lightning takes `last.ckpt` because it exists, though a kill may have cut its save short."""
    directory = resolve(os.path.dirname(path))
    entries = [
        settled(directory.child(name), timeout) for name in directory.names() if name.endswith(".ckpt")
    ]
    if found := [
        (entry.summary.created, entry.folder.path()) for entry in entries if entry and entry.summary
    ]:
        newest = max(found)[1]
        message = f"The save to {path} did not finish. Loading the newest checkpoint beside it, {newest}."
        warn(message)
        return newest
    raise CheckpointNotFound(
        f"The save to {path} did not finish, and there is no checkpoint beside it. Remove it to start afresh."
    )


def _is_file_or_link(folder: Location) -> bool:
    return not folder.remote and (os.path.islink(folder.path()) or os.path.isfile(folder.path()))


def _remove(folder: Location) -> None:
    try:
        if _is_file_or_link(folder):
            os.remove(folder.path())
        elif (entry := look_at(folder)) is not None and entry.id is not None:
            remove_checkpoint(folder)
    except OSError as error:
        raise StorageError(f"{folder.path()} cannot be removed: {error}.") from error
