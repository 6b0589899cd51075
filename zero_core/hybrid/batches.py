"""A batch as micro-batches, and the check that the ranks of one replica have the same one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from engines.sharding_api import is_dtensor
from zero_core.errors import ZeroError
from zero_core.sharding.base import Sharding
from zero_core.topology import Topology
from zero_core.torch_private import tree_leaves, tree_map_only

LossFn = Callable[[Any, Any], torch.Tensor]

SAME_BATCH = (
    "the tensor-parallel and pipeline ranks of one replica were given different batches. Use "
    "zero.prepare_dataloader(), or split the data by zero.data_rank and zero.data_size, and draw a "
    "batch's random parts in the dataset or its collate_fn."
)


def split(batch: Any, most: int) -> list[Any]:
    """As many equal micro-batches as divide the batch, up to `most`."""
    if isinstance(most, bool) or not isinstance(most, int) or most < 1:
        raise ZeroError(f"micro_batches must be a whole number from 1 up, not {most!r}.")
    if isinstance(batch, Mapping):
        batch = dict(batch)
    elif not isinstance(batch, torch.Tensor | tuple | list):
        raise ZeroError(f"pipeline_step takes a dict, a tuple or a tensor, not a {type(batch).__name__}.")
    lengths = {len(leaf) for leaf in tree_leaves(batch) if _has_rows(leaf)}
    if len(lengths) != 1 or 0 in lengths:
        raise ZeroError(
            "pipeline_step splits a batch along the first dimension of its tensors, which must be the same "
            f"for all, and not 0. This batch has {sorted(lengths) or 'no tensors'}."
        )
    rows = lengths.pop()
    size = rows // max(count for count in range(1, min(most, rows) + 1) if rows % count == 0)

    def part(start: int) -> Any:
        return tree_map_only(_has_rows, lambda tensor: tensor[start : start + size], batch)

    return [part(start) for start in range(0, rows, size)]


def loss_of(model: Callable[..., Any], micro: Any, loss_fn: LossFn | None) -> torch.Tensor:
    target: Any
    if isinstance(micro, dict):
        output, target = model(**micro), micro
    elif isinstance(micro, torch.Tensor):
        output, target = model(micro), micro
    else:
        output, target = model(*(micro[:-1] or micro)), micro[-1]
    loss = getattr(output, "loss", output) if loss_fn is None else loss_fn(output, target)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise ZeroError(
            "pipeline_step needs a loss of one element: from loss_fn(output, target), or without loss_fn "
            f"the model's output or its `loss`. It got {getattr(loss, 'shape', type(loss).__name__)}."
        )
    return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))


def accumulate(losses: Sequence[Callable[[], torch.Tensor]], sharding: Sharding) -> torch.Tensor:
    """A pipeline of one stage, so that the same loop runs in every layout."""
    results = []
    for number, compute in enumerate(losses, 1):
        # Holding gradients back would undo what stages 2 and 3 save.
        with sharding.no_sync() if number < len(losses) and sharding.config.stage < 2 else nullcontext():
            loss = compute()
            if torch.is_grad_enabled():
                sharding.backward(loss / len(losses))
        results.append(loss.detach())
    return torch.stack(results).mean()


def is_shared(batch: Any, topology: Topology) -> bool:
    """Whether all ranks of this replica have the same tensors in `batch`. Collective among them."""
    digest = xxhash.xxh3_64()
    for leaf in tree_leaves(batch):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not is_dtensor(leaf):
            flat = leaf.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            digest.update(flat.view(torch.uint8).numpy().data)
    code = digest.intdigest() >> 1
    extremes = torch.tensor([code, -code], device=topology.device)
    for group in topology.model_groups:
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    return not extremes.sum()


def _has_rows(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0
