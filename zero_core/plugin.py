"""The front door."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, overload

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from engines.sharding_api import (
    CheckpointConfig,
    Checkpointer,
    Config,
    ConfigSource,
    GivenTokenizer,
    OptimizerSettings,
    Rename,
    RngState,
    SaveHandle,
    load_config,
    prepare_together,
)
from zero_core import advice, lora, memory, precision, topology, wrapping
from zero_core.errors import ZeroError, ZeroWarning
from zero_core.gradients import Gradients
from zero_core.hybrid import batches
from zero_core.interface import Plugin, Support
from zero_core.layout import Layout
from zero_core.loss_scale import LossScale
from zero_core.model import ZeroModel
from zero_core.optimizer import ZeroOptimizer
from zero_core.sharding.base import Sharding
from zero_core.sharding.cuts import cut_for

if TYPE_CHECKING:
    from zero_core.data.loader import Loader
    from zero_core.hybrid.schedule import Pipeline


class ZeroPlugin(Plugin):
    """Shards models and optimizers, and saves and resumes all that it was given.

    `config` is a YAML, JSON or TOML file, a dict or a `Config`. Each key of its `zero` section is a keyword
    too, and `checkpoint` overrides keys of that section. Every method is collective. `tokenizer` is as
    for a `Checkpointer`, and `save_pretrained` writes it too. `training_args`, such as a Trainer's, fill in
    what a DeepSpeed config leaves as "auto".
    """

    supports = Support(devices=("cpu", "cuda"), precisions=("fp32", "bf16", "fp16"))

    def __init__(
        self,
        config: ConfigSource = None,
        *,
        checkpoint: Mapping[str, Any] | CheckpointConfig | None = None,
        on_commit: Callable[..., None] | None = None,
        tokenizer: Any = None,
        training_args: Any = None,
        **zero: Any,
    ) -> None:
        self.config: Config = load_config(
            config, zero=zero, checkpoint=checkpoint, training_args=training_args
        )
        self._tokenizer = None if tokenizer is None else GivenTokenizer(tokenizer)
        settings = self.config.zero
        advice.warn_of_idle_keys(settings)
        if settings.verbose:
            _show_log()
        self._topology = topology.join(self, settings.extra_dp_size, settings.tp_size, settings.pp_size)
        log = settings.verbose and self._topology.rank == 0
        self._loss_scale = LossScale(settings, log) if settings.precision == "fp16" else None
        self._on_commit = on_commit
        self._checkpointer: Checkpointer | None = None
        self._optimizers: dict[ZeroOptimizer, torch.optim.Optimizer] = {}
        self._models: dict[ZeroModel, Sharding] = {}
        self._pipelines: dict[ZeroModel, Pipeline] = {}
        self._adapters = lora.Adapters()
        self._state: dict[str, Any] = {}
        self._resumed = self._closed = False
        if self.config.checkpoint.directory is not None:
            try:
                # Now, so that a missing engine is found before any training is done.
                self._open_checkpointer()
            except BaseException:
                topology.leave(self)
                raise

    @property
    def device(self) -> torch.device:
        """Where this rank computes."""
        return self._topology.device

    @property
    def mesh(self) -> DeviceMesh:
        """All ranks, along the dimensions "pp", "replicate", "shard" and "tp"."""
        return self._topology.mesh

    @property
    def rank(self) -> int:
        """This process's rank in the whole job."""
        return self._topology.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the whole job."""
        return self._topology.mesh.size()

    @property
    def data_rank(self) -> int:
        """Which share of the data is this rank's. Tensor-parallel and pipeline peers have the same."""
        return self._topology.data_rank

    @property
    def data_size(self) -> int:
        """The number of different batches that the ranks train on in one step."""
        return self._topology.data_size

    @property
    def checkpointer(self) -> Checkpointer:
        return self._checkpointer or self._open_checkpointer()

    @property
    def should_stop(self) -> bool:
        """True, on every rank, once `maybe_save` has saved because a rank was told to stop."""
        return self._checkpointer is not None and self._checkpointer.should_stop

    @overload
    def configure(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Any = None,
        *,
        tp_plan: Mapping[str, Any] | None = None,
        pipeline: Sequence[str | Sequence[str]] | None = None,
    ) -> tuple[ZeroModel, ZeroOptimizer]: ...

    @overload
    def configure(
        self,
        model: nn.Module,
        optimizer: Sequence[torch.optim.Optimizer],
        scheduler: Any = None,
        *,
        tp_plan: Mapping[str, Any] | None = None,
        pipeline: Sequence[str | Sequence[str]] | None = None,
    ) -> tuple[ZeroModel, list[ZeroOptimizer]]: ...

    @overload
    def configure(
        self,
        model: nn.Module,
        optimizer: None = None,
        scheduler: Any = None,
        *,
        tp_plan: Mapping[str, Any] | None = None,
        pipeline: Sequence[str | Sequence[str]] | None = None,
    ) -> tuple[ZeroModel, None]: ...

    def configure(
        self,
        model: nn.Module,
        optimizer: Any = None,
        scheduler: Any = None,
        *,
        tp_plan: Mapping[str, Any] | None = None,
        pipeline: Sequence[str | Sequence[str]] | None = None,
    ) -> tuple[ZeroModel, Any]:
        """Shard `model` in place, with one optimizer, a list or none. `scheduler` may be a list too.

        Call it again for another model. The first is saved as "model", the next as "model_1", and so on.
        `tp_plan` maps module names, with wildcards, to PyTorch's parallel styles; by default it is a Hugging
        Face model's own. `pipeline` names the module at which each stage after the first begins; by default
        the model's blocks are shared out evenly.
        """
        self._check_open()
        settings = self.config.zero
        optimizers, schedulers = _listed(optimizer), _listed(scheduler)
        self._check_arguments(model, optimizers, schedulers)
        cuts = [cut_for(each, settings.stage) for each in optimizers]
        self._adapters.hand_to(model, optimizers)
        wrapping.check(model, optimizers, cuts, settings, self._topology)
        for key, value, size in (("tp_plan", tp_plan, "tp_size"), ("pipeline", pipeline, "pp_size")):
            if value and getattr(settings, size) == 1:
                warnings.warn(f"{key}: no effect without zero.{size}.", ZeroWarning, stacklevel=2)
        layout, stage = Layout(), None
        if self._topology.model_groups:
            from zero_core.hybrid.arrange import arrange

            layout, stage = arrange(model, optimizers, tp_plan, pipeline, settings, self._topology)
        if settings.use_fp8:
            model = precision.use_float8(model)
        sharding = wrapping.shard(model, optimizers, cuts, settings, self._topology, self._loss_scale, layout)
        gradients = Gradients(sharding)
        wrapped = [
            ZeroOptimizer(each, sharding, gradients, cut) for each, cut in zip(optimizers, cuts, strict=True)
        ]
        self._optimizers.update(zip(wrapped, optimizers, strict=True))
        zero_model = ZeroModel(sharding, gradients, self.config.checkpoint, self._tokenizer)
        self._models[zero_model] = sharding
        if stage is not None:
            from zero_core.hybrid.schedule import Pipeline

            self._pipelines[zero_model] = Pipeline(stage, sharding)
        for kind, values in (("model", [zero_model]), ("optimizer", wrapped), ("scheduler", schedulers)):
            for each in values:
                self._register(kind, each)
        if optimizers:
            self._warn_if_late("configure()", "this model and its optimizer start afresh")
        if settings.verbose:
            memory.log(sharding, optimizers, "after configure")
        return zero_model, wrapped if isinstance(optimizer, Sequence) else next(iter(wrapped), None)

    def pipeline_step(
        self,
        batch: Any,
        loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
        *,
        micro_batches: int | None = None,
        model: ZeroModel | None = None,
    ) -> torch.Tensor:
        """Run forward and backward over micro-batches, and return this replica's mean loss on all its ranks.

        A dict runs as `loss_fn(model(**micro), micro)`, and a tuple as `loss_fn(model(*inputs), target)`.
        Without `loss_fn`, the model gives the loss. `micro_batches` is the most to split into, by default
        four for each stage. Under `torch.no_grad()` there is no backward. `model` is by default the first.
        """
        self._check_open()
        model = next(iter(self._models), None) if model is None else model
        if model is None or model not in self._models:
            raise ZeroError("pipeline_step() runs a model that this plugin's configure() has returned.")
        micros = batches.split(batch, 4 * self._topology.pp_size if micro_batches is None else micro_batches)
        micros = precision.cast(micros, None, self.device)
        losses = [partial(batches.loss_of, model, micro, loss_fn) for micro in micros]
        if model in self._pipelines:
            return self._pipelines[model].step(micros, losses)
        return batches.accumulate(losses, self._models[model])

    def prepare_dataloader(self, dataset: Any, batch_size: int | None = None, **options: Any) -> Loader:
        """A loader that `resume` puts back at the very next sample, on any number of ranks.

        `batch_size` is per rank; `global_batch_size=` in its place holds the batch steady across world sizes.
        It also takes `shuffle`, `seed` and `DataLoader`'s keywords.
        """
        from zero_core.data import make_loader

        self._check_open()
        rank, size = self._topology.data_rank, self._topology.data_size
        loader = make_loader(dataset, rank=rank, world_size=size, batch_size=batch_size, **options)
        if "loader" not in self._state:
            self._warn_if_late("prepare_dataloader()", "the loader starts at its first sample")
        self._register("loader", loader)
        return loader

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside, gradients stay on each rank. The next backward outside, or step, averages them."""
        with ExitStack() as stack:
            for model in self._models:
                stack.enter_context(model.no_sync())
            yield

    def enable_lora(
        self,
        model: nn.Module,
        lora_config: Any = None,
        pretrained_dir: str | os.PathLike[str] | None = None,
        quantization: Any = None,
    ) -> nn.Module:
        """Return `model` as a PEFT model, with new adapters or those in `pretrained_dir`, for `configure`.

        `quantization` is "4bit", "8bit" or a `BitsAndBytesConfig`, for the base's linear layers.
        """
        self._check_open()
        self._check_new(model, "enable_lora()")
        return self._adapters.add(
            model, lora_config, pretrained_dir, quantization, self.config.zero.precision, self._topology
        )

    def save(
        self, step: int, extra: Mapping[str, Any] | None = None, *, metrics: Mapping[str, float] | None = None
    ) -> SaveHandle:
        """Save models, optimizers, schedulers, the loss scale, loaders, every rank's RNG, and `extra`."""
        return self.checkpointer.save(step, self._whole_state(extra), metrics=metrics)

    def maybe_save(
        self, step: int, extra: Mapping[str, Any] | None = None, *, metrics: Mapping[str, float] | None = None
    ) -> SaveHandle | None:
        """`save`, if `every_steps`, `every_seconds`, `max_overhead` or a signal calls for it."""
        return self.checkpointer.maybe_save(step, self._whole_state(extra), metrics=metrics)

    def prepare(self, extra: Mapping[str, Any] | None = None) -> None:
        """Get the engine ready in the background, so that the first save is as quick as the later ones."""
        self.checkpointer.prepare(self._whole_state(extra))

    def resume(
        self,
        extra: dict[str, Any] | None = None,
        *,
        strict: bool = True,
        rename: Rename | None = None,
        resize: bool = False,
        optimizer_settings: OptimizerSettings = "saved",
    ) -> int:
        """Load the newest valid checkpoint in place, and return its step, or 0 if nothing was ever saved.

        The keywords are those of `Checkpointer.load`.
        """
        if not self._models:
            raise ZeroError("resume() has no model to load into. Call configure() first.")
        state = self._whole_state(extra)
        optional = [key for key in state if key.startswith("loader") and key in self._state]
        step = self.checkpointer.resume(
            state,
            optional=[*optional, "rng", "loss_scale"],
            strict=strict,
            rename=rename,
            resize=resize,
            optimizer_settings=optimizer_settings,
        )
        self._resumed |= step > 0
        if extra:
            extra.update({key: state[key] for key in extra})
        return step

    def follow(self, extra: dict[str, Any] | None = None, **options: Any) -> Iterator[int]:
        """Load each new checkpoint of a running job into the models and `extra`, and yield its step.

        Optimizers, loaders and random generators are left alone, since an evaluation has its own. The
        keywords, such as `timeout`, are those of `Checkpointer.follow`.
        """
        if not self._models:
            raise ZeroError("follow() has no model to load into. Call configure() first.")
        whole, extra = self._whole_state(extra), {} if extra is None else extra
        state = {key: value for key, value in whole.items() if key in extra or isinstance(value, ZeroModel)}

        def with_extra(step: int) -> int:
            if extra:
                extra.update({key: state[key] for key in extra})
            return step

        return map(with_extra, self.checkpointer.follow(state, **options))

    def pin(self, step: int) -> None:
        """Keep that step's checkpoint from all pruning until `unpin`, as `Checkpointer.pin` does."""
        self.checkpointer.pin(step)

    def unpin(self, step: int) -> bool:
        """Let the next pruning remove that step. Returns whether it was pinned."""
        return self.checkpointer.unpin(step)

    def record(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Attach metrics to a step that is saved already, as `Checkpointer.record` does."""
        return self.checkpointer.record(step, metrics)

    def peek(self, step: int | None = None) -> dict[Any, Any]:
        """The plain values of that step or the newest, such as those of `extra`. It needs no model.

        As `Checkpointer.peek`, it is not collective, and gives an empty dict if nothing was ever saved.
        """
        return self.checkpointer.peek(step)

    def close(self) -> None:
        """Finish the saves in flight, and end the process group if this plugin started it."""
        self._close(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._close(kind, error, trace)

    def _close(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            if self._checkpointer is not None:
                self._checkpointer.__exit__(kind, error, trace)
            if error is None:
                for sharding in self._models.values():
                    sharding.wait_for_weights()
        finally:
            topology.leave(self)

    def _open_checkpointer(self) -> Checkpointer:
        self._check_open()
        self._checkpointer = Checkpointer.from_config(
            self.config, on_commit=self._on_commit, tokenizer=self._tokenizer
        )
        return self._checkpointer

    def _warn_if_late(self, call: str, outcome: str) -> None:
        if self._resumed:
            message = f"{call} comes after resume(), so {outcome}. Call resume() last."
            warnings.warn(message, ZeroWarning, stacklevel=3)

    def _register(self, kind: str, value: object) -> None:
        count = sum(key.partition("_")[0] == kind for key in self._state)
        self._state[f"{kind}_{count}" if count else kind] = value
        if self._checkpointer is not None:
            prepare_together(self._checkpointer, self._own_state())

    def _own_state(self) -> dict[str, Any]:
        tp_size = self._topology.tp_size
        # Tensor-parallel peers must go on drawing the same numbers.
        rng = RngState(stream=self.rank // tp_size, layout=f"tp={tp_size}" if tp_size > 1 else "")
        state = self._state | {"rng": rng}
        if self._loss_scale is not None:
            state["loss_scale"] = self._loss_scale
        return state

    def _whole_state(self, extra: Mapping[str, Any] | None) -> dict[str, Any]:
        self._check_open()
        state = self._own_state()
        if extra is not None and not isinstance(extra, Mapping):
            raise ZeroError(f"extra must be a dict of further state, not a {type(extra).__name__}.")
        if taken := [key for key in extra or () if key in state or key == "loss_scale"]:
            raise ZeroError(
                f"extra has the key {taken[0]!r}, which the plugin saves itself. Use another name."
            )
        advice.warn_of_unsaved_scheduler(state := state | dict(extra or {}), self._optimizers)
        return state

    def _check_open(self) -> None:
        if self._closed:
            raise ZeroError("this ZeroPlugin is closed. Make a new one.")

    def _check_new(self, model: object, call: str) -> None:
        if not isinstance(model, nn.Module):
            raise ZeroError(f"{call} takes an nn.Module first, not a {type(model).__name__}.")
        for part in model.modules():
            if isinstance(part, ZeroModel) or wrapping.is_configured(part):
                raise ZeroError(
                    f"{call} needs a plain model, and this {type(part).__name__} has been through "
                    "configure() already. Call enable_lora() first, and configure() once, with all the "
                    "optimizers as a list."
                )

    def _check_arguments(self, model: object, optimizers: list[Any], schedulers: list[Any]) -> None:
        self._check_new(model, "configure()")
        for optimizer in optimizers:
            if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, ZeroOptimizer):
                raise ZeroError(
                    f"configure() takes a plain torch optimizer, not a {type(optimizer).__name__}."
                )
        if len(set(map(id, optimizers))) < len(optimizers):
            raise ZeroError("configure() was given the same optimizer twice.")
        for scheduler in schedulers:
            if not hasattr(scheduler, "state_dict") or not hasattr(scheduler, "load_state_dict"):
                raise ZeroError(
                    f"{type(scheduler).__name__} lacks the state_dict() or load_state_dict() of a scheduler."
                )


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, Sequence) else [value]


def _show_log() -> None:
    logger = logging.getLogger("zero_core")
    if not logger.isEnabledFor(logging.INFO):
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
