"""Seeing through what wraps a module, as DDP and `torch.compile` do."""

from __future__ import annotations

import inspect
import re

from torch import nn

from engines.torch_private import WRAPPED_ATTRIBUTES, child_module

_MAY_BE_WRAPPED = re.compile("|".join(rf"{name}\." for name in WRAPPED_ATTRIBUTES.values())).search
_LEFT_IN_KEYS = (WRAPPED_ATTRIBUTES["DataParallel"], WRAPPED_ATTRIBUTES["OptimizedModule"])


def _wrapped_attribute(module: object) -> str | None:
    for cls in type(module).__mro__:
        if cls.__name__ in WRAPPED_ATTRIBUTES and cls.__module__.startswith("torch."):
            return WRAPPED_ATTRIBUTES[cls.__name__]
    return None


def unwrap(module: nn.Module) -> nn.Module:
    while attribute := _wrapped_attribute(module):
        module = getattr(module, attribute)
    return module


def plain_key(module: nn.Module | None, key: str) -> str:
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


def wrapped_key(module: nn.Module, plain: str) -> str:
    """The key that `module.load_state_dict` expects for a plain one, even if the module has no such key."""
    parts: list[str] = []
    current: object = module
    for part in plain.split("."):
        while attribute := _wrapped_attribute(current):
            if attribute in _LEFT_IN_KEYS:
                parts.append(attribute)
            current = getattr(current, attribute)
        parts.append(part)
        current = child_module(current, part)
    return ".".join(parts)


def takes(module: nn.Module, method: str, keyword: str) -> bool:
    """Users' overrides of `state_dict` and `load_state_dict` often leave torch's options out."""
    bound = getattr(module, method)
    if getattr(bound, "__func__", None) is getattr(nn.Module, method):
        return True
    parameters = inspect.signature(bound).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
