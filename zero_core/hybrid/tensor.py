"""Tensor parallelism, by PyTorch's styles.

The styles put DTensors in the place of parameters. Here each parameter is put back, now holding this rank's
share, and its module makes a DTensor of it whenever it is read as an attribute. So ties and optimizers keep
their parameters, and every ZeRO stage sees plain ones.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

from zero_core.errors import ZeroError
from zero_core.hybrid.plan import SUMMED, Style
from zero_core.layout import Share
from zero_core.torch_private import buffer_table, parameter_table, tree_map_only


class _View(NamedTuple):
    """How one module reads one tensor. With no `placement`, it expects a whole plain one."""

    mesh: DeviceMesh
    share: Share | None
    placement: Placement | None
    summed: bool

    def of(self, local: torch.Tensor) -> Any:
        if self.share is None:
            tensor = DTensor.from_local(local, self.mesh, [Replicate()])
        else:
            tensor = self.share.distributed(local)
        if self.placement is None:
            return tensor.full_tensor(grad_placements=[Partial()] if self.summed else None)
        # The two differ where tied modules have different styles.
        same = tensor.placements == (self.placement,)
        return tensor if same else tensor.redistribute(placements=[self.placement])


def check_placement(name: str, tensor: Any, mesh: DeviceMesh) -> None:
    if mesh.size() == 1 or tensor.device_mesh.mesh.tolist() != mesh.mesh.tolist():
        raise ZeroError(
            f"{name} is a DTensor already, on ranks that see different batches. Give configure() the model "
            'before any sharding. For experts, set zero.tp_size and place them on zero.mesh["tp"], or keep '
            "them out of this model and save them through `extra`."
        )
    if type(tensor.placements[0]) not in (Shard, Replicate):
        raise ZeroError(f"{name} is placed as {tensor.placements[0]}. Use Shard or Replicate.")


@torch.no_grad()
def parallelize(
    model: nn.Module,
    styles: Mapping[nn.Module, Style],
    optimizers: Sequence[torch.optim.Optimizer],
    mesh: DeviceMesh,
) -> dict[nn.Parameter, Share]:
    """Apply `styles`, and turn every DTensor among the parameters into a share."""
    places = [
        (f"{prefix}.{key}".lstrip("."), owner, table, key, tensor)
        for prefix, owner in model.named_modules()
        for table in (parameter_table(owner), buffer_table(owner))
        for key, tensor in table.items()
        if tensor is not None
    ]
    summed = {part for module, style in styles.items() if style == SUMMED for part in module.modules()}
    for module, style in styles.items():
        if not isinstance(style, str):
            parallelize_module(module, mesh, style, src_data_rank=None)
    shares: dict[Any, Share] = {}
    plain: dict[Any, Any] = {}
    for name, owner, table, key, old in places:
        if not isinstance(new := table[key], DTensor):
            continue
        check_placement(name, new, mesh)
        if isinstance(placement := new.placements[0], Shard) and old not in shares:
            if table is buffer_table(owner):
                raise ZeroError(f"the buffer {name} is split between ranks. Make it a frozen parameter.")
            shares[old] = Share(mesh, new.shape, placement.dim % new.ndim)
        if isinstance(old, DTensor) and old not in plain:
            local = old.to_local().detach()
            plain[old] = local if table is buffer_table(owner) else nn.Parameter(local, old.requires_grad)
    for _, owner, table, key, old in places:
        new = table[key]
        wanted = new.placements[0] if isinstance(new, DTensor) else None
        adds_up = owner in summed and table is parameter_table(owner)
        if wanted is not None or old in shares or adds_up:
            table[key] = plain.get(old, old)
            _show(owner, key, _View(mesh, shares.get(old), wanted, adds_up))
    for param, share in shares.items():
        if param not in plain:
            param.grad = None
            param.data = share.of(param.detach()).clone(memory_format=torch.contiguous_format)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [plain.get(param, param) for param in group["params"]]
        for old in [param for param in optimizer.state if param in plain]:
            state = optimizer.state.pop(old)
            optimizer.state[plain[old]] = tree_map_only(DTensor, DTensor.full_tensor, state)
    return {plain.get(param, param): share for param, share in shares.items()}


def _show(owner: nn.Module, key: str, view: _View) -> None:
    if "_tp_views" not in vars(owner):
        vars(owner)["_tp_views"] = {}
        base: Any = type(owner)
        owner.__class__ = _viewing(base)
    vars(owner)["_tp_views"][key] = view


@functools.cache
def _viewing(base: Any) -> type[nn.Module]:
    def read(self: nn.Module, name: str) -> Any:
        value = base.__getattr__(self, name)
        view = vars(self).get("_tp_views", {}).get(name)
        # At stage 3 a parameter is FSDP2's own DTensor, except while its block runs.
        return value if view is None or isinstance(value, DTensor) else view.of(value)

    return type(base.__name__, (base,), {"__getattr__": read, "__module__": base.__module__})
