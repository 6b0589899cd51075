"""`save_pretrained` from a running job.

The ranks save the model through their engine into a scratch folder, and a thread on rank 0 exports that. The
thread may outlive the process group, so the other ranks learn how it ended from a file in the folder.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple, cast

from torch import nn

from engines.catalog.liveness import Identity
from engines.checkpointer.folders import FolderWriter
from engines.config import CheckpointConfig
from engines.convert.containers.files import local_path
from engines.convert.exporting import checked_options, export
from engines.convert.formats import peft
from engines.convert.formats.huggingface_models import skeleton_of
from engines.convert.formats.interface import ExportOptions as Options
from engines.convert.publish import check_kind, claimed, scratch_beside
from engines.errors import ConfigError, SaveFailed
from engines.ranks.status import SaveStatus
from engines.ranks.team import Team, team_of
from engines.ranks.watchdog import Watchdog
from engines.registry import load_engine
from engines.runtime import exit
from engines.runtime.control import Control, Failure
from engines.runtime.outcome import Outcome
from engines.runtime.waiting import polls
from engines.saving.handle import SaveHandle
from engines.state import modules
from engines.state.model_configs import model_configs
from engines.state.parameter_index import ParameterIndex
from engines.state.protocol import SaveContext
from engines.state.sharded import Sharded, Spread
from engines.state.wrappers import plain_key, unwrap
from engines.storage.resolve import resolve

_PATIENCE_SECONDS = 10.0
_SILENT = Failure(0, "rank 0 has died, or has made no progress within checkpoint.timeout")
_SETTINGS = ("writer", "fallback", "snapshot", "timeout", "data_parallel")
_OPTIONS = ("dtype", "max_shard_size", "prefix", "config", "keys", "tokenizer")
_exports: list[Outcome] = []
os.register_at_fork(after_in_child=_exports.clear)


def save_pretrained(
    checkpoint: CheckpointConfig, model: Any, folder: str | os.PathLike[str], /, **options: Any
) -> ExportHandle:
    """Write a Hugging Face folder, or a PEFT model's adapters, through the configured engine. Collective.

    With an asynchronous engine this returns once the weights are safe, and the rest is done before the
    process exits. It takes `dtype`, `max_shard_size`, `prefix`, `config`, `keys` and `tokenizer`, as
    `export_checkpoint` does.
    """
    team, weights = team_of(checkpoint.timeout), _Weights(model)
    out = Path(os.path.abspath(local_path(folder, "The folder")))
    with contextlib.ExitStack() as cleanup:

        def make_scratch(_: object) -> _Scratch:
            check_kind(out, folder=True)
            path = scratch_beside(out)
            try:
                cleanup.enter_context(claimed(path))
            except OSError as error:
                raise SaveFailed(f"Cannot write {out}: {error}.", 0, str(out), error.errno) from error
            return _Scratch(str(path), Identity.own())

        try:
            with team.exchange(f"save_pretrained({out.name})") as exchange:
                # One at a time, so that the last call's export is the one that stays.
                _await_exports()
                if unknown := sorted(options.keys() - set(_OPTIONS)):
                    raise ConfigError(f"save_pretrained takes {', '.join(_OPTIONS)}, and not {unknown[0]}.")
                checked = checked_options(weights.format, **options)
                if team.rank == 0:
                    weights.ask_transformers(checked)
                scratch = exchange.agree(None, make_scratch, _Scratch)
        finally:
            # A failure has now been raised on every rank.
            _exports[:] = [earlier for earlier in _exports if not earlier.ended.is_set()]
        # A folder of its own goes through no tier, where these weights would pass for the job's newest save.
        keys = {key: getattr(checkpoint, key) for key in _SETTINGS}
        writer = cleanup.enter_context(FolderWriter(collective=True, **keys))
        saving = writer.save({"model": weights}, Path(scratch.path, "weights"))
        run = _ExportRun(out, saving, checked, scratch=scratch, team=team, cleanup=cleanup.pop_all())
    handle = ExportHandle(str(out), saving, run.outcome)
    if not load_engine(writer.engine).asynchronous:
        handle.wait()
    return handle


def _await_exports(final: bool = False) -> None:
    """Raises a failure that nobody has been told of."""
    for outcome in tuple(_exports):
        outcome.block()
        outcome.raise_unreported()


class _Weights:
    """The part of a model that its folder holds, so that an adapter's base model is never copied."""

    def __init__(self, model: Any) -> None:
        self._model = unwrap(model) if isinstance(model, nn.Module) else model
        self.format = "peft" if isinstance(getattr(self._model, "peft_config", None), dict) else "hf"

    def ask_transformers(self, options: Options) -> None:
        """Now, and not beside training: while it builds a model, it changes torch's global settings."""
        if self.format == "hf" and isinstance(self._model, nn.Module):
            inner = self._model.module if hasattr(type(self._model), "checkpoint_state") else self._model
            skeleton_of(model_configs(cast(nn.Module, inner)) | options.notes)

    def checkpoint_state(self, context: SaveContext) -> Any:
        model: Any = self._model
        if hasattr(type(model), "checkpoint_state"):
            state = model.checkpoint_state(context)
        elif isinstance(model, nn.Module):
            context.notes.update(model_configs(model))
            state = modules.module_state(model, ParameterIndex({"model": model}))
        else:
            raise ConfigError(f"save_pretrained needs a module, not a {type(model).__name__}.")
        if self.format == "hf":
            return state
        # ZeRO remembers the weights that were trained and then frozen. With nothing to train, none is marked.
        frozen = {key: value.frozen for key, value in state.items() if isinstance(value, Sharded)}
        marked = any(frozen.values())
        weights = {plain_key(model, name): weight for name, weight in model.named_parameters()}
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


class _Scratch(NamedTuple):
    path: str
    owner: Identity


class _ExportRun:
    """Rank 0 exports. The other ranks follow that by files in the scratch folder, and say when they know."""

    def __init__(
        self,
        out: Path,
        saving: SaveHandle,
        options: Options,
        *,
        scratch: _Scratch,
        team: Team,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._out, self._saving, self._options, self._team = out, saving, options, team
        self._scratch, self._leader, self._cleanup = Path(scratch.path), scratch.owner, cleanup
        self._noted_at, self._control = time.monotonic(), Control()
        self.outcome = Outcome(f"Writing {out}")
        _exports.append(self.outcome)
        exit.at_exit(_await_exports)
        threading.Thread(target=self._run, name="zero-ckpt-export", daemon=True).start()

    def _run(self) -> None:
        error = None
        try:
            self._export()
        except SaveFailed as failure:
            error = failure
        except BaseException as cause:
            error = self._failed(str(cause))
            error.__cause__ = cause
        try:
            with contextlib.suppress(OSError):
                if self._team.rank:
                    (self._scratch / f"seen-{self._team.rank}").touch()
                else:
                    self._announce(error)
            self._cleanup.close()
        finally:
            self.outcome.end(error)

    def _failed(self, cause: str) -> SaveFailed:
        return SaveFailed(f"{self._out} was not written: {cause}", self._team.rank, str(self._out))

    def _export(self) -> None:
        self._saving.wait()
        if not self._saving.shared_by_all:
            self._cleanup.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            raise self._failed("its storage is not shared by all ranks. Choose a folder that is.")
        with Watchdog(
            self._control,
            SaveStatus(None, 1, ""),
            timeout=self._team.timeout,
            stalled=lambda: _SILENT,
            grace=_PATIENCE_SECONDS,
            on_stuck=lambda failure: self.outcome.end(self._failed(failure.cause)),
        ):
            if self._team.rank:
                self._follow()
            else:
                weights = resolve(self._scratch / "weights")
                export(weights, self._out, self._options, progress=self._note_progress)

    def _advance(self) -> None:
        if self._control.failure:
            raise self._failed(self._control.failure.cause)
        self._control.advance()

    def _note_progress(self, done: int, total: int) -> None:
        if done < total:  # The last report follows the rename.
            self._advance()
        if time.monotonic() - self._noted_at > min(1, self._team.timeout / 4):
            self._noted_at = time.monotonic()
            (self._scratch / "progress").write_text(str(done))

    def _announce(self, error: SaveFailed | None) -> None:
        # The name tells, since a full disk may take no contents.
        with contextlib.suppress(OSError):
            (self._scratch / "message").write_text(str(error or ""))
        (self._scratch / ("failed" if error else "exported")).touch()
        for waited in polls():
            seen = sum(name.startswith("seen-") for name in os.listdir(self._scratch))
            if seen == self._team.size - 1 or waited > _PATIENCE_SECONDS:
                return

    def _follow(self) -> None:
        progress = ""
        for _ in polls(0.001, 0.2):
            alive = self._leader.alive()
            try:
                names = os.listdir(self._scratch)
            except FileNotFoundError:
                return  # Rank 0 has ended and stopped waiting for this one. It reports a failure itself.
            if "failed" in names:
                raise SaveFailed(self._read("message") or "The export failed on rank 0.", 0)
            if "exported" in names:
                return
            if alive is False or self._control.failure:
                raise self._failed(_SILENT.cause)
            if (now := self._read("progress")) != progress:
                progress = now
                self._advance()

    def _read(self, name: str) -> str:
        try:
            return (self._scratch / name).read_text()
        except FileNotFoundError:
            return ""


class ExportHandle:
    """Tells, on every rank, when the folder of a `save_pretrained` is complete. It can also be awaited."""

    def __init__(self, path: str, saving: SaveHandle, outcome: Outcome) -> None:
        self.path, self._saving, self._outcome = path, saving, outcome

    def done(self) -> bool:
        """Whether the export has ended, well or badly. `wait()` tells which."""
        return self._outcome.ended.is_set()

    def wait(self, timeout: float | None = None) -> None:
        """Block until the folder is complete and durable. Raises `SaveFailed`, or `TimeoutError`."""
        self._outcome.wait(timeout)

    def wait_staged(self, timeout: float | None = None) -> None:
        """Block until the engine has its own copy of the weights."""
        self._saving.wait_staged(timeout)

    def __await__(self) -> Generator[Any, None, ExportHandle]:
        yield from self._outcome.__await__()
        return self
