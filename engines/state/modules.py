"""Saving and loading an `nn.Module` under the plain model's keys, whatever wraps it."""

from __future__ import annotations

import inspect
import json
import re
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from engines.state.sharded import Sharded, Spread, is_dtensor
from engines.torch_private import EXTRA_STATE_KEY, WRAPPED_ATTRIBUTES, child_module

if TYPE_CHECKING:
    from engines.state.restore import LoadContext
    from engines.state.survey import Survey

_MAY_BE_WRAPPED = re.compile("|".join(rf"{name}\." for name in WRAPPED_ATTRIBUTES.values())).search


def _wrapped_attribute(module: object) -> str | None:
    for cls in type(module).__mro__:
        if cls.__name__ in WRAPPED_ATTRIBUTES and cls.__module__.startswith("torch."):
            return WRAPPED_ATTRIBUTES[cls.__name__]
    return None


def unwrap(module: nn.Module) -> nn.Module:
    while attribute := _wrapped_attribute(module):
        module = getattr(module, attribute)
    return module


def plain_key(module: nn.Module, key: str) -> str:
    """A key of `module`'s state dict or parameters, without what wrappers have put in."""
    if not _MAY_BE_WRAPPED(key):
        return key
    kept: list[str] = []
    current: object = module
    for part in key.split("."):
        # Some wrappers take their own attribute out of the keys.
        while (attribute := _wrapped_attribute(current)) and attribute != part:
            current = getattr(current, attribute)
        if attribute is None:
            kept.append(part)
        current = child_module(current, part)
    return ".".join(kept)


def takes(module: nn.Module, method: str, keyword: str) -> bool:
    """Users' overrides of `state_dict` and `load_state_dict` often leave torch's options out."""
    bound = getattr(module, method)
    if getattr(bound, "__func__", None) is getattr(nn.Module, method):
        return True
    parameters = inspect.signature(bound).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def describe(module: nn.Module) -> dict[str, Any]:
    """The configs that `from_pretrained` needs beside the weights, for a Hugging Face or PEFT model."""
    module, notes = unwrap(module), {}
    adapters = getattr(module, "peft_config", None)
    if isinstance(adapters, dict):
        notes["peft_config"] = {name: config.to_dict() for name, config in adapters.items()}
        module = getattr(module, "get_base_model", lambda: module)()
    config = getattr(module, "config", None)
    if config is not None and hasattr(config, "to_json_string") and hasattr(module, "save_pretrained"):
        architecture = next(cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch."))
        # Building the JSON takes milliseconds, which would be most of a deferred save's stall.
        notes["hf_config"] = {**_as_json(config), "architectures": [architecture.__name__]}
        if (generation := getattr(module, "generation_config", None)) is not None:
            notes["generation_config"] = _as_json(generation)
    described: dict[str, Any] = json.loads(json.dumps(notes, default=_jsonable), parse_constant=_non_finite)
    return described


_json_cache: dict[str, tuple[str, dict[str, Any]]] = {}


def _as_json(config: Any) -> dict[str, Any]:
    kind, fields = type(config).__qualname__, repr(vars(config))
    if _json_cache.get(kind, ("", {}))[0] != fields:
        _json_cache[kind] = fields, json.loads(config.to_json_string())
    return _json_cache[kind][1]


def _jsonable(value: object) -> object:
    return sorted(value) if isinstance(value, set | frozenset) else str(value).removeprefix("torch.")


def _non_finite(name: str) -> dict[str, str]:
    """JSON has no such numbers. This is how transformers writes them."""
    return {"__float__": name}


def _is_dense(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_quantized:
        return False
    plain_dispatch = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return (plain_dispatch or is_dtensor(value)) and not nn.parameter.is_lazy(value)


def _as_tensor(value: torch.Tensor) -> torch.Tensor:
    """Subclasses such as bitsandbytes' parameters redefine what our copies rely on."""
    if type(value) in (torch.Tensor, nn.Parameter) or is_dtensor(value):
        return value
    return value.as_subclass(torch.Tensor)


def module_state(module: nn.Module, survey: Survey) -> Spread:
    state, live = Spread(), survey.state_dict(module)
    buffers = {id(buffer) for buffer in module.buffers()}
    # A model with nothing to train, such as an EMA copy, changes in ways that we cannot see.
    trains = any(isinstance(value, nn.Parameter) and value.requires_grad for value in live.values())
    for key, value in live.items():
        if _is_dense(value):
            fence = survey.fence_of(value)
            value = Sharded.of(
                _as_tensor(value),
                fence=fence,
                watch=value if fence else None,
                frozen=trains and survey.is_frozen(value),
                first_holder=id(value) in buffers,
            )
        state[plain_key(module, key)] = value
    return state


def restore_module(module: nn.Module, saved: Any, context: LoadContext) -> None:
    if not isinstance(saved, dict):
        context.mismatch(f"a module here, but {type(saved).__name__} in the checkpoint")
        return
    state = module.state_dict()
    keys = {plain_key(module, key): key for key in state}
    in_place = {
        plain: _as_tensor(state[key])
        for plain, key in keys.items()
        if _is_dense(state[key]) and not _changes_form(module, key, state[key], saved.get(plain, state[key]))
    }
    others = {plain: None for plain in keys if plain not in in_place}
    found = {plain: None for plain in others if plain in saved}
    context.fill_keys(in_place | others, saved | found)
    for plain in found:
        state[keys[plain]] = context.at(plain).adopt(state[keys[plain]], saved[plain])
    options = {"strict": False} if takes(module, "load_state_dict", "strict") else {}
    for plain in keys.keys() - saved.keys() if options else ():
        del state[keys[plain]]
    # Most tensors are in place by then, and copying one onto itself is free. This serves modules whose state
    # dict holds copies, or who have hooks or extra state.
    context.after(lambda: module.load_state_dict(state, **options))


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
