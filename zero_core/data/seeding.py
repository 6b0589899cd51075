"""Gives each sample its own random numbers, whichever process loads it and whatever was loaded before."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import get_worker_info


def derive_seed(*parts: int | str) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def seed_generators(*parts: int | str) -> None:
    seed = derive_seed(*parts)
    # torch.manual_seed would reseed every GPU too. torch and numpy make the same stream of the same 32 bits.
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 32)
    random.seed(seed)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Loading in the trainer's own process leaves its generators as they were, as a worker would."""
    if get_worker_info() is not None:
        yield
        return
    saved = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(saved[0])
        np.random.set_state(saved[1])
        random.setstate(saved[2])


@dataclass
class WorkerStart:
    """Shows code in a worker the user's dataset in `get_worker_info()`, in place of our wrapper."""

    then: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.then is not None:
            self.then(worker)
