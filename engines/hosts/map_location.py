"""`map_location`, for hosts that load as `torch.load` does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from engines.trees import map_leaves

MapLocation = str | int | torch.device | dict[str, str] | Callable[[Any, str], Any] | None


def moved(state: Any, map_location: MapLocation) -> Any:
    """Apply `torch.load`'s argument. A checkpoint records no devices, so all tensors come from `"cpu"`."""
    if callable(map_location):
        probe = map_location(torch.UntypedStorage(0), "cpu")
        device = torch.device("cpu") if probe is None else probe.device
    else:
        where = map_location.get("cpu") if isinstance(map_location, dict) else map_location
        device = torch.device("cpu" if where is None else where)
    copies: dict[int, torch.Tensor] = {}

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and id(leaf) not in copies:
            copies[id(leaf)] = leaf.to(device)
        return copies.get(id(leaf), leaf)

    return state if device.type == "cpu" else map_leaves(state, move)
