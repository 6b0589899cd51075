"""The engines, which last from one call to the next, and the save that is in flight."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from engines.checkpointer.folders import FolderWriter
from engines.config import CheckpointConfig
from engines.errors import CheckpointError, ConfigError
from engines.hosts.dcp.failures import for_dcp
from engines.hosts.writer_pool import WriterPool
from engines.runtime import exit
from engines.runtime.workers import Workers

# Each may hold a copy of the state, and some programs make a new process group for every save.
_MOST_WRITERS = 4


class Result(Future[Any]):
    """A failure that nobody has asked for by the exit sets the exit status."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = False
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()


class Writers:
    def __init__(self) -> None:
        self.keys: dict[str, Any] = {}
        self.config = CheckpointConfig()
        self.turn = threading.RLock()
        self._writers: dict[tuple[dist.ProcessGroup | None, Hashable], FolderWriter] = {}
        self._thread: Workers | None = None
        self._last: Result | None = None
        self._failed: list[tuple[Result, BaseException]] = []

    def writer(
        self,
        group: dist.ProcessGroup | None,
        *,
        no_dist: bool,
        engine: str,
        options: dict[str, Any],
        zstd: bool = False,
    ) -> FolderWriter:
        """Once the save in flight has ended. `engine` serves unless another has been configured."""
        self.wait()
        alone = no_dist or not (dist.is_available() and dist.is_initialized())
        keys = {"writer": engine, **self.keys, "storage_options": options}
        if zstd:
            keys["compression"] = "zstd"
        key = (None if alone else group or dist.group.WORLD, repr(keys))
        writer = self._writers.pop(key, None)
        for other in list(self._writers):
            if len(self._writers) >= _MOST_WRITERS or _is_destroyed(other[0]):
                self._writers.pop(other).close()
        self._writers[key] = writer or FolderWriter(
            collective=not alone, process_group=None if alone else group, **keys
        )
        return self._writers[key]

    def follow(self, result: Result, outcome: Callable[[], object]) -> None:
        """Give `result` what `outcome` returns or raises, from a thread of ours."""

        def settle() -> None:
            try:
                value = outcome()
            except BaseException as error:
                self.fail(result, error)
            else:
                result.set_result(value)

        self._thread = self._thread or Workers(1, "dcp")
        self._last = result
        exit.at_exit(self._at_exit)
        self._thread.submit(settle)

    def fail(self, result: Result, error: BaseException) -> None:
        self._failed = [*(failed for failed in self._failed if not failed[0].seen), (result, error)]
        exit.at_exit(self._at_exit)
        result.set_exception(for_dcp(error) if isinstance(error, CheckpointError) else error)

    def wait(self) -> None:
        if self._last is not None:
            concurrent.futures.wait([self._last])

    def close(self) -> None:
        self.wait()
        writers, self._writers = self._writers, {}
        with contextlib.ExitStack() as stack:
            for writer in writers.values():
                stack.callback(writer.close)

    def raise_unseen(self) -> None:
        failed, self._failed = self._failed, []
        for result, error in failed:
            if not result.seen:
                raise error

    def _at_exit(self, final: bool) -> None:
        self.wait()
        if final:
            self.raise_unseen()


def _is_destroyed(group: dist.ProcessGroup | None) -> bool:
    try:
        return group is not None and not dist.get_backend(group)
    except ValueError:
        return True


@functools.cache
def writers() -> Writers:
    return Writers()


def _start_afresh() -> None:
    """A forked process keeps the settings, and none of its parent's engines."""
    parent = writers()
    writers.cache_clear()
    writers().keys, writers().config = parent.keys, parent.config


os.register_at_fork(after_in_child=_start_afresh)


def configure(**keys: Any) -> None:
    """Set keys of the `checkpoint` section for all later calls, in place of those set before.

    Every rank must set the same. A save in flight ends first.
    """
    config, own = WriterPool(keys).config, writers()
    if config.on_failure != "raise":
        raise ConfigError(
            "on_failure has no meaning here: save() raises, and async_save's future has the error."
        )
    with own.turn:
        own.close()
        own.keys, own.config = keys, config


def close() -> None:
    """Finish the save in flight, and give back the engines' memory and processes. The exit does this too.

    Raises a failure that no future has been asked for. A later call starts an engine again.
    """
    own = writers()
    with own.turn:
        own.close()
        own.raise_unseen()
