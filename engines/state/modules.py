"""Saving and loading an `nn.Module` under the plain model's keys, whatever wraps it.

A library that shards parameters gives the `pieces` of each. Everything else is handled alike.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from engines.state.parameter_index import ParameterIndex
from engines.state.restore import LoadContext
from engines.state.sharded import Sharded, Spread, is_dtensor
from engines.state.wrappers import plain_key, takes
from engines.torch_private import EXTRA_STATE_KEY


def is_dense(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_quantized:
        return False
    plain_dispatch = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return (plain_dispatch or is_dtensor(value)) and not nn.parameter.is_lazy(value)


def as_tensor(value: torch.Tensor) -> torch.Tensor:
    """Subclasses such as bitsandbytes' parameters redefine what our copies rely on."""
    if type(value) in (torch.Tensor, nn.Parameter) or is_dtensor(value):
        return value
    return value.as_subclass(torch.Tensor)


def describe_module(
    live: Mapping[str, Any],
    options: Callable[[str, torch.Tensor], Mapping[str, Any]],
    pieces: Mapping[str, Sharded],
) -> Spread:
    """`live` is a state dict under plain keys. `options` gives the `Sharded` options for each tensor."""
    state = Spread()
    for key, value in live.items():
        if key in pieces:
            value = pieces[key]
        elif is_dense(value):
            value = Sharded.of(as_tensor(value), **options(key, value))
        state[key] = value
    return state


def module_state(module: nn.Module, index: ParameterIndex) -> Spread:
    live, buffers = index.state_dict(module), {id(buffer) for buffer in module.buffers()}
    # A model with nothing to train, such as an EMA copy, changes in ways that we cannot see.
    trains = any(isinstance(value, nn.Parameter) and value.requires_grad for value in live.values())

    def options(key: str, value: torch.Tensor) -> dict[str, Any]:
        fence = index.fence_of(value)
        return {
            "fence": fence,
            "watch": value if fence else None,
            "frozen": trains and index.is_frozen(value),
            "first_holder": id(value) in buffers,
        }

    return describe_module({plain_key(module, key): value for key, value in live.items()}, options, {})


def restore_module(
    module: nn.Module, live: dict[str, Any], saved: Any, context: LoadContext, pieces: Mapping[str, Sharded]
) -> None:
    """`live` is a state dict of the module's, which this goes on to change. `pieces` are filled directly."""
    if not isinstance(saved, dict):
        context.mismatch(f"a module here, but {type(saved).__name__} in the checkpoint")
        return
    keys = {plain_key(module, key): key for key in live}
    targets: dict[str, Any] = dict.fromkeys(keys) | dict(pieces)
    for plain, key in keys.items():
        if plain in pieces:
            del live[key]
        elif is_dense(value := live[key]) and not _changes_form(module, key, value, saved.get(plain, value)):
            targets[plain] = as_tensor(value)
    adopted = [plain for plain, target in targets.items() if target is None and plain in saved]
    context.fill_keys(targets, saved | dict.fromkeys(adopted))
    for plain in adopted:
        live[keys[plain]] = context.at(plain).adopt(live[keys[plain]], saved[plain])
    options = {"strict": False} if pieces or takes(module, "load_state_dict", "strict") else {}
    for plain in keys.keys() - saved.keys() - pieces.keys() if options else ():
        del live[keys[plain]]
    # Most tensors are in place by then, and copying one onto itself is free. This serves modules whose state
    # dict holds copies, or who have hooks or extra state.
    if live or not pieces:
        context.after(lambda: module.load_state_dict(live, **options))


def _changes_form(module: nn.Module, key: str, live: torch.Tensor, saved: Any) -> bool:
    """Extra state, and the buffers of quantization observers, take whatever shape they are given."""
    if getattr(saved, "shape", None) == live.shape or is_dtensor(live):
        return False
    *path, name = key.split(".")
    owner: Any = module
    for part in path:
        owner = getattr(owner, part, None)
    observer = any(cls.__module__.startswith("torch.ao.quantization.") for cls in type(owner).__mro__)
    return name == EXTRA_STATE_KEY or (observer and name in ("min_val", "max_val", "scale", "zero_point"))
