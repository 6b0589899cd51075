"""A guess at one rank's snapshot, for setting up memory when the ranks cannot be asked for a plan."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn
from torch.optim import Optimizer

from engines.format.table import FileSpec
from engines.runtime.control import Control
from engines.staging.layout import FileLayout
from engines.staging.snapshot import Snapshot, Sources
from engines.state.modules import is_dense
from engines.trees import walk

# Memory that is too small has to be made anew, so the guess errs upward.
_SPARE_SHARE, _SPARE_BYTES, _HEADER_BYTES = 1 / 32, 1 << 20, 200


def forecast(objects: Iterable[object], ranks: int, *, trainable_only: bool) -> Snapshot:
    """It has a size and devices, and cannot be read. No `state_dict()` is called, which may be collective.

    Whether tensors are replicated or sharded, each rank writes about an equal share of them.
    """
    tensors: list[torch.Tensor] = []
    for each in objects:
        if hasattr(type(each), "checkpoint_state"):
            continue  # Only it knows what it would store.
        if isinstance(each, nn.Module):
            tensors += (p for p in each.parameters() if p.requires_grad or not trainable_only)
            tensors += each.buffers()
        elif isinstance(each, Optimizer):
            tensors += (value for _, value in walk(list(each.state.values())))
        elif isinstance(each, torch.Tensor):
            tensors.append(each)
    dense = {id(tensor): tensor for tensor in tensors if is_dense(tensor) and not tensor.is_meta}.values()
    share = sum(tensor.numel() * tensor.itemsize for tensor in dense) / ranks
    size = int(share * (1 + _SPARE_SHARE)) + _HEADER_BYTES * len(dense) + _SPARE_BYTES
    on_each_device = list({tensor.device: tensor for tensor in dense}.values())
    layout = FileLayout(FileSpec(0, size, [], b""), b"", [], deferred=False)
    snapshot = Snapshot([layout], [Sources(on_each_device, [], [], [])], Control())
    snapshot.end()
    return snapshot
