"""Warnings about set-ups that run, but not as their author meant."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from engines.sharding_api import ZeroConfig
from zero_core.errors import ZeroWarning
from zero_core.optimizer import ZeroOptimizer
from zero_core.torch_private import has_scheduler

_FP16_KEYS = (
    *("initial_scale", "min_scale", "max_scale"),
    *("growth_factor", "backoff_factor", "growth_interval", "hysteresis"),
)


def warn_of_idle_keys(config: ZeroConfig) -> None:
    """A warning, not an error, so that one file serves while its stage or precision is varied."""
    needs = {
        "stage 3": (config.stage == 3, ("wrap", "reshard_after_forward")),
        "stage 1 or 2": (config.stage in (1, 2), ("overlap_allgather",)),
        "stage 0, 1 or 2": (config.stage < 3, ("overlap_communication",)),
        "precision fp16": (config.precision == "fp16", _FP16_KEYS),
        "precision bf16 or fp16": (config.precision != "fp32", ("master_weights", "cast_inputs")),
    }
    for need, (met, keys) in needs.items():
        idle = [f"zero.{key}" for key in keys if getattr(config, key) != ZeroConfig.model_fields[key].default]
        if idle and not met:
            warnings.warn(f"{', '.join(idle)}: no effect without {need}.", ZeroWarning, stacklevel=3)


def warn_of_unsaved_scheduler(state: Mapping[str, Any], wrapped: Mapping[ZeroOptimizer, Optimizer]) -> None:
    """`wrapped` has the user's own optimizer behind each that `configure` returned."""
    if any("sched" in str(key).lower() or hasattr(value, "last_epoch") for key, value in state.items()):
        return
    wrappers = [value for value in state.values() if isinstance(value, ZeroOptimizer)]
    if any(has_scheduler(o) for each in wrappers for o in (each, wrapped.get(each, each))):
        warnings.warn(
            "the optimizer has a scheduler that is not being saved, so a resume would start its schedule "
            'again. Give it to configure(), or pass {"scheduler": scheduler} to save() and resume().',
            ZeroWarning,
            stacklevel=4,
        )
