"""The model that `configure` returns."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from engines.sharding_api import CheckpointConfig
from zero_core import memory, precision
from zero_core.checkpointing.model_state import ModelState
from zero_core.errors import ZeroError
from zero_core.gradients import Gradients
from zero_core.layout import join_stages
from zero_core.sharding.base import Sharding
from zero_core.torch_private import is_compiled
from zero_core.widening import Widening

if TYPE_CHECKING:
    from engines.sharding_api import ExportHandle, LoadContext, Memo, SaveContext


class ZeroModel(nn.Module):
    """Runs the user's model, which is `module`. Names and keys are that model's own, with no prefix.

    Made by `ZeroPlugin.configure`. Attributes that it lacks, such as `config`, are looked up on `module`.
    """

    def __init__(
        self, sharding: Sharding, gradients: Gradients, checkpoint: CheckpointConfig, tokenizer: Any = None
    ) -> None:
        super().__init__()
        self.module = sharding.module
        self.training = self.module.training
        self._sharding, self._gradients, self._checkpoint = sharding, gradients, checkpoint
        self._tokenizer = tokenizer
        self._state = ModelState(sharding, gradients.optimizers)
        config, device = sharding.config, sharding.topology.device
        half = None if config.precision == "fp32" else precision.DTYPES[config.precision]
        self._input_dtype = half if config.cast_inputs else None
        self._input_device = None if device.type == "cpu" else device
        self._autocast = self._widening = None
        if half:
            owners = precision.wide_buffer_owners(self.module, half)
            precision.cast_layer_inputs(self.module, half, everywhere=bool(owners))
            self._autocast, self._widening = half if owners else None, Widening(self.module, owners)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        sharding = self._sharding
        if sharding.unfilled or sharding.config.overlap_allgather:
            self._before_forward(torch.compiler.is_compiling())
        if self._input_dtype or self._input_device:
            args, kwargs = precision.cast((args, kwargs), self._input_dtype, self._input_device)
        autocast = torch.autocast(sharding.topology.device.type, self._autocast) if self._autocast else None
        trial = self._widening.trial() if self._widening and self._is_trial((args, kwargs)) else None
        with autocast or nullcontext(), trial or nullcontext():
            return self.module(*args, **kwargs)

    def _is_trial(self, inputs: Any) -> bool:
        if self._widening is None or not self._widening.is_due:
            return False
        # Whoever turns `cast_inputs` off and gives wide inputs casts them in the model, or wants to be told.
        return precision.cast(inputs, precision.DTYPES[self._sharding.config.precision]) is inputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, compiling: bool) -> None:
        self._sharding.check_filled()
        # Compiled code reads its weights without calling the operations that would wait for them.
        if self._sharding.config.stage < 3 and (compiling or any(map(is_compiled, self.module.modules()))):
            self._sharding.wait_for_weights()

    def no_sync(self) -> AbstractContextManager[None]:
        """Inside, backward keeps this model's gradients on each rank. They are averaged later."""
        return self._sharding.no_sync()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._sharding.zero_grad(self._sharding.slots, set_to_none)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float | str = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """Clip all of this model's gradients together, and return their norm before. Collective."""
        return self._gradients.clip(self._sharding.slots, max_norm, norm_type, error_if_nonfinite)

    def full_grads(self) -> dict[str, torch.Tensor]:
        """By name, each gradient that exists: averaged, unscaled, whole and on the CPU. Collective."""
        sharding = self._sharding
        with sharding.gradients():
            sharding.wait_for_weights()
            grads = {
                slot.name: sharding.whole(
                    slot, slot.grad.to(torch.promote_types(slot.weight.dtype, torch.float32))
                )
                for slot in sharding.slots
                if slot.grad is not None
            }
        return join_stages(grads, sharding.layout, sharding.topology)

    def full_state_dict(self) -> dict[str, Any]:
        """Whole CPU tensors on every rank, from the master weights where they exist. Collective."""
        return self._state.gather()

    def memory(self) -> dict[str, int]:
        """The bytes that this rank holds for the model and its optimizers now, by kind."""
        self._sharding.wait_for_weights()
        return memory.measure(self._sharding, self._gradients.optimizers)

    def save_pretrained(self, folder: str | os.PathLike[str], **options: Any) -> ExportHandle:
        """Write a Hugging Face or PEFT folder through the configured engine. Collective."""
        from engines.sharding_api import save_pretrained

        return save_pretrained(self._checkpoint, self, folder, **{"tokenizer": self._tokenizer} | options)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The working weights, with no communication. At stage 3 they are DTensors."""
        # keep_vars asks for the live parameters themselves, whatever they hold.
        if not kwargs.get("keep_vars"):
            self._check_whole("state_dict() would give parts under the names of the whole")
        self._sharding.ready()
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load whole tensors, the same on every rank. Masters get all their bits."""
        if assign:
            raise ZeroError("assign=True would replace the parameters that ZeRO holds. Leave it out.")
        return self._state.scatter(state_dict, strict)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        # Called when this model is part of another, whose keys for it lack "module." too.
        self._sharding.ready()
        self._sharding.fence.wait()
        for key in [key for key in state_dict if key.startswith(prefix)]:
            state_dict[f"{prefix}module.{key.removeprefix(prefix)}"] = state_dict.pop(key)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """`to()` and its kind are allowed where they change nothing, as loops often call them anyway."""
        for slot in self._sharding.slots:
            probe = slot.weight.new_empty(0)
            if ((moved := fn(probe)).dtype, moved.device) != (probe.dtype, probe.device):
                raise ZeroError(
                    f"{slot.name} is {probe.dtype} on {probe.device}, and cannot become {moved.dtype} on "
                    f"{moved.device} after configure(). Set zero.precision for the dtype; for a copy on the "
                    "CPU, call model.full_state_dict()."
                )
        return self

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return _unprefixed(super().named_parameters(*args, **kwargs), kwargs.get("prefix", (*args, "")[0]))

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return _unprefixed(super().named_buffers(*args, **kwargs), kwargs.get("prefix", (*args, "")[0]))

    def checkpoint_state(self, context: SaveContext) -> Any:
        return self._state.describe(context)

    def _recurring_state(self, context: SaveContext, memo: Memo) -> Any:
        return self._state.describe(context, memo)

    def restore_state(self, saved: Any, context: LoadContext) -> None:
        self._state.restore(saved, context)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """A plain model, which ZeRO does not manage: what a moving average needs."""
        self._check_whole("the model cannot be copied")
        if cut := [s.name for s in self._sharding.slots if s.is_cut and self._sharding.config.stage == 3]:
            raise ZeroError(
                f"at stage 3 no rank has all of {cut[0]}, so the model cannot be copied. Copy it before "
                "configure(), or load model.full_state_dict() into a new one."
            )
        self._sharding.ready()
        return copy.deepcopy(self.module, memo)

    def _check_whole(self, consequence: str) -> None:
        if self._sharding.layout.shares or self._sharding.topology.pp_size > 1:
            raise ZeroError(
                f"under tensor or pipeline parallelism no rank has all the weights, so {consequence}. "
                "Call model.full_state_dict() on every rank, or zero.save()."
            )

    def __getstate__(self) -> dict[str, Any]:
        raise ZeroError("a ZeroModel cannot be pickled. Use model.full_state_dict(), or zero.save().")


def _unprefixed(pairs: Iterator[tuple[str, Any]], prefix: str) -> Iterator[tuple[str, Any]]:
    start = f"{prefix}." if prefix else ""
    return ((start + name.removeprefix(f"{start}module."), value) for name, value in pairs)
