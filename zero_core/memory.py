"""How much memory a rank holds for a model, by kind."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist

from zero_core.sharding.base import Sharding
from zero_core.torch_private import tree_leaves

_log = logging.getLogger("zero_core")


def measure(sharding: Sharding, optimizers: Sequence[torch.optim.Optimizer]) -> dict[str, int]:
    """Bytes by kind. Whole storages are counted, so padding, and what a view keeps alive, are too."""
    slots = sharding.slots
    others = [p for p in sharding.module.parameters() if sharding.slot_of(p) is None]
    gradients = [part for slot in slots for part in (slot.grad, slot.local)]
    offloaded = [] if sharding.offload is None else sharding.offload.host.tensors.values()
    return {
        "weights": _held([*(slot.weight for slot in slots), *others]),
        "gradients": _held([*gradients, *sharding.recycler.kept.values(), *offloaded]),
        "master_weights": _held(slot.master for slot in slots),
        "host_copies": _held(sharding.masters.copies.tensors.values()),
        "optimizer_state": _held(tree_leaves([list(optimizer.state.values()) for optimizer in optimizers])),
        "buffers": _held(sharding.module.buffers()),
    }


def log(sharding: Sharding, optimizers: Sequence[torch.optim.Optimizer], moment: str) -> None:
    kinds = measure(sharding, optimizers).items()
    held = ", ".join(f"{kind.replace('_', ' ')} {size / 2**20:.1f} MiB" for kind, size in kinds)
    _log.info("Rank %d holds %s: %s.", dist.get_rank(), moment, held)


def _held(values: Iterable[object]) -> int:
    storages = [value.untyped_storage() for value in values if isinstance(value, torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
