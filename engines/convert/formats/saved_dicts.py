"""Finds the parts of a training state in the dicts that other programs save."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engines.convert.containers.lazy import Lazy
from engines.convert.containers.pickles import Record
from engines.convert.errors import ConversionError
from engines.convert.formats.interface import (
    Imported,
    Source,
    is_optimizer,
    is_state_dict,
)
from engines.convert.formats.source_keys import source_keys
from engines.errors import ConfigError, printable
from engines.torch_private import GROWTH_TRACKER_KEY

_USUAL_KEYS = {
    "model": ("model", "model_state_dict", "state_dict", "model_state", "module", "net", "network"),
    "optimizer": ("optimizer", "optimizer_state_dict", "optimizer_state", "optim", "opt", "optimizer_states"),
    "scheduler": (
        "scheduler",
        "scheduler_state_dict",
        "lr_scheduler",
        "lr_scheduler_state_dict",
        "lr_schedulers",
    ),
}
RESERVED_KEYS = ("model", "optimizer", "scheduler", "loss_scale", "loader", "rng")
_STEP_KEYS = ("step", "global_step", "global_steps", "iteration", "iter_num", "iter")


def from_saved_dict(saved: Any, source: Source) -> Imported:
    """Find the model, optimizer, scheduler and step in a dict that a training script laid out."""
    if is_state_dict(saved) and not source.names_parts:
        return Imported({"model": saved})
    if not isinstance(saved, dict):
        kind = printable(saved.origin) if isinstance(saved, Record) else type(saved).__name__
        raise ConversionError(
            f"{source.path} holds a {kind}, not a state dict or a dict of them. Save a model's state_dict()."
        )
    outer = saved
    inner = next(iter(saved.values())) if len(saved) == 1 else None
    if isinstance(inner, dict) and not is_state_dict(inner) and any(map(is_state_dict, inner.values())):
        # One stateful object around everything, as in DCP's tutorials.
        saved = inner
    rest, state = _with_several_apart(saved, source), {}
    chosen = {"model": source.model, "optimizer": source.optimizer}
    if source.optimizer in saved and source.optimizer not in rest:
        chosen["optimizer"] = "optimizer"
    tests = {"model": is_state_dict, "optimizer": is_optimizer, "scheduler": _is_dict}
    for role, fits in tests.items():
        candidates = {key: _only(value) for key, value in rest.items() if fits(_only(value))}
        key = _choose(role, chosen.get(role), list(candidates), list(saved), source.path)
        if key is not None:
            state[role] = candidates[key]
            del rest[key]
    step = next((rest[key] for key in _STEP_KEYS if _is_count(rest.get(key))), None)
    if isinstance(rest.get("loss_scale"), dict) and "good_steps" in rest["loss_scale"]:
        state["loss_scale"] = rest.pop("loss_scale")
    # Under these keys a resume expects this library's own layouts.
    for key in [key for key in rest if key in RESERVED_KEYS]:
        if (displaced := rest.pop(key)) is not None:
            rest[f"source_{key}"] = displaced
    scalers = [value for value in rest.values() if isinstance(value, dict) and GROWTH_TRACKER_KEY in value]
    if len(scalers) == 1:
        state["loss_scale"] = from_grad_scaler(scalers[0])
    state |= {key: value for key, value in rest.items() if key not in state}
    notes = {"source_keys": places} if (places := source_keys(outer, saved, state)) else {}
    return Imported(state, int(step.compute()) if isinstance(step, Lazy) else step, notes)


def _with_several_apart(saved: dict[Any, Any], source: Source) -> dict[Any, Any]:
    """Lightning has a list of optimizers and one of schedulers, or in a sharded checkpoint counts from 0."""
    rest = dict(saved)
    if "optimizer" not in rest and is_optimizer(rest.get("optimizer_0")) and source.optimizer is None:
        rest["optimizer"] = rest.pop("optimizer_0")
    for role, fits in (("optimizer", is_optimizer), ("scheduler", _is_dict)):
        for key in (*_USUAL_KEYS[role], f"{role}s"):
            several = rest.get(key)
            if not (isinstance(several, list) and len(several) > 1 and all(map(fits, several))):
                continue
            apart = {numbered_key(role, index): each for index, each in enumerate(several)}
            if not apart.keys() & (rest.keys() - {key}):
                del rest[key]
                rest |= apart
    return rest


def numbered_key(kind: str, index: int) -> str:
    """The key for one of several models, optimizers or schedulers, as `ZeroPlugin` has them."""
    return f"{kind}_{index}" if index else kind


def from_grad_scaler(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {"scale": float(saved["scale"]), "good_steps": saved[GROWTH_TRACKER_KEY], "hysteresis": 1}


def _is_dict(value: Any) -> bool:
    return isinstance(value, dict)


def _only(value: Any) -> Any:
    # Lightning keeps optimizers and schedulers in lists.
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _is_count(value: Any) -> bool:
    if isinstance(value, Lazy):
        return value.numel == 1 and bool(value.compute() >= 0)
    return type(value) is int and value >= 0


def _choose(role: str, chosen: str | None, candidates: list[Any], keys: list[Any], path: Path) -> Any:
    if chosen is not None:
        if chosen not in candidates:
            raise ConfigError(f"{path} has no {role} under {chosen!r}. Its keys are {printable(keys)}.")
        return chosen
    usual = [key for key in _USUAL_KEYS[role] if key in candidates]
    if usual or role == "scheduler":
        return next(iter(usual), None)
    if len(candidates) > 1:
        raise ConversionError(
            f"{path} has several entries that could be the {role}: {printable(candidates)}. "
            f"Name one with {role}= (--{role})."
        )
    if not candidates and role == "model":
        raise ConversionError(f"{path} holds no model's state dict. Its keys are {printable(keys)}.")
    return next(iter(candidates), None)


def renamed_optimizer(optimizer: Mapping[str, Any], rename: Any) -> dict[str, Any]:
    return {
        **optimizer,
        "state": {rename(key): value for key, value in optimizer.get("state", {}).items()},
        "param_groups": [
            {**group, "params": [rename(key) for key in group.get("params", ())]}
            for group in optimizer["param_groups"]
        ],
    }
