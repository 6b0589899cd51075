"""How far an optimizer's work can be split between ranks."""

from __future__ import annotations

import inspect
import warnings
from enum import StrEnum

import torch

from zero_core.errors import ZeroError, ZeroWarning


class Cut(StrEnum):
    """The values of an optimizer's `zero_sharding` attribute, from the finest to the coarsest."""

    ELEMENTWISE = "elementwise"
    PER_PARAMETER = "per_parameter"
    NONE = "none"

    def serves(self, need: Cut) -> bool:
        order = list(Cut)
        return order.index(self) >= order.index(need)


_TORCH = {
    **dict.fromkeys(
        [
            "Adadelta",
            "Adagrad",
            "Adam",
            "Adamax",
            "AdamW",
            "ASGD",
            "NAdam",
            "RAdam",
            "RMSprop",
            "Rprop",
            "SGD",
        ],
        Cut.ELEMENTWISE,
    ),
    "Adafactor": Cut.PER_PARAMETER,
    "Muon": Cut.PER_PARAMETER,
    "LBFGS": Cut.NONE,
}
# By the module that defines `step`.
_OTHERS = {
    "apex.optimizers.fused_adam": Cut.ELEMENTWISE,
    "bitsandbytes.optim": Cut.PER_PARAMETER,
    "deepspeed.ops.adam": Cut.ELEMENTWISE,
    "galore_torch": Cut.PER_PARAMETER,
    "lion_pytorch": Cut.ELEMENTWISE,
    "prodigyopt": Cut.NONE,
    "torchao.optim.adam": Cut.PER_PARAMETER,
    "transformers.optimization": Cut.PER_PARAMETER,
}


def cut_for(optimizer: torch.optim.Optimizer, stage: int) -> Cut:
    """The finest cut under which `optimizer` gives the results that it gives unsharded."""
    name = type(optimizer).__name__
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise ZeroError(
            "SparseAdam needs sparse gradients, and ZeRO reduces dense ones. Use Adam or Adagrad."
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ZeroError(f"{name} has differentiable=True, but no gradient can flow through a ZeRO step.")
    declared = _declared(optimizer)
    cut = declared or _known(optimizer)
    how = (
        f'If it treats each element by itself, set `optimizer.zero_sharding = "{Cut.ELEMENTWISE}"` '
        "(or set that on its class)"
    )
    if stage == 3 and cut is not Cut.ELEMENTWISE:
        raise ZeroError(
            "stage 3 gives the optimizer slices of parameters, which needs an elementwise optimizer, and "
            f"{name} "
            + (
                "is not one. Use stage 2."
                if cut
                else f"is not known to be one. {how}; otherwise use stage 2."
            )
        )
    if stage == 0:
        return Cut.NONE
    if cut is None:
        warnings.warn(
            f"{name} is not known to be safe to shard, so every rank keeps all its state, as at stage 0. "
            f"{how}; "
            f'if each parameter by itself, "{Cut.PER_PARAMETER}"; "{Cut.NONE}" silences this warning.',
            ZeroWarning,
            stacklevel=4,
        )
    elif cut is Cut.NONE and not declared:
        warnings.warn(
            f"{name} uses statistics across parameters, so every rank keeps all its state, as at stage 0. "
            f'`optimizer.zero_sharding = "{Cut.NONE}"` silences this warning.',
            ZeroWarning,
            stacklevel=4,
        )
    return cut or Cut.NONE


def finest_cut(optimizer: torch.optim.Optimizer) -> Cut | None:
    return _declared(optimizer) or _known(optimizer)


def _declared(optimizer: torch.optim.Optimizer) -> Cut | None:
    value = getattr(optimizer, "zero_sharding", None)
    try:
        return None if value is None else Cut(value)
    except ValueError:
        raise ZeroError(
            f"{type(optimizer).__name__}.zero_sharding is {value!r}; it must be one of {', '.join(Cut)}."
        ) from None


def _known(optimizer: torch.optim.Optimizer) -> Cut | None:
    # A subclass with a step of its own may do anything, so it is the step that has to be known.
    step = inspect.unwrap(type(optimizer).step)
    if step.__module__.startswith("torch.optim."):
        return _TORCH.get(step.__qualname__.partition(".")[0])
    return next((cut for prefix, cut in _OTHERS.items() if step.__module__.startswith(prefix)), None)
