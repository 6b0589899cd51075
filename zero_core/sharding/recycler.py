"""Reuse of host memory from one step to the next."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from zero_core.torch_private import memory_is_shared


class Recycler:
    """The CPU has no caching allocator, and the first touch of fresh pages costs more than filling them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.kept: dict[Hashable, torch.Tensor] = {}

    def empty(self, key: Hashable | None, size: int, dtype: torch.dtype) -> torch.Tensor:
        """The memory last given out under `key`, unless some tensor still uses it. None keeps nothing."""
        if key is None or self._device.type != "cpu" or not size:
            return torch.empty(size, dtype=dtype, device=self._device)
        needed, kept = size * dtype.itemsize, self.kept.get(key)
        if kept is None or len(kept) < needed or memory_is_shared(kept):
            kept = self.kept[key] = torch.empty(needed, dtype=torch.uint8, device=self._device)
        return kept[:needed].view(dtype)
