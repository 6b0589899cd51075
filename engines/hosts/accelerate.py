"""accelerate's `save_state` and `load_state`, through our engines. Each state is a checkpoint folder."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

from torch import nn

from engines.catalog.entries import look_at
from engines.catalog.leftovers import sweep_folder
from engines.checkpointer.folders import FolderWriter, preparation_of
from engines.convert.formats.accelerate import RANK_0_FILE, has_file_of, own_files, saved_processes
from engines.convert.formats.saved_dicts import numbered_key
from engines.errors import CheckpointError, ConfigError, CorruptCheckpoint, StateMismatch, warn
from engines.hosts import accelerate_schedules as schedules
from engines.hosts.accelerate_loaders import LoaderState
from engines.hosts.extras import NothingToResume, needs
from engines.hosts.numbered_folders import NumberedFolders
from engines.hosts.writer_pool import checked_config
from engines.loading.recovery import settled
from engines.ranks.team import Team, team_of
from engines.saving.handle import SaveHandle
from engines.state.rng import RngState
from engines.state.sharded import Spread
from engines.state.wrappers import plain_key
from engines.storage.resolve import resolve

with needs("accelerate", "hf"):
    import accelerate
    from accelerate.optimizer import AcceleratedOptimizer

__all__ = ["EngineAccelerator"]

_FOLDERS = NumberedFolders(pattern=re.compile(r"checkpoint_([0-9]+)"), last_file=RANK_0_FILE, by_number=True)
_SOURCE = "load_state()"


class _Registered(NamedTuple):
    """What an `Accelerator` keeps under private names: each of these, after an underscore."""

    models: list[nn.Module]
    optimizers: list[Any]
    schedulers: list[Any]
    dataloaders: list[Any]
    custom_objects: list[Any]
    save_model_state_pre_hook: dict[int, Any]
    load_model_state_pre_hook: dict[int, Any]

    @classmethod
    def of(cls, accelerator: object) -> _Registered:
        try:
            return cls(*(getattr(accelerator, f"_{name}") for name in cls._fields))
        except AttributeError as error:
            raise ConfigError(
                f"EngineAccelerator needs an Accelerator with {error.name}, as in accelerate 1.16. "
                f"This is accelerate {accelerate.__version__}."
            ) from None


class EngineAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator`, with the further argument `checkpoint={"writer": ...}`.

    `checkpoint` holds keys of the `checkpoint` section.
    """

    def __init__(self, *args: Any, checkpoint: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._engine_keys = dict(checkpoint or {})
        self._engine_config = checked_config(self._engine_keys)
        self._engine_numbered = dataclasses.replace(_FOLDERS, follow_links=self._engine_config.follow_links)
        self._engine_writer: FolderWriter | None = None
        self._engine_saves: dict[str, SaveHandle] = {}
        """Those in flight, by path. Their folders may be empty still."""
        self._engine_damaged: set[str] = set()
        """The saves that loads have found damaged."""
        super().__init__(*args, **kwargs)
        _Registered.of(self)
        if refusal := _unsupported(self, self._engine_config.storage_options):
            raise ConfigError(f"{type(self).__name__} {refusal}")

    def __getstate__(self) -> dict[str, Any]:
        """Closures that are sent to worker processes often hold the accelerator."""
        return vars(self) | {"_engine_writer": None, "_engine_saves": {}}

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """As accelerate's. Once an optimizer has stepped, an asynchronous engine gets ready to save."""
        prepared = super().prepare(*args, **kwargs)
        registered = _Registered.of(self)
        if registered.optimizers and self._engine_config.auto_prepare:
            state = _numbered("model", registered.models)
            state |= _numbered("optimizer", list(map(_unwrapped, registered.optimizers))) | {
                "rng": RngState()
            }
            preparation_of(self._engine_folders()).expect(state)
        return prepared

    def save_state(
        self, output_dir: str | os.PathLike[str] | None = None, safe_serialization: bool = True, **kwargs: Any
    ) -> Path:
        """Call it on every process. Nothing is pickled, so `safe_serialization` has no choice to make."""
        if kwargs:
            raise ConfigError(f"save_state has no use for {', '.join(kwargs)}, which only DeepSpeed takes.")
        project, team = self.project_configuration, self._engine_team()
        automatic, limit = project.automatic_checkpoint_naming, project.total_limit
        if automatic:
            output_dir = os.path.join(self._engine_directory(), f"checkpoint_{self.save_iteration}")
        elif output_dir is None:
            raise _BadArgument("save_state needs an output_dir, since automatic_checkpoint_naming is off.")
        path, stale = _local(output_dir), dict[Path, int]()
        self._engine_saves = {at: save for at, save in self._engine_saves.items() if not save.done()}

        def check_folder() -> None:
            taken = path in self._engine_saves or os.path.exists(os.path.join(path, RANK_0_FILE))
            if automatic and (taken or self._engine_format(path) == "ours"):
                raise _BadArgument(
                    f"Checkpoint directory {output_dir} already exists. Resume with load_state(), or set "
                    "project_configuration.iteration to a number that is free."
                )
            stale.update((file, file.stat().st_mtime_ns) for file in own_files(Path(path)))

        def committed(handle: SaveHandle) -> None:
            _remove_unchanged(stale)
            if automatic:
                kept = None if limit is None else max(limit, 1)
                self._engine_numbered.rotate(os.path.dirname(path), kept, [path], self._engine_damaged)

        team.on_rank_zero("save_state()", check_folder, NoneType)
        with contextlib.suppress(OSError):  # The save will fail too, and say why.
            os.makedirs(path, exist_ok=True)
        state = _numbered("model", self._engine_models_to_save(os.fspath(output_dir)))
        state |= self._engine_training_state() | {"accelerator": self._engine_progress()}
        self._engine_saves[path] = self._engine_folders().save(state, path, on_commit=committed)
        project.iteration += 1
        return Path(output_dir)

    def load_state(
        self,
        input_dir: str | os.PathLike[str] | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Call it on every process. Without `input_dir` it takes the newest checkpoint that is valid."""
        self.wait_for_checkpoints()
        automatic = self.project_configuration.automatic_checkpoint_naming
        if input_dir is not None:
            paths = [_local(os.path.expanduser(input_dir))]
        elif automatic:
            paths = self._engine_team().on_rank_zero(_SOURCE, self._engine_whole_folders, list[str])
        else:
            raise _BadArgument("load_state needs an input_dir, since automatic_checkpoint_naming is off.")
        for path in reversed(paths):
            try:
                self._engine_load(path, load_kwargs, kwargs)
                break
            except CorruptCheckpoint as damage:
                if (entry := look_at(resolve(path))) is not None and entry.id is not None:
                    self._engine_damaged.add(entry.id)
                if path == paths[0]:
                    raise
                warn(f"Skipping {path} for an older checkpoint. {damage}")
        ours = automatic and os.path.dirname(paths[-1]) == self._engine_directory()
        if ours and (number := _FOLDERS.number(paths[-1])) is not None:
            # Otherwise a restarted job's first save would be to checkpoint_0 again.
            self.project_configuration.iteration = max(self.save_iteration, number + 1)

    def wait_for_checkpoints(self) -> None:
        """Block until every save so far is committed. Call it on every process."""
        if self._engine_writer is not None:
            # No rank goes on before rank 0's `on_commit` is done, and a failure is raised on all.
            with self._engine_team().exchange("wait()"):
                self._engine_writer.wait()

    def end_training(self) -> None:
        """All saves have committed when this returns."""
        writer, self._engine_writer = self._engine_writer, None
        try:
            if writer is not None:
                writer.close()
        finally:
            super().end_training()

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """The rest of a pass counts as that pass, so that the loader's next one is shuffled as the next."""
        rest = super().skip_first_batches(dataloader, num_batches)
        with contextlib.suppress(TypeError):  # It has no length.
            if num_batches >= len(dataloader):
                return rest  # A save at a pass's last batch has counted that pass already.
        if hasattr(rest, "iteration"):
            rest.skips_batches_of, rest.iteration = dataloader, dataloader.iteration
            dataloader.iteration += 1
        return rest

    def _engine_team(self) -> Team:
        return team_of(self._engine_config.timeout)

    def _engine_folders(self) -> FolderWriter:
        self._engine_writer = self._engine_writer or FolderWriter(collective=True, **self._engine_keys)
        return self._engine_writer

    def _engine_directory(self) -> str:
        if self.project_dir is None:
            raise _BadArgument("automatic_checkpoint_naming needs a project_dir.")
        return _local(os.path.join(self.project_dir, "checkpoints"))

    def _engine_whole_folders(self) -> list[str]:
        directory = self._engine_directory()
        if not (folders := self._engine_numbered.whole(directory, self._engine_config.timeout)):
            raise NothingToResume(f"There is no checkpoint in {directory}.")
        return [folder.path for folder in folders]

    def _engine_format(self, path: str) -> str | None:
        """Whose checkpoint the folder holds, once any save to it has ended."""
        entry = settled(resolve(path), self._engine_config.timeout)
        if entry is not None and entry.id is not None:
            return "ours"
        # accelerate also loads a folder from which the random states, or all but the model, were left out.
        needed = ("model", "optimizer") if _Registered.of(self).optimizers else ("model",)
        folder = Path(path)
        return "accelerate" if own_files(folder) or all(has_file_of(folder, x) for x in needed) else None

    def _engine_training_state(self) -> dict[str, Any]:
        registered = _Registered.of(self)
        state = _numbered("optimizer", list(map(_unwrapped, registered.optimizers)))
        state |= _numbered("scheduler", registered.schedulers)
        state |= _numbered("dataloader", list(map(LoaderState, registered.dataloaders)))
        state |= _numbered("custom", list(map(_unwrapped, registered.custom_objects)))
        return state | {"rng": RngState()} | ({} if self.scaler is None else {"scaler": self.scaler})

    def _engine_progress(self) -> dict[str, Any]:
        registered = _Registered.of(self)
        return {
            "step": self.step,
            "custom_objects": len(registered.custom_objects),
            "processes": self.num_processes,
            "schedules": [schedules.samples(prepared.scheduler) for prepared in registered.schedulers],
        }

    def _engine_models_to_save(self, output_dir: str) -> list[Any]:
        """A hook may drop or edit a model's weights. As in accelerate, the main process's list counts."""
        registered, sharded = _Registered.of(self), self.is_fsdp2
        models = list(registered.models)
        if not registered.save_model_state_pre_hook:
            return models
        with self._engine_team().exchange("save_state()", slow=True) as exchange:
            weights = [] if sharded else [self.get_state_dict(model, unwrap=False) for model in models]
            given = [(each, dict(each)) for each in weights]
            for hook in list(registered.save_model_state_pre_hook.values()):
                hook(registered.models, weights, output_dir)
            unedited = {id(each): n for n, (each, was) in enumerate(given) if _has_same_values(each, was)}
            kept = exchange.agree(None, lambda _: [unedited.get(id(each), -1) for each in weights], list[int])
        if sharded:
            return models

        def edited(index: int) -> Spread:
            if not self.is_main_process:
                return Spread()
            model = models[min(index, len(models) - 1)] if models else nn.Module()
            return Spread({plain_key(model, key): value for key, value in weights[index].items()})

        return [edited(index) if n < 0 else models[n] for index, n in enumerate(kept)]

    def _engine_load(self, path: str, load_kwargs: dict[str, Any] | None, kwargs: dict[str, Any]) -> None:
        team, registered = self._engine_team(), _Registered.of(self)
        if team.on_rank_zero(_SOURCE, lambda: self._engine_format(path) or _absent(path), str) != "ours":
            processes = team.on_rank_zero(_SOURCE, lambda: saved_processes(Path(path)), int)
            if not processes:
                warn(f"{path} has no random states, so the generators are left as they are.")
            with self._engine_schedules(processes or self.num_processes, []):
                super().load_state(path, load_kwargs, **kwargs)
            return
        strict, found = _checked_strict(load_kwargs, kwargs), dict[str, Any](accelerator=None)
        self._engine_folders().load(found, path)
        progress: dict[str, Any] = found["accelerator"] or {}
        if (count := progress.get("custom_objects", 0)) != len(registered.custom_objects):
            raise _OtherObjects(
                f"{path} has the states of {count} registered objects, and {len(registered.custom_objects)} "
                "are registered now. Give register_for_checkpointing the same objects, in the same order."
            )
        models = list(registered.models)
        with team.exchange(_SOURCE, slow=True):
            for hook in list(registered.load_model_state_pre_hook.values()):
                hook([] if self.is_fsdp2 else models, path)
        loaders = _numbered("dataloader", registered.dataloaders)
        state = _numbered("model", models) | self._engine_training_state()
        with self._engine_schedules(
            int(progress.get("processes") or self.num_processes), progress.get("schedules", [])
        ):
            result = self._engine_folders().load(state, path, strict=strict, optional=loaders)
            # accelerate's strict=False excuses only a model's keys.
            lacking = [key for key in result.missing if key in state and key not in loaders]
            if not strict and (unfit := result.mismatched + lacking):
                raise StateMismatch(f"{path} was loaded in part, since this does not fit: {'; '.join(unfit)}")
        self.step = progress.get("step", 0)

    @contextlib.contextmanager
    def _engine_schedules(self, processes: int, samples: list[list[float]]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for index, prepared in enumerate(_Registered.of(self).schedulers):
                following = schedules.following(
                    prepared.scheduler,
                    numbered_key("scheduler", index),
                    saved_ticks=schedules.ticks_per_step(prepared, processes),
                    ticks=schedules.ticks_per_step(prepared, self.num_processes),
                    saved_samples=samples[index] if index < len(samples) else None,
                )
                stack.enter_context(following)
            yield


# Each is also of the class that accelerate raises, which scripts catch.
class _BadArgument(CheckpointError, ValueError):
    pass


class _BadMapLocation(ConfigError, TypeError):
    pass


class _OtherObjects(StateMismatch, RuntimeError):
    pass


def _numbered(kind: str, objects: list[Any]) -> dict[str, Any]:
    return {numbered_key(kind, index): each for index, each in enumerate(objects)}


def _unwrapped(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _has_same_values(now: Mapping[str, Any], before: Mapping[str, Any]) -> bool:
    return now.keys() == before.keys() and all(now[key] is before[key] for key in now)


def _local(path: str | os.PathLike[str]) -> str:
    if "://" in os.fspath(path):
        raise ConfigError(
            "EngineAccelerator takes local paths, as accelerate does. For a URL use a Checkpointer."
        )
    return os.path.abspath(path)


def _absent(path: str) -> str:
    if not os.path.isdir(path):
        raise NothingToResume(f"Tried to load {path}, but there is no such folder.")
    # A script that picks the newest folder by its name would otherwise pick this one at every restart.
    sweep_folder(resolve(path), owned=False)
    with contextlib.suppress(OSError):
        os.rmdir(path)
    advice = "Remove it" if os.path.exists(path) else "It has been removed. Start again"
    raise NothingToResume(
        f"{path} holds no checkpoint, as if it was killed during its save. {advice}, or load an older one."
    )


def _remove_unchanged(files: Mapping[Path, int]) -> None:
    """accelerate's files of an older state in the same folder. A hook may have written one of them anew."""
    for file, modified in files.items():
        with contextlib.suppress(FileNotFoundError):
            if file.stat().st_mtime_ns == modified:
                (shutil.rmtree if file.is_dir() else os.remove)(file)


def _checked_strict(load_kwargs: Mapping[str, Any] | None, kwargs: Mapping[str, Any]) -> bool:
    """`map_location` and `weights_only` ask for nothing more: loads are in place, and use no pickle."""
    if kwargs.get("map_location") not in (None, "cpu", "on_device"):
        raise _BadMapLocation('Unsupported optimizer map location passed. Give None, "cpu" or "on_device".')
    refused = (kwargs.keys() - {"strict", "map_location"}) | ((load_kwargs or {}).keys() - {"weights_only"})
    if refused:
        raise ConfigError(f"load_state cannot honour {', '.join(sorted(refused))}, since it loads in place.")
    return bool(kwargs.get("strict", True))


def _unsupported(accelerator: Any, storage_options: Mapping[str, Any]) -> str | None:
    kind = accelerator.distributed_type.value
    if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        return f"cannot save under {kind}, which has its own means. Use DDP, FSDP2 or the plain Accelerator."
    if kind == "FSDP" and not accelerator.is_fsdp2:
        return "cannot save FSDP1's flat parameters. Set fsdp_version=2."
    if accelerator.project_configuration.save_on_each_node:
        return "needs a folder that all nodes share. Switch save_on_each_node off."
    if storage_options:
        return "writes to local paths, as accelerate does. Leave storage_options out."
    return None
