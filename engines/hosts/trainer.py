"""The Hugging Face Trainer's checkpoints, written by our engines. Each `checkpoint-N` is a checkpoint folder.

The Trainer has no interface for this, so the mixin replaces the private methods that save and load.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Collection, Mapping
from types import NoneType
from typing import TYPE_CHECKING, Any

from engines.catalog.entries import look_at
from engines.checkpointer.folders import FolderWriter, preparation_of
from engines.config import CheckpointConfig
from engines.errors import ConfigError, CorruptCheckpoint, warn
from engines.hosts.extras import NothingToResume, needs
from engines.hosts.numbered_folders import NumberedFolders
from engines.hosts.trainer_callbacks import SaveEvents, SignalWatch
from engines.hosts.writer_pool import checked_config
from engines.loading.recovery import settled
from engines.loading.trainer_runs import FOLDER_NAME, STATE_FILE
from engines.ranks.team import team_of
from engines.saving.handle import SaveHandle
from engines.state import tokenizers
from engines.state.rng import RngState
from engines.state.sharded import Spread
from engines.state.wrappers import unwrap
from engines.storage.location import Location
from engines.storage.resolve import resolve

with needs("transformers", "hf"):
    import transformers
    from transformers.trainer_callback import ExportableState
    from transformers.utils.import_utils import is_sagemaker_mp_enabled

__all__ = ["EngineTrainer", "EngineTrainerMixin"]

if TYPE_CHECKING:
    _Base: Any
else:
    _Base = object

_REPLACED = (
    "_save_checkpoint",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_scaler",
    "_load_rng_state",
    "_load_best_model",
    "_maybe_log_save_evaluate",
    "_finalize_training",
)
_FOLDERS = NumberedFolders(pattern=FOLDER_NAME, last_file=STATE_FILE, by_number=False)


class EngineTrainerMixin(_Base):  # type: ignore[misc]
    """List it before a Trainer class as a base. `checkpoint` holds keys of the `checkpoint` section."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(EngineTrainerMixin)]:
            raise ConfigError(f"{cls.__name__} must list EngineTrainerMixin before its Trainer class.")

    def __init__(self, *args: Any, checkpoint: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._engine_keys = dict(checkpoint or {})
        self._engine_config = checked_config(self._engine_keys)
        self._engine_numbered = dataclasses.replace(_FOLDERS, follow_links=self._engine_config.follow_links)
        self._engine_writer: FolderWriter | None = None
        self._engine_started: set[str] = set()
        """The paths saved to so far, which need not exist yet."""
        self._engine_damaged: set[str] = set()
        """The saves that loads have found damaged."""
        self._engine_source: str | None = None
        """The checkpoint of ours that is being resumed, until all of it is loaded."""
        trainer = super()
        if lacking := [name for name in _REPLACED if not hasattr(trainer, name)]:
            raise ConfigError(
                f"EngineTrainerMixin needs a Trainer class with {lacking[0]}, which that of transformers "
                f"5.15 to 5.27 has. This is transformers {transformers.__version__}."
            )
        super().__init__(*args, **kwargs)
        if refusal := _unsupported(self, self._engine_config):
            raise ConfigError(f"{type(self).__name__} {refusal}")
        self._engine_events = SaveEvents(self.callback_handler, self._engine_config)
        self._engine_signal = SignalWatch(self.callback_handler, self._engine_config.timeout)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`resume_from_checkpoint=True` takes the newest valid checkpoint. On return all have committed."""
        error = None
        try:
            *newer, oldest = self._sources(resume_from_checkpoint)
            for path in newer:
                try:
                    return self._train_from(path, args, kwargs)
                except CorruptCheckpoint as damage:
                    if self._engine_source is None:
                        raise
                    message = f"Skipping {path} for an older checkpoint. {damage}"
                    warn(message)
            return self._train_from(oldest, args, kwargs)
        except BaseException as leaving:
            error = leaving
            raise
        finally:
            writer, self._engine_writer = self._engine_writer, None
            self._engine_started.clear()
            self._engine_events.forget()
            if writer is not None:
                writer.__exit__(None, error, None)

    def wait_for_checkpoints(self) -> None:
        """Block until every save so far is committed, as in an `on_save` callback. Call it on every rank."""
        if self._engine_writer is not None:
            # No rank goes on before rank 0's `on_commit` is done, and a failure is raised on all.
            with team_of(self._engine_config.timeout).exchange("wait()"):
                self._engine_writer.wait()

    def _engine_folders(self) -> FolderWriter:
        if self._engine_writer is None:
            # The Trainer itself saves only the adapters of a PEFT model.
            defaults: dict[str, Any] = {"trainable_only": hasattr(unwrap(self.model), "peft_config")}
            self._engine_writer = FolderWriter(collective=True, **defaults | self._engine_keys)
        return self._engine_writer

    def _engine_load(self, state: dict[str, Any], path: str, optional: Collection[str] = ()) -> None:
        self.wait_for_checkpoints()
        try:
            self._engine_folders().load(state, path, optional=optional)
        except CorruptCheckpoint:
            if (entry := look_at(resolve(path))) is not None and entry.id is not None:
                self._engine_damaged.add(entry.id)
            raise

    def _sources(self, wanted: Any) -> list[str | None]:
        """Newest first."""
        if wanted is not True:
            return [os.fspath(wanted) if wanted else None]
        directory, timeout = self.args.output_dir, self._engine_config.timeout
        paths = team_of(timeout).on_rank_zero(
            "train()",
            lambda: [folder.path for folder in self._engine_numbered.whole(directory, timeout)],
            list[str],
        )
        if not paths:
            raise NothingToResume(f"No valid checkpoint found in output directory ({directory}).")
        return list(reversed(paths))

    def _train_from(self, path: str | None, args: Any, kwargs: Any) -> Any:
        self._engine_source = None
        if path is not None and self._is_ours(path):
            self._engine_source, state = path, {"trainer_state": ""}
            self._engine_load(state, path)
            # A writer that finished after its job was killed has left no such file.
            team_of(self._engine_config.timeout).on_rank_zero(
                "train()",
                lambda: _write_state(
                    resolve(path, follow_links=self._engine_config.follow_links), state["trainer_state"]
                ),
                NoneType,
            )
        return super().train(path, *args, **kwargs)

    def _is_ours(self, path: str) -> bool:
        def look() -> bool:
            entry = settled(resolve(path), self._engine_config.timeout)
            return entry is not None and entry.id is not None

        return team_of(self._engine_config.timeout).on_rank_zero("a load", look, bool)

    def _training_state(self) -> dict[str, Any]:
        optimizer = self.optimizer
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        state = {"optimizer": optimizer, "scheduler": self.lr_scheduler, "scaler": self.accelerator.scaler}
        return {key: value for key, value in state.items() if value is not None}

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._engine_events.deliver(wait=True)  # This save may rotate the last one away.
        self._engine_source, progress = None, self.state
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        directory = self._get_output_dir(trial=trial)
        path = os.path.join(directory, f"checkpoint-{progress.global_step}")
        if progress.best_global_step:
            best = os.path.join(directory, f"checkpoint-{progress.best_global_step}")
            if best == path or best in self._engine_started or os.path.isdir(best):
                progress.best_model_checkpoint = best
        self._note_callbacks()
        text = json.dumps(dataclasses.asdict(progress), indent=2, sort_keys=True) + "\n"
        state = Spread(model=self.model)
        # The Trainer too saves rank 0's. The others' differ, if only in `is_world_process_zero`.
        if self.is_world_process_zero():
            state["trainer_state"] = text
        # As the Trainer chooses it.
        tokenizer = self.processing_class
        tokenizer = getattr(self.data_collator, "tokenizer", None) if tokenizer is None else tokenizer
        if tokenizers.is_tokenizer(tokenizer):
            state[tokenizers.KEY] = tokenizer
        elif tokenizer is not None:
            warn(f"The checkpoint leaves out {type(tokenizer).__name__}, which is no tokenizer or processor.")
        if not self.args.save_only_model:
            state |= self._training_state() | {"rng": RngState()}
        limit, protected = self.args.save_total_limit, [path, progress.best_model_checkpoint or path]

        def committed(handle: SaveHandle) -> None:
            _write_state(resolve(handle.path), text)
            self._engine_numbered.rotate(os.path.dirname(handle.path), limit, protected, self._engine_damaged)

        handle = self._engine_folders().save(state, path, metrics=_metrics(progress), on_commit=committed)
        self._engine_started.add(path)
        self._engine_events.started(handle)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """The Trainer calls this on every rank after each step, and after each epoch."""
        self._engine_events.deliver(wait=False)
        if self.args.save_strategy != "no":
            state = {"model": self.model}
            if not self.args.save_only_model:
                state |= self._training_state() | {"rng": RngState()}
            preparation_of(self._engine_folders()).show(state)
        if self._engine_signal.asks_for_save():
            self.control.should_save, self.control.should_training_stop = False, True
            self._save_checkpoint(self.model, None)
        return super()._maybe_log_save_evaluate(*args, **kwargs)

    def _note_callbacks(self) -> None:
        states: dict[str, list[Any]] = {}
        for callback in [*self.callback_handler.callbacks, self.control]:
            if isinstance(callback, ExportableState):
                states.setdefault(type(callback).__name__, []).append(callback.state())
        self.state.stateful_callbacks.update({name: s if s[1:] else s[0] for name, s in states.items()})

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if resume_from_checkpoint == self._engine_source:
            return  # The weights come with the optimizer, whose state goes by their names.
        if self._is_ours(resume_from_checkpoint):
            self._engine_load({"model": self.model if model is None else model}, resume_from_checkpoint)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or checkpoint != self._engine_source:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        state = self._training_state()
        self._engine_load(state | {"model": self.model}, checkpoint, optional=tuple(state))

    def _load_scaler(self, checkpoint: str | None) -> None:
        if checkpoint != self._engine_source:
            super()._load_scaler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is None or checkpoint != self._engine_source:
            super()._load_rng_state(checkpoint)
            return
        self._engine_load({"rng": RngState()}, checkpoint, optional=["rng"])

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """What follows loads the best checkpoint, and may delete the last."""
        self._engine_source = None
        self.wait_for_checkpoints()
        self._engine_events.deliver(wait=True)
        return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        if self._is_ours(self.state.best_model_checkpoint):
            self._engine_load({"model": self.model}, self.state.best_model_checkpoint)
        else:
            super()._load_best_model()


class EngineTrainer(EngineTrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with the further argument `checkpoint={"writer": ...}`."""


def _write_state(folder: Location, text: str) -> None:
    """The checkpoint holds the Trainer's state. The file is a copy, for the Trainer and other tools."""
    data = text.encode()
    with contextlib.suppress(FileNotFoundError):
        if folder.read(STATE_FILE, len(data) + 1) == data:
            return
    folder.write(STATE_FILE, data)


def _metrics(progress: Any) -> dict[str, float]:
    """Those logged at this very step, for `zero-ckpt ls`."""
    return {
        name: value
        for logged in progress.log_history[-10:]
        if logged.get("step") == progress.global_step
        for name, value in logged.items()
        if isinstance(value, float) and not name.endswith(("_runtime", "_per_second"))
    }


def _unsupported(trainer: Any, config: CheckpointConfig) -> str | None:
    args = trainer.args
    if trainer.is_deepspeed_enabled:
        return "cannot save DeepSpeed's partitioned state. Train with DDP or FSDP2, or use the plain Trainer."
    if trainer.is_fsdp_enabled and getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", 1) != 2:
        return "cannot save FSDP1's flat parameters. Use FSDP2."
    if args.device.type == "xla" or is_sagemaker_mp_enabled():
        return "does not support XLA or SageMaker model parallelism. Use the plain Trainer."
    if args.save_on_each_node:
        return "needs an output_dir that all nodes share. Switch save_on_each_node off."
    if args.push_to_hub and args.hub_strategy != "end":
        return 'has no Hub files to push during training. Set hub_strategy="end".'
    if config.storage_options:
        return "writes to output_dir, which is a local path. Leave storage_options out."
    return None
