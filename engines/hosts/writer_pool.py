"""Saving state dicts for a host that makes several saves in a row.

An engine has one arena, so its second save waits for its first to commit. So a pool has several.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any

from engines.catalog.leftovers import unfinished_saves
from engines.checkpointer.folders import FolderWriter
from engines.config import CheckpointConfig, load_config
from engines.errors import ConfigError, SaveFailed
from engines.format.documents import MAX_DEPTH
from engines.loading.loader import LoadResult
from engines.ranks.team import team_finder
from engines.runtime.waiting import polls
from engines.saving.handle import SaveHandle
from engines.state.codecs import codec_for, is_stateful
from engines.state.paths import child_name
from engines.state.values import live_kind
from engines.storage.location import Location
from engines.storage.resolve import resolve


def checked_config(keys: Mapping[str, Any]) -> CheckpointConfig:
    """A mistake should show when the host is set up, and not at its first save, hours later."""
    load_config(checkpoint=keys)  # `FolderWriter` has arguments that are no keys of the section.
    with FolderWriter(**keys) as writer:
        return writer.config


def wait_for(handle: SaveHandle, config: CheckpointConfig) -> bool:
    """Whether the save committed. Its failure is raised unless `on_failure` says otherwise."""
    try:
        handle.wait()
    except SaveFailed:
        if config.on_failure == "raise":
            raise
        return False
    return True


class WriterPool:
    """Engines start at their first save and last until `close`, after which they may start again.

    With `collective`, all ranks make the same calls and each writes its share. `rebuilds` says that the
    host's loads make dataclasses and the like again. Otherwise those are refused.
    """

    def __init__(self, keys: Mapping[str, Any], *, collective: bool = False, rebuilds: bool = False) -> None:
        self.config, self._keys = checked_config(keys), dict(keys)
        if self.config.snapshot == "lazy" or self.config.trainable_only:
            raise ConfigError(
                "snapshot: lazy and trainable_only need the live model and optimizer, and this host hands "
                "over only their state dicts. Leave them out."
            )
        self._collective, self._rebuilds = collective, rebuilds
        self.team = team_finder(self.config.timeout, collective=collective, group=None)
        self._writers: dict[Hashable, FolderWriter] = {}
        self._saving: dict[str, SaveHandle] = {}

    def options_for(self, path: str) -> dict[str, Any]:
        """A host whose checkpoints go to a URL still keeps scratch ones on disk."""
        return self.config.storage_options if "://" in path.removeprefix("file://") else {}

    def locate(self, path: str) -> Location:
        config = self.config
        return resolve(path, self.options_for(path), follow_links=config.follow_links, timeout=config.timeout)

    def save(
        self, state: Any, path: str, which: int, on_commit: Callable[[SaveHandle], object] | None = None
    ) -> SaveHandle:
        """Once this returns, other processes can see that the save is in flight, and wait for it."""
        folder = self.locate(path)
        with self.team().exchange("save()"):
            _refuse_objects(state, "", 0, self._rebuilds)
            for earlier, handle in tuple(self._saving.items()):
                # Two writers must not write one folder at once, and an idle writer's failure must be raised.
                if earlier == folder.path() or handle.done():
                    wait_for(self._saving.pop(earlier), self.config)
        handle = self._saving[folder.path()] = self._writer(which, path).save(
            state, path, on_commit=on_commit
        )
        for _ in polls(0.0005):
            with contextlib.suppress(OSError):  # The save will fail too, and say why.
                if any(unfinished_saves(folder).values()):
                    break
            if handle.done():
                break
        return handle

    def load(self, state: MutableMapping[Any, Any], path: str, *, strict: bool) -> LoadResult:
        return self._writer(0, path).load(state, path, strict=strict)

    def _writer(self, which: int, path: str) -> FolderWriter:
        options = self.options_for(path)
        if (key := (which, bool(options))) not in self._writers:
            keys: dict[str, Any] = self._keys | {"storage_options": options}
            self._writers[key] = FolderWriter(collective=self._collective, **keys)
        return self._writers[key]

    def wait(self) -> None:
        self._end(FolderWriter.wait)

    def close(self) -> None:
        try:
            self._end(FolderWriter.close)
        finally:
            self._writers.clear()

    def _end(self, how: Callable[[FolderWriter], None]) -> None:
        self._saving.clear()
        with contextlib.ExitStack() as stack:  # Every writer, also if one raises.
            for writer in self._writers.values():
                stack.callback(how, writer)


def _refuse_objects(value: Any, name: str, depth: int, rebuilds: bool) -> None:
    """The core would store such an object's state, and the host would get that back in its place."""
    whole = not rebuilds and live_kind(value) is not None
    if isinstance(value, dict | list | tuple) and not whole:
        items = value.items() if isinstance(value, dict) else ((str(i), v) for i, v in enumerate(value))
        for key, item in items if depth < MAX_DEPTH else ():
            _refuse_objects(item, child_name(name, key), depth + 1, rebuilds)
    elif whole or (is_stateful(value) and codec_for(value) is None):
        kind = type(value).__qualname__
        raise SaveFailed(
            f"{name} cannot be saved: only pickle could bring back a whole {kind}. Save its state_dict(), "
            "leave it out, as with save_hyperparameters(ignore=...), or call engines.register_codec for it."
        )
