"""What `param.grad` is while no single rank has the gradient."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from zero_core.errors import ZeroError
from zero_core.torch_private import tensor_without_data, tree_leaves, tree_map_only

_LINEAR = {"zero_", "mul_", "div_", "neg_"}
_ELEMENTWISE = {"clamp_", "clamp_min_", "clamp_max_", "nan_to_num_", "sign_"}


class Holder(Protocol):
    """The `Slot` that has the gradient's parts."""

    name: str
    shape: torch.Size
    weight: torch.Tensor
    scaled: bool
    grad: torch.Tensor | None
    local: torch.Tensor | None
    in_hook: bool
    padded: torch.Tensor | None

    def wait_for_gradient(self) -> None: ...

    def pad(self, *, keep: bool) -> torch.Tensor: ...


class HeldGradient(torch.Tensor):
    """Has no data. Edits that each rank can make to its own part are passed on, and all else raises.

    Leaving `param.grad` as None would make `zero_grad`, clipping and scaling do nothing, in silence.

    In a step's pre-hook, all else gets this rank's part amid zeros. To gather the rest would hang a hook that
    only some ranks run.
    """

    held_for: weakref.ref[Holder]
    param_name: str

    @classmethod
    def of(cls, slot: Holder) -> HeldGradient:
        held = tensor_without_data(cls, slot.shape, like=slot.weight)
        held.held_for, held.param_name = weakref.ref(slot), slot.name
        return held

    def __repr__(self) -> str:  # type: ignore[override]
        return f"HeldGradient({self.param_name!r}, shape={tuple(self.shape)})"

    def refusal(self, operation: str = "this") -> ZeroError:
        return ZeroError(
            f"the gradient of {self.param_name} is held by ZeRO, in parts on several ranks or not yet "
            f"averaged and unscaled, so {operation} cannot use it. To clip or to get the norm, call "
            "optimizer.clip_grad_norm_(max_norm) or set zero.max_norm. To read gradients, call "
            "model.full_grads() on every rank. An optimizer must be given to configure(). "
            "Zeroing, and scaling in place by a number, work as usual."
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.overloadpacket.__name__.removeprefix("_foreach_")
        target, rest = args[0], args[1:]
        if isinstance(target, cls) and name in ("detach", "alias") and (slot := target.held_for()):
            return cls.of(slot)
        targets = target if isinstance(target, list | tuple) else [target]
        held = [t for t in tree_leaves((args, kwargs)) if isinstance(t, cls)]
        slots = [(t, t.held_for()) for t in held]
        passes = name in _LINEAR | _ELEMENTWISE and all(map(_is_number, rest))
        if not passes or any(slot and slot.padded is not None for _, slot in slots):

            def pad(tensor: HeldGradient) -> torch.Tensor:
                if not (slot := tensor.held_for()) or not slot.in_hook:
                    raise tensor.refusal(f"{name}()")
                return slot.pad(keep=func.is_view or name.endswith("_") or "out" in (kwargs or {}))

            args, options = tree_map_only(cls, pad, (args, kwargs or {}))
            return func(*args, **options)
        for tensor, slot in slots:
            if slot is None or (name in _ELEMENTWISE and slot.local is not None):
                raise tensor.refusal(f"{name}()")
        for _, slot in slots:
            if slot:
                slot.wait_for_gradient()
            if name in _ELEMENTWISE and slot and slot.scaled and slot.grad is not None:
                # Clamping would hide an overflow, but leaves a NaN as it is.
                slot.grad.nan_to_num_(torch.nan, torch.nan, torch.nan)
        parts = [t for t in targets if not isinstance(t, cls)]
        parts += [part for _, slot in slots if slot for part in (slot.grad, slot.local) if part is not None]
        for part in parts:
            operands = [arg.to(part.device) if isinstance(arg, torch.Tensor) else arg for arg in rest]
            getattr(part, name)(*operands, **(kwargs or {}))
        return target if isinstance(target, cls) else None


def _is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim == 0 and not isinstance(value, HeldGradient)
    return value is None or isinstance(value, int | float)
