"""torch's first FSDP, `FullyShardedDataParallel`, whose optimizers see slices of flattened parameters."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from engines.state.module_parts import ModuleParts
from engines.torch_private import is_flattened

_FIRST = 64
_FSDP = "torch.distributed.fsdp"  # No wrapper can exist before its slow import.


def _wrappers(module: nn.Module) -> list[Any]:
    fsdp = sys.modules.get(_FSDP)
    return [] if fsdp is None else fsdp.FullyShardedDataParallel.fsdp_modules(module)


def has_slices(optimizer: Optimizer, modules: Iterable[nn.Module]) -> bool:
    """Whether its state is each rank's own. `modules` are those of the same state."""
    if _FSDP not in sys.modules or not any(
        is_flattened(parameter) for group in optimizer.param_groups for parameter in group["params"][:_FIRST]
    ):
        return False
    strategies = {wrapper.sharding_strategy.name for module in modules for wrapper in _wrappers(module)}
    return strategies != {"NO_SHARD"}


def unsupported(module: nn.Module, parts: ModuleParts) -> str | None:
    if _FSDP not in sys.modules or not parts.has(sys.modules[_FSDP].FullyShardedDataParallel):
        return None
    advice = "Use StateDictType.SHARDED_STATE_DICT"
    for wrapper in _wrappers(module)[:1]:
        settings = wrapper.get_state_dict_type(wrapper)
        if settings.state_dict_type.name == "LOCAL_STATE_DICT":
            return f"FSDP's (FullyShardedDataParallel's) local state dict has no parameters' names. {advice}"
        if getattr(settings.state_dict_config, "rank0_only", False) and wrapper.world_size > 1:
            return f"with rank0_only, FSDP (FullyShardedDataParallel) has a state dict on one rank. {advice}"
    return None
