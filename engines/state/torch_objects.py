"""The load context that also knows modules and optimizers, whose own code plans with the general one."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.optim import Optimizer

from engines.state.module_loading import restore_module
from engines.state.optimizers import restore_optimizer
from engines.state.restore import LoadContext
from engines.state.wrappers import unwrap


class TorchLoadContext(LoadContext):
    def _fill_object(self, live: Any, saved: Any) -> None:
        inner = unwrap(live) if isinstance(live, nn.Module) else live
        if hasattr(type(inner), "restore_state") or not isinstance(live, nn.Module | Optimizer):
            super()._fill_object(inner, saved)
        elif isinstance(live, nn.Module):
            restore_module(live, live.state_dict(), saved, self)
        else:
            restore_optimizer(live, saved, self)
