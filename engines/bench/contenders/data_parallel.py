"""Each way to train one model on several ranks, as a backward pass and an update."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from engines.bench.harness.model import Gpt
from zero_core import ZeroPlugin

_ADAMW: dict[str, Any] = {"lr": 3e-4, "fused": True}


@dataclass
class Wrapped:
    forward: Callable[[torch.Tensor], torch.Tensor]
    backward: Callable[[torch.Tensor], object]
    update: Callable[[], object]
    close: Callable[[], object] = lambda: None


def _plain(model: nn.Module, optimizer: torch.optim.Optimizer) -> Wrapped:
    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return Wrapped(model, torch.Tensor.backward, update)


def _zero(model: Gpt, options: dict[str, Any], *, stage: int) -> Wrapped:
    plugin = ZeroPlugin(stage=stage, **options)
    wrapped = _plain(*plugin.configure(model, torch.optim.AdamW(model.parameters(), **_ADAMW)))
    wrapped.close = plugin.close
    return wrapped


def _ddp(model: Gpt, options: dict[str, Any], *, sharded_optimizer: bool) -> Wrapped:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if not sharded_optimizer:
        return _plain(parallel, torch.optim.AdamW(model.parameters(), **_ADAMW))
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **_ADAMW
    )
    return _plain(parallel, optimizer)


def _fsdp2(model: Gpt, options: dict[str, Any], *, reshard: bool) -> Wrapped:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(model.tokens.device.type, (torch.distributed.get_world_size(),))
    for block in model.blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    return _plain(model, torch.optim.AdamW(model.parameters(), **_ADAMW))


def _deepspeed(model: Gpt, options: dict[str, Any], *, stage: int) -> Wrapped:
    import deepspeed

    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")

    # Its default buckets are far larger than this model, and would only be wasted memory.
    elements = sum(parameter.numel() for parameter in model.parameters())
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": elements,
            "allgather_bucket_size": elements,
        },
    }
    optimizer = torch.optim.AdamW(model.parameters(), **_ADAMW)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    return Wrapped(engine, engine.backward, engine.step, engine.destroy)


CONTENDERS: dict[str, Callable[[Gpt, dict[str, Any]], Wrapped]] = {
    **{f"zero-{stage}": partial(_zero, stage=stage) for stage in range(4)},
    "ddp": partial(_ddp, sharded_optimizer=False),
    "zero-redundancy": partial(_ddp, sharded_optimizer=True),
    "fsdp2": partial(_fsdp2, reshard=True),
    "fsdp2-no-reshard": partial(_fsdp2, reshard=False),
    **{f"deepspeed-{stage}": partial(_deepspeed, stage=stage) for stage in (1, 2, 3)},
}
