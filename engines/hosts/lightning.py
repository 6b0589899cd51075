"""Lightning's checkpoints, written by our engines. Each `.ckpt` is a checkpoint folder."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import torch

from engines.config import CheckpointConfig
from engines.errors import ConfigError, warn
from engines.hosts.extras import needs
from engines.hosts.lightning_folders import LightningFolders, source_for
from engines.hosts.lightning_strategy import EngineModelParallelStrategy
from engines.hosts.lightning_values import register_codecs, restored, storable, user_classes
from engines.hosts.map_location import MapLocation, moved
from engines.reader.checkpoint import open_checkpoint

with needs("lightning", "lightning"):
    from lightning.fabric.plugins import CheckpointIO, TorchCheckpointIO
    from lightning.fabric.utilities import AttributeDict

__all__ = ["EngineCheckpointIO", "EngineModelParallelStrategy", "load_from_checkpoint"]

T = TypeVar("T")
_SAVE_BY_THEMSELVES = {
    "ModelParallelStrategy": "Use EngineModelParallelStrategy, and give it the plugin's settings.",
    "FSDPStrategy": "For FSDP2 there is EngineModelParallelStrategy.",
    "DeepSpeedStrategy": "Leave it out.",
}

register_codecs(AttributeDict)


class EngineCheckpointIO(CheckpointIO):
    """For `plugins=` of a `Trainer` or `Fabric`. Keywords are keys of the `checkpoint` section.

    `in_flight` is how many saves of one step, such as the best and the last, are written at once. With an
    asynchronous engine each holds a copy of the state.
    """

    def __init__(self, *, in_flight: int = 2, **keys: Any) -> None:
        self._folders = LightningFolders(keys, in_flight, collective=False)
        _introduce_plugin()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _introduce_plugin()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise ConfigError("Give storage_options to EngineCheckpointIO, and not to save_checkpoint.")
        self._folders.save(storable(checkpoint), os.fspath(path), checkpoint.get("global_step"))

    def load_checkpoint(
        self,
        path: str | os.PathLike[str],
        map_location: MapLocation = None,
        weights_only: bool | None = None,
        **_: Any,
    ) -> dict[str, Any]:
        """`weights_only` is for Lightning's own files, which load as ever. Ours hold no pickle."""
        self.wait()
        config, options = self._folders.writers.config, self._folders.writers.options_for(os.fspath(path))
        source = source_for(os.fspath(path), options, config.timeout)
        if not source.is_ours:
            return TorchCheckpointIO().load_checkpoint(source.path, map_location or "cpu", weights_only)  # type: ignore[arg-type]
        loaded: dict[str, Any] = moved(_read(source.path, options, config), map_location)
        return loaded

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """It goes once the saves that are now in flight have committed."""
        self._folders.remove(os.fspath(path))

    def wait(self) -> None:
        """Block until every save so far is committed. Raises `SaveFailed` if one was not."""
        self._folders.wait()

    def teardown(self) -> None:
        self._folders.close()


def _introduce_plugin() -> None:
    """To `lightning`, and to `pytorch_lightning`, which has its own copy of every class.

    A plugin is told nothing of the strategy. So the setter through which a strategy takes it is the one place
    to notice a strategy that would bypass it, or would save through it and then fail to load the folder.
    """
    if twin := sys.modules.get("lightning_fabric.plugins"):
        twin.CheckpointIO.register(EngineCheckpointIO)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if strategies := sys.modules.get(f"{package}.strategies"):
            for name, advice in _SAVE_BY_THEMSELVES.items():
                getattr(strategies, name).checkpoint_io = _declining(
                    strategies.Strategy.checkpoint_io, advice
                )


def _declining(checkpoint_io: Any, advice: str) -> Any:
    def take(strategy: object, plugin: object) -> None:
        if isinstance(plugin, EngineCheckpointIO):
            warn(
                f"EngineCheckpointIO is not used: {type(strategy).__name__} saves by its own means. {advice}"
            )
            plugin = None  # Lightning's default takes its place.
        checkpoint_io.fset(strategy, plugin)

    return checkpoint_io.setter(take)


def load_from_checkpoint(
    cls: type[T],
    checkpoint_path: str | os.PathLike[str],
    map_location: MapLocation = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    follow_links: bool = False,
    **kwargs: Any,
) -> T:
    """`cls.load_from_checkpoint(...)`, for a module or a data module, from our folders as from files."""
    method = cls.load_from_checkpoint  # type: ignore[attr-defined]
    config = CheckpointConfig(follow_links=follow_links)
    source = source_for(os.fspath(checkpoint_path), storage_options, config.timeout)
    if not source.is_ours:
        loaded: T = method(source.path, map_location=map_location, **kwargs)
        return loaded
    checkpoint = _read(source.path, storage_options, config)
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


def _read(path: str, options: Mapping[str, Any] | None, config: CheckpointConfig) -> dict[str, Any]:
    threads, block_size = config.read_threads, config.read_block_size
    with open_checkpoint(
        path, options, read_threads=threads, read_block_size=block_size, follow_links=config.follow_links
    ) as checkpoint:
        return restored(checkpoint.read_objects(user_classes()))
