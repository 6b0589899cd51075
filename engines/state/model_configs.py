"""The configs of a Hugging Face or PEFT model, which are kept in the manifest's notes."""

from __future__ import annotations

import json
from typing import Any

from torch import nn

from engines.state.wrappers import unwrap

CONVERSIONS_ATTRIBUTE = "_weight_conversions"
"""Where transformers notes how `from_pretrained` has renamed and fused a model's weights."""


def model_configs(module: nn.Module) -> dict[str, Any]:
    """What `from_pretrained` needs beside the weights."""
    module, notes = unwrap(module), dict[str, Any]()
    adapters = getattr(module, "peft_config", None)
    if isinstance(adapters, dict):
        notes["peft_config"] = {name: config.to_dict() for name, config in adapters.items()}
        notes |= _adapter_states(module, several=len(adapters) > 1)
        module = getattr(module, "get_base_model", lambda: module)()
    config = getattr(module, "config", None)
    if config is not None and hasattr(config, "to_json_string") and hasattr(module, "save_pretrained"):
        architecture = next(cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch."))
        # Building the JSON takes milliseconds, which would be most of a deferred save's stall.
        notes["hf_config"] = {**_as_json(config), "architectures": [architecture.__name__]}
        known = [cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers.models.")]
        if known and known[0] is not architecture:
            notes["hf_class"] = known[0].__name__
        notes |= conversions_of(module)
        if (generation := getattr(module, "generation_config", None)) is not None:
            notes["generation_config"] = _as_json(generation)
    described: dict[str, Any] = json.loads(json.dumps(notes, default=_jsonable), parse_constant=_non_finite)
    return described


def conversions_of(model: nn.Module) -> dict[str, Any]:
    used = getattr(model, CONVERSIONS_ATTRIBUTE, None)
    return {"hf_conversions": [describe_conversion(each) for each in used]} if used else {}


def describe_conversion(conversion: Any) -> list[Any]:
    return [conversion.source_patterns, conversion.target_patterns, getattr(conversion, "scope_prefix", None)]


def _adapter_states(module: nn.Module, *, several: bool) -> dict[str, Any]:
    """A merge on export takes the adapters that are active, and must not add one twice."""
    merged = {name for part in module.modules() for name in vars(part).get("merged_adapters", ())}
    notes: dict[str, Any] = {"peft_merged": merged} if merged else {}
    if several and (active := getattr(module, "active_adapters", None)) is not None:
        notes["peft_active"] = active() if callable(active) else active
    return notes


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
