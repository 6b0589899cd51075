"""DeepSpeed's checkpoints, written by our engines. Each of its `.pt` files is a checkpoint folder.

DeepSpeed's own interface lets a save last only until the next optimizer step, and loses the last save of a
job. So `save_checkpoint` and `load_checkpoint` are wrapped too, and `latest` is written here.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from engines.errors import CheckpointError, ConfigError, SaveFailed, warn
from engines.hosts import deepspeed_tags as tags
from engines.hosts.extras import needs
from engines.hosts.map_location import MapLocation, moved
from engines.hosts.writer_pool import WriterPool
from engines.ranks.team import Exchange, team_of
from engines.reader.checkpoint import load
from engines.runtime import exit
from engines.saving.handle import SaveHandle
from engines.state.codecs import register_codec

with needs("deepspeed", "deepspeed"):
    from deepspeed.runtime.checkpoint_engine.checkpoint_engine import CheckpointEngine
    from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

__all__ = ["EngineCheckpointer", "attach"]
log = logging.getLogger("engines")


def _with_fields(cls: type[Any], fields: dict[str, Any]) -> Any:
    instance = object.__new__(cls)
    vars(instance).update(fields)
    return instance


register_codec(ZeroStageEnum, int, ZeroStageEnum, name="deepspeed.ZeroStageEnum")
for _cls in (LossScaler, DynamicLossScaler, fragment_address):
    register_codec(_cls, vars, functools.partial(_with_fields, _cls), name=f"deepspeed.{_cls.__name__}")


def attach(engine: Any, **keys: Any) -> EngineCheckpointer:
    """Set `engine.checkpoint_engine`, on every rank. Keywords are keys of the `checkpoint` section."""
    return EngineCheckpointer(engine, **keys)


class _Started(NamedTuple):
    files: list[str]
    done: bool


@dataclass
class _Save:
    """One call of `save_checkpoint`, on this rank."""

    staging: Path
    latest: str | None = None
    handles: dict[str, SaveHandle] = field(default_factory=dict)
    error: CheckpointError | None = None


class EngineCheckpointer(CheckpointEngine):  # type: ignore[misc]
    """What `attach` puts in `engine.checkpoint_engine`."""

    def __init__(self, engine: Any, **keys: Any) -> None:
        super().__init__()
        if type(engine.checkpoint_engine) is not TorchCheckpointEngine:
            raise ConfigError(
                f"This DeepSpeed engine writes through {type(engine.checkpoint_engine).__name__}, which has "
                "already chosen the writing ranks. Attach once, and take checkpoint.writer out of its config."
            )
        if engine.use_node_local_storage() or engine.zero_nvme_offload_optimizer():
            raise ConfigError(
                "With use_node_local_storage or NVMe offload a tag cannot be made to appear whole. "
                "Switch that off, or keep DeepSpeed's own checkpoint engine."
            )
        self._writers = WriterPool(keys)
        if self._writers.config.storage_options:
            raise ConfigError("DeepSpeed saves only to local paths. Leave storage_options out.")
        self.name, self._timeout = "zero-ckpt", self._writers.config.timeout
        self._engine, self._stock, self._team = engine, engine.checkpoint_engine, team_of(self._timeout)
        self._methods = engine.save_checkpoint, engine.load_checkpoint
        self._save: _Save | None = None
        self._publisher: threading.Thread | None = None
        self._failure: str | None = None
        self._last_failure: str | None = None
        """Under `on_failure: warn`, that of the last save. It is raised at the end."""
        engine.checkpoint_engine = self
        # With their signatures, which callers such as accelerate inspect.
        for own, method in zip((self._save_checkpoint, self._load_checkpoint), self._methods, strict=True):
            setattr(engine, method.__name__, functools.wraps(method)(functools.partial(own)))
        exit.at_exit(self._finish)

    def wait(self) -> None:
        """Block until the last save is in its tag's folder and in `latest`. Call it on every rank."""
        self._after_saves("wait()", lambda: None)

    def close(self) -> None:
        """Wait, give back the engines, and leave saving and loading to DeepSpeed again."""
        if self._engine.checkpoint_engine is self:
            try:
                self.wait()
            finally:
                self.cleanup()

    @contextlib.contextmanager
    def _together(self, purpose: str) -> Iterator[Exchange]:
        """An error on one rank is raised on all. Alone, it would leave the others in DeepSpeed's barriers."""
        with self._team.exchange(purpose, slow=True) as exchange, self._storage_errors(purpose):
            yield exchange

    @contextlib.contextmanager
    def _storage_errors(self, purpose: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SaveFailed(
                f"{purpose} failed: {error}.", self._team.rank, error.filename, error.errno
            ) from error

    def _after_saves(self, purpose: str, then: Callable[[], str | None]) -> str:
        """Run `then` on rank 0. A failed rank's own error goes before rank 0's, which knows no cause."""

        def decide(failures: list[str]) -> str:
            if failures[0]:
                raise SaveFailed(failures[0])
            with self._storage_errors(purpose):
                return then() or ""

        with self._together(purpose) as exchange:
            return exchange.agree(self._await_own() or "", decide, str)

    def _save_checkpoint(self, save_dir: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._start_save(save_dir, *args, **kwargs)
        except SaveFailed as error:
            if error.errno is None or not self._goes_on_after(str(error)):
                raise
            return False

    def _goes_on_after(self, failure: str) -> bool:
        if self._writers.config.on_failure == "raise":
            return False
        log.error("%s", failure)
        self._last_failure = failure
        return True

    def _start_save(self, save_dir: Any, *args: Any, **kwargs: Any) -> Any:
        if not save_dir or "://" in os.fspath(save_dir):
            raise ConfigError("DeepSpeed saves only to a local path. Give one as save_dir.")

        def begin() -> str:
            tags.recover(save_dir, self._timeout, clear=True)
            return secrets.token_hex(4)

        name = self._after_saves("save_checkpoint()", begin)
        self._last_failure = None
        save = self._save = _Save(tags.new_staging(save_dir, name))
        try:
            result = self._methods[0](save_dir, *args, **kwargs)
        finally:
            self._save = None

        def seal(ranks: list[_Started]) -> bool:
            with self._storage_errors("save_checkpoint()"):
                tags.write_plan(save.staging, [file for rank in ranks for file in rank.files], save.latest)
            self._publisher = threading.Thread(
                target=self._publish, args=[save.staging], name="zero-ckpt-publish", daemon=True
            )
            self._publisher.start()
            return all(rank.done for rank in ranks)

        with self._together("save_checkpoint()") as exchange:
            if save.error is not None:
                raise save.error
            started = _Started(list(save.handles), all(handle.done() for handle in save.handles.values()))
            done = exchange.agree(started, seal, bool)
        if done:
            self.wait()
        return result

    def _load_checkpoint(self, load_dir: Any, *args: Any, **kwargs: Any) -> Any:
        def recover() -> None:
            try:
                tags.recover(load_dir, self._timeout, clear=False)
            except OSError as error:
                if any(Path(load_dir).glob(tags.HALF_MOVED)):
                    raise
                message = f"{load_dir} may hold a newer checkpoint, which cannot be put in place: {error}."
                warn(message)

        self._after_saves("load_checkpoint()", recover)
        return self._methods[1](load_dir, *args, **kwargs)

    def _publish(self, staging: Path) -> None:
        try:
            tags.publish(staging, self._timeout)
        except SaveFailed as error:
            self._failure = str(error)
        except Exception as cause:
            self._failure = f"The files in {staging} could not be moved to their tag: {cause}"

    def _await_own(self) -> str | None:
        """Raises this rank's failure, and returns that of the publishing."""
        if self._publisher is not None:
            self._publisher.join()
        failure, self._failure, self._publisher = self._failure, None, None
        self._writers.wait()
        return None if failure and self._goes_on_after(failure) else failure

    def _finish(self, final: bool = True) -> None:
        """Without the other ranks, which may have gone."""
        if failure := self._await_own() or self._last_failure:
            self._last_failure = None
            raise SaveFailed(failure)

    # What follows is DeepSpeed's interface.

    def create(self, info: Any) -> None:
        if self._save is not None:
            self._save.latest = info.tag if info.save_latest else None
        elif info.save_latest:
            raise ConfigError("Call save_checkpoint on the engine that was attached, not through its class.")

    def save(self, state_dict: Any, path: str) -> None:
        save = self._save
        if save is None:  # From save_16bit_model, whose file is for other libraries to read.
            self._stock.save(state_dict, path)
            return
        file, writer = os.path.relpath(path, save.staging.parent), int(path.endswith("optim_states.pt"))
        try:
            save.handles[file] = self._writers.save(state_dict, str(save.staging / Path(file).name), writer)
        except CheckpointError as error:
            save.error = save.error or error

    def load(self, path: str, map_location: MapLocation = None) -> Any:
        if not os.path.isdir(path):
            return self._stock.load(path, map_location)
        config = self._writers.config
        state = load(
            path,
            read_threads=config.read_threads,
            read_block_size=config.read_block_size,
            follow_links=config.follow_links,
        )
        return moved(state, map_location)

    def commit(self, info: Any) -> bool:
        return True

    def is_decoupled(self) -> bool:
        """With this and no commit info, DeepSpeed neither waits for a save nor writes `latest`."""
        return True

    def preserves_storage_sharing(self) -> bool:
        return False

    def cleanup(self) -> None:
        """Called by `engine.destroy()`."""
        if self._engine.checkpoint_engine is not self:
            return
        self._engine.checkpoint_engine = self._stock
        del self._engine.save_checkpoint, self._engine.load_checkpoint
        exit.not_at_exit(self._finish)
        try:
            self._finish()
        finally:
            self._writers.close()
