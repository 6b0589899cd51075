"""The global generators as one value, to copy to other ranks or to put back."""

from __future__ import annotations

import random
from typing import Any, NamedTuple

import numpy as np
import torch


class Generators(NamedTuple):
    python: Any
    numpy: Any
    host: torch.Tensor
    accelerator: torch.Tensor | None

    @classmethod
    def now(cls, device: torch.device) -> Generators:
        own = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state()
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), own)

    def restore(self, device: torch.device) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.host)
        if self.accelerator is not None:
            torch.get_device_module(device).set_rng_state(self.accelerator)

    def same_as(self, other: Generators) -> bool:
        return self.python == other.python and all(map(np.array_equal, self._arrays(), other._arrays()))

    def _arrays(self) -> list[Any]:
        return [*self.numpy, self.host, self.accelerator]
