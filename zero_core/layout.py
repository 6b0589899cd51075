"""Where this rank's model lies in the whole one.

A *share* is what tensor parallelism leaves a rank of a parameter. ZeRO treats it as a whole parameter. A
*stage* is the part of the model that one pipeline rank runs. Names here are the plain model's.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from engines.sharding_api import Box, GroupMember, plain_key
from zero_core.topology import Topology


class Share(NamedTuple):
    """This rank's chunk, along `dim`, of a tensor of `shape`."""

    mesh: DeviceMesh
    shape: torch.Size
    dim: int

    @property
    def box(self) -> Box:
        length = self.shape[self.dim]
        chunk = -(-length // self.mesh.size())
        start = min(chunk * self.mesh.get_local_rank(), length)
        offsets, sizes = [0] * len(self.shape), list(self.shape)
        offsets[self.dim], sizes[self.dim] = start, min(chunk, length - start)
        return Box(tuple(offsets), tuple(sizes))

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        box = self.box
        return whole.narrow(self.dim, box.offsets[self.dim], box.sizes[self.dim])

    def distributed(self, local: torch.Tensor) -> Any:
        """`local` as a DTensor, through which gradients flow back."""
        from torch.distributed.tensor import DTensor, Shard

        stride = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(local, self.mesh, [Shard(self.dim)], shape=self.shape, stride=stride)


@dataclass
class Layout:
    """As it is made, it describes a rank that has the whole model."""

    shares: dict[nn.Parameter, Share] = field(default_factory=dict)
    names: dict[nn.Parameter, str] = field(default_factory=dict)
    """Under a pipeline, by its name in the whole model, which for a tie may be another stage's."""
    ties: dict[nn.Parameter, list[int]] = field(default_factory=dict)
    """The stages that hold each parameter that this stage has in common with others."""
    keys: dict[str, str] = field(default_factory=dict)
    """Under a pipeline, each key of the whole state dict, with the first key that has the same value."""
    outline: dict[str, None] = field(default_factory=dict)
    """Under a pipeline, the whole state dict with its metadata, and none of its values."""
    trained: dict[str, bool] = field(default_factory=dict)
    """Under a pipeline, whether each parameter of the whole model has ever been trained."""
    groups: dict[torch.optim.Optimizer, list[list[GroupMember]]] = field(default_factory=dict)
    """Under a pipeline, each optimizer's groups as they were before the split."""

    def room_for(self, param: nn.Parameter) -> int:
        """The most elements that any tensor-parallel rank has of `param`."""
        if (share := self.shares.get(param)) is None or not share.shape.numel():
            return param.numel()
        length = share.shape[share.dim]
        return share.shape.numel() // length * -(-length // share.mesh.size())

    def with_aliases(self, entries: dict[str, Any]) -> dict[str, Any]:
        """Add the keys under which other stages have the same values, so that all see the same ties."""
        if not self.ties:
            return entries
        held = {self.keys.get(key, key): entry for key, entry in entries.items()}
        return {key: held[first] for key, first in self.keys.items() if first in held} | entries


def plain_names(module: nn.Module) -> dict[nn.Parameter, str]:
    return {param: plain_key(module, name) for name, param in module.named_parameters()}


def join_stages(own: Mapping[str, Any], layout: Layout, topology: Topology) -> dict[str, Any]:
    """Every stage's entries, in the whole model's order. Collective."""
    if topology.pp_size == 1:
        return dict(own)
    stages: list[Any] = [None] * topology.pp_size
    dist.all_gather_object(stages, own, topology.pp_host_group)
    joined: dict[str, Any] = {}
    for stage in reversed(stages):
        joined |= stage
    return {key: joined[key] for key in layout.keys if key in joined} | joined
