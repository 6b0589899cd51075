"""Saving an `nn.Module` under the plain model's keys, whatever wraps it.

A library that shards parameters gives the `pieces` of each. Everything else is handled alike.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from engines.errors import StateMismatch
from engines.state.own_code import OwnCode, note_metadata
from engines.state.parameter_index import ParameterIndex
from engines.state.recurring import Recurring, glance
from engines.state.sharded import Sharded, Spread, is_dtensor
from engines.state.subclasses import describe_subclass, wraps_tensors
from engines.state.wrappers import plain_key
from engines.torch_private import EXTRA_STATE_KEY, is_sharded_tensor, storage_identity


def is_dense(value: object) -> bool:
    if type(value) is not torch.Tensor and is_sharded_tensor(value):
        return False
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
        elif wraps_tensors(value):
            value = describe_subclass(value, partial(Sharded.of, **options(key, value)))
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

    plain = {plain_key(module, key): value for key, value in live.items()}
    if index.saves_itself(module):
        check_loadable(module, plain)
    return describe_module(plain, options, {})


def recurring_module_state(module: nn.Module, index: ParameterIndex) -> Spread | Recurring:
    """Code of the module's own may depend on anything, so such a module is walked at every save."""
    parts = index.parts(module)
    if index.memo is None or parts.saves_itself:
        return module_state(module, index)
    keys, values = index.listing(module)
    if (seen := glance(values, fenced=True)) is None:
        return module_state(module, index)
    signature = (
        (keys, seen.signature),
        index.fences_of(values),
        list(map(parts.buffers.__contains__, map(id, values))),
        list(map(index.is_frozen, itertools.filterfalse(attrgetter("requires_grad"), values))),
    )
    return Recurring(signature, seen.data, values, partial(module_state, module, index))


def note_module_metadata(module: nn.Module, index: ParameterIndex, notes: dict[str, Any], name: str) -> None:
    def find() -> dict[str, Any]:
        note_metadata(module, index.state_dict(module), found := dict[str, Any](), name)
        return found

    if index.memo is None or index.saves_itself(module):
        found = find()
    else:
        found = index.memo.recall(("metadata", name), index.listing(module).signature, find)
    for key, by_name in found.items():
        notes.setdefault(key, {}).update(by_name)


def check_loadable(module: nn.Module, live: Mapping[str, Any]) -> None:
    """Refuse a module whose state dict has copies in the place of a weight, and no code that joins them.

    `live` is its state dict under plain keys.
    """
    code, held = OwnCode.of(module), set(map(id, live.values()))
    names = {plain_key(module, key): value for key, value in module.named_parameters(remove_duplicate=False)}
    known = {*names, *(plain_key(module, key) for key, _ in module.named_buffers(remove_duplicate=False))}
    derived = {
        key: value
        for key, value in live.items()
        if is_dense(value) and key not in known and not isinstance(value, nn.Parameter)
    }
    viewed = set(map(storage_identity, derived.values()))
    for name, weight in names.items():
        if name in live or id(weight) in held or not weight.requires_grad or name.startswith(code.loads):
            continue
        prefixes = tuple(prefix for prefix in code.saves if name.startswith(prefix))
        shown = [key for key in derived if key.startswith(prefixes) and not key.endswith(EXTRA_STATE_KEY)]
        if shown and storage_identity(weight) not in viewed:
            raise StateMismatch(
                f"its state dict has {shown[0]} but not the parameter {name}, and it has no loading code, so "
                "no load could restore that. Undo the change in a register_load_state_dict_pre_hook"
            )
