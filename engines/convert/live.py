"""`save_pretrained` from a running job.

The ranks save the model through their engine into a scratch folder, and a thread on rank 0 exports that. The
thread may outlive the process group, so the other ranks learn how it ended from a file in the folder.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import shutil
import threading
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

from torch import nn

from engines.catalog.liveness import Identity, polls
from engines.config import CheckpointConfig
from engines.convert.containers.files import local_path
from engines.convert.errors import ConversionError
from engines.convert.exporting import checked_options, export
from engines.convert.formats import peft
from engines.convert.formats.interface import ExportOptions as Options
from engines.convert.publish import check_kind, claimed, scratch_beside
from engines.errors import ConfigError, SaveFailed
from engines.ranks.team import Team, team_of
from engines.runtime import exit
from engines.saving.handle import SaveHandle
from engines.saving.request import Request
from engines.saving.saver import Saver
from engines.state import modules
from engines.state.protocol import SaveContext
from engines.state.sharded import Sharded, Spread
from engines.state.survey import Survey
from engines.storage.resolve import resolve

log = logging.getLogger("engines")
_PATIENCE_SECONDS = 10.0
_SETTINGS = ("writer", "fallback", "snapshot", "timeout", "data_parallel")
_OPTIONS = ("dtype", "max_shard_size", "prefix", "config")
_unfinished: list[ExportHandle] = []
os.register_at_fork(after_in_child=_unfinished.clear)


def save_pretrained(
    checkpoint: CheckpointConfig, model: Any, folder: str | os.PathLike[str], /, **options: Any
) -> ExportHandle:
    """Write a Hugging Face folder, or a PEFT model's adapters, through the configured engine. Collective.

    With an asynchronous engine this returns once the weights are safe, and the rest is done before the
    process exits. It takes `dtype`, `max_shard_size`, `prefix` and `config`, as `export_checkpoint` does.
    """
    started = time.perf_counter()
    team, weights = team_of(), _Weights(model)
    checked: list[Options] = []
    out = Path(os.path.abspath(local_path(folder, "The folder")))
    with contextlib.ExitStack() as cleanup:

        def check() -> None:
            # One at a time, so that the last call's export is the one that stays.
            for earlier in tuple(_unfinished):
                earlier._settle()
            if unknown := sorted(options.keys() - set(_OPTIONS)):
                raise ConfigError(f"save_pretrained takes {', '.join(_OPTIONS)}, and not {unknown[0]}.")
            checked.append(checked_options(weights.format, **options))

        def claim(_: object) -> Any:
            check_kind(out, folder=True)
            scratch = scratch_beside(out)
            try:
                cleanup.enter_context(claimed(scratch))
            except OSError as error:
                raise SaveFailed(f"Cannot write {out}: {error}.", 0, str(out), error.errno) from error
            return str(scratch), Identity.own()

        try:
            scratch, leader = team.agree(f"save_pretrained({out.name})", checkpoint.timeout, check, claim)
        finally:
            # A failure has now been raised on every rank.
            for earlier in tuple(_unfinished):
                earlier._forget()
        # A folder of its own goes through no tier, where these weights would pass for the job's newest save.
        saver = Saver(
            CheckpointConfig(**{key: getattr(checkpoint, key) for key in _SETTINGS}), None, lambda: team
        )
        cleanup.callback(saver.close)
        saving = saver.save(Request({"model": weights}, started, folder=resolve(Path(scratch, "weights"))))
        outcome = _Outcome(Path(scratch), team, Identity(*leader), checkpoint.timeout)
        handle = ExportHandle(out, saving, checked[0], outcome, cleanup.pop_all())
    if not saver.choice.engine.asynchronous:
        handle.wait()
    return handle


class _Weights:
    """The part of a model that its folder holds, so that an adapter's base model is never copied."""

    def __init__(self, model: Any) -> None:
        self._model = modules.unwrap(model) if isinstance(model, nn.Module) else model
        self.format = "peft" if isinstance(getattr(self._model, "peft_config", None), dict) else "hf"

    def checkpoint_state(self, context: SaveContext) -> Any:
        model: Any = self._model
        if hasattr(type(model), "checkpoint_state"):
            state = model.checkpoint_state(context)
        elif isinstance(model, nn.Module):
            context.notes.update(modules.describe(model))
            state = modules.module_state(model, Survey({"model": model}))
        else:
            raise ConfigError(f"save_pretrained needs a module, not a {type(model).__name__}.")
        if self.format == "hf":
            return state
        # ZeRO remembers the weights that were trained and then frozen. With nothing to train, none is marked.
        frozen = {key: value.frozen for key, value in state.items() if isinstance(value, Sharded)}
        marked = any(frozen.values())
        weights = {modules.plain_key(model, name): weight for name, weight in model.named_parameters()}
        trained = [
            key
            for key, weight in weights.items()
            if weight.requires_grad or (marked and frozen.get(key) is False)
        ]
        # Not their names, since the notes are rank 0's and a pipeline's other stages have other weights.
        context.notes["only_trained"] = True
        trained += peft.resized_keys(state, context.notes) or []
        configs = context.notes["peft_config"].items()
        wanted = {key for name, config in configs for key in peft.file_keys(state, name, config, trained)}
        return Spread({key: value for key, value in state.items() if key in wanted})


class _Outcome:
    """How rank 0 tells the others that the export has ended, and learns that it may clear up."""

    def __init__(self, scratch: Path, team: Team, leader: Identity, timeout: float) -> None:
        self.scratch, self.rank, self._size = scratch, team.rank, team.size
        self._leader, self._timeout = leader, timeout
        self._noted_at = time.monotonic()

    def note_progress(self, done: int, total: int) -> None:
        if time.monotonic() - self._noted_at > min(1, self._timeout / 4):
            self._noted_at = time.monotonic()
            (self.scratch / "progress").write_text(str(done))

    def announce(self, error: SaveFailed | None) -> None:
        # The name tells, since a full disk may take no contents.
        with contextlib.suppress(OSError):
            (self.scratch / "message").write_text(str(error or ""))
        with contextlib.suppress(OSError):
            (self.scratch / ("failed" if error else "exported")).touch()
            for waited in polls():
                seen = sum(name.startswith("seen-") for name in os.listdir(self.scratch))
                if seen == self._size - 1 or waited > _PATIENCE_SECONDS:
                    return

    def learn(self) -> None:
        progress, moved_at = "", 0.0
        for waited in polls(0.001, 0.2):
            alive = self._leader.alive()
            try:
                names = os.listdir(self.scratch)
            except FileNotFoundError:
                return  # Rank 0 has ended and stopped waiting for this one. It reports a failure itself.
            if "failed" in names:
                raise SaveFailed(self._read("message") or "The export failed on rank 0.", 0)
            if "exported" in names:
                return
            if (now := self._read("progress")) != progress:
                progress, moved_at = now, waited
            if alive is False or waited - moved_at > self._timeout:
                raise ConversionError("rank 0 has died, or has made no progress within checkpoint.timeout")

    def leave(self) -> None:
        with contextlib.suppress(OSError):
            (self.scratch / f"seen-{self.rank}").touch()

    def _read(self, name: str) -> str:
        try:
            return (self.scratch / name).read_text()
        except FileNotFoundError:
            return ""


class ExportHandle:
    """Tells, on every rank, when the folder of a `save_pretrained` is complete. It can also be awaited."""

    def __init__(
        self,
        out: Path,
        saving: SaveHandle,
        options: Options,
        outcome: _Outcome,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.path = str(out)
        self._saving, self._options, self._outcome, self._cleanup = saving, options, outcome, cleanup
        self._error: SaveFailed | None = None
        self._reported = False
        self._ended = threading.Event()
        _unfinished.append(self)
        exit.at_exit(self._settle)
        threading.Thread(target=self._run, name="zero-ckpt-export", daemon=True).start()

    def done(self) -> bool:
        """Whether the export has ended, well or badly. `wait()` tells which."""
        return self._ended.is_set()

    def wait(self, timeout: float | None = None) -> None:
        """Block until the folder is complete and durable. Raises `SaveFailed`, or `TimeoutError`."""
        if not self._ended.wait(timeout):
            raise TimeoutError(f"{self.path} is still being written after {timeout:g} s.")
        if self._error is not None:
            self._reported = True
            raise self._error

    def wait_staged(self, timeout: float | None = None) -> None:
        """Block until the engine has its own copy of the weights."""
        self._saving.wait_staged(timeout)

    def __await__(self) -> Generator[Any, None, ExportHandle]:
        while not self.done():
            yield from asyncio.sleep(0.005).__await__()
        self.wait()
        return self

    def _settle(self, final: bool = False) -> None:
        """Wait, and raise a failure that nobody has been told of."""
        if not self._reported:
            self.wait()

    def _forget(self) -> None:
        if self.done():
            self._reported = True
            _unfinished.remove(self)
            exit.not_at_exit(self._settle)

    def _run(self) -> None:
        outcome = self._outcome
        try:
            self._finish()
        except SaveFailed as error:
            self._error = error
        except BaseException as cause:
            self._error = SaveFailed(f"{self.path} was not written: {cause}", outcome.rank, self.path)
            self._error.__cause__ = cause
        try:
            if self._error is not None:
                log.error("%s", self._error)
            outcome.leave() if outcome.rank else outcome.announce(self._error)
            self._cleanup.close()
        finally:
            self._ended.set()

    def _finish(self) -> None:
        outcome, weights = self._outcome, self._outcome.scratch / "weights"
        self._saving.wait()
        if self._saving._scattered:
            self._cleanup.callback(shutil.rmtree, outcome.scratch, ignore_errors=True)
            raise ConversionError("its storage is not shared by all ranks. Choose a folder that is.")
        if outcome.rank:
            outcome.learn()
        else:
            export(weights, Path(self.path), self._options, progress=outcome.note_progress)
