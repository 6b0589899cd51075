"""From the whole model to this rank's part of it. The checks come first, so a refusal changes nothing."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from engines.sharding_api import GroupMember, ParameterIndex, ZeroConfig, is_dtensor, map_leaves, plain_key
from zero_core import precision
from zero_core.errors import ZeroError, ZeroWarning
from zero_core.hybrid import batches, plan, tensor
from zero_core.hybrid.generators import Generators
from zero_core.hybrid.split import Split, plan_split
from zero_core.hybrid.stage import Stage
from zero_core.layout import Layout, plain_names
from zero_core.sharding.cuts import Cut, finest_cut
from zero_core.topology import Topology

Optimizers = Sequence[torch.optim.Optimizer]


def arrange(
    model: nn.Module,
    given: Optimizers,
    tp_plan: Mapping[str, Any] | None,
    pipeline: Any,
    config: ZeroConfig,
    topology: Topology,
) -> tuple[Layout, Stage | None]:
    """Split `model` and its optimizers in place, along the tensor and pipeline axes. Collective."""
    if topology.pp_size > 1 and config.stage == 3:
        raise ZeroError(
            "stage 3 would gather every weight again for each micro-batch, so it does not work with "
            "zero.pp_size. Use stage 1, with zero.tp_size if a pipeline stage is too large for one rank."
        )
    if topology.tp_size > 1 and config.use_fp8:
        raise ZeroError("zero.use_fp8 does not work with zero.tp_size. Turn one of them off.")
    if topology.tp_size > 1 and config.fp8_communication:
        raise ZeroError(
            "under zero.fp8_communication, tensor-parallel ranks would round the gradients of their common "
            'weights differently. With zero.tp_size, use zero.communication_dtype="bf16" in its place.'
        )
    styles = plan.resolve(model, tp_plan, topology.tp_size) if topology.tp_size > 1 else {}
    split = plan_split(model, pipeline, topology.pp_size) if topology.pp_size > 1 else None
    _check_optimizers(model, given, styles, split)
    _share_values(model, topology)
    layout = Layout()
    if topology.tp_size > 1:
        layout.shares = tensor.parallelize(model, styles, given, topology.mesh["tp"])
        _share_generators(topology)
    if split is None:
        _watch_first_batch(model, topology)
        return layout, None
    _note_whole(layout, model, given)
    for name, param in model.named_parameters():
        if len(stages := split.holders[name]) > 1 and topology.pp_rank in stages:
            layout.ties[param] = stages
    stage = Stage(model, split, topology.pp_rank, topology.device)
    _keep_only(set(model.parameters()), given)
    return layout, stage


def _check_optimizers(
    model: nn.Module, given: Optimizers, styles: Mapping[nn.Module, plan.Style], split: Split | None
) -> None:
    cut_up = {param for param in model.parameters() if is_dtensor(param)}
    for module, style in styles.items():
        is_users = not isinstance(style, str) and not type(style).__module__.startswith("torch.")
        if is_users or isinstance(style, ColwiseParallel | RowwiseParallel):
            cut_up.update(module.parameters())
    for optimizer in given:
        kind, cut = type(optimizer).__name__, finest_cut(optimizer)
        held = {param for group in optimizer.param_groups for param in group["params"]}
        if cut is not Cut.ELEMENTWISE and not held.isdisjoint(cut_up):
            raise ZeroError(
                f"tensor parallelism gives {kind} parts of parameters, which needs an elementwise optimizer. "
                f'If it is one, set `optimizer.zero_sharding = "{Cut.ELEMENTWISE}"`; otherwise use another '
                "for the modules in tp_plan."
            )
        if split is not None and cut not in (Cut.ELEMENTWISE, Cut.PER_PARAMETER):
            raise ZeroError(
                f"a pipeline gives {kind} only one stage's parameters, so it must treat each by itself. If "
                f'it does, set `optimizer.zero_sharding = "{Cut.PER_PARAMETER}"`; otherwise use another.'
            )


@torch.no_grad()
def _share_values(model: nn.Module, topology: Topology) -> None:
    """Give the first replica rank 0's values. ZeRO passes them on to the others."""
    if topology.data_rank:
        return
    for value in (*filter(precision.is_plain, model.parameters()), *model.buffers()):
        if value.is_meta or is_dtensor(value) or value.layout != torch.strided or not value.numel():
            continue
        copy = value.detach().to(topology.device).flatten().clone(memory_format=torch.contiguous_format)
        for group in topology.model_groups:
            dist.broadcast(copy.view(torch.uint8), group=group, group_src=0)
        if not torch.equal(received := copy.view(value.shape).to(value.device), value):
            value.copy_(received)


def _share_generators(topology: Topology) -> None:
    """Tensor-parallel ranks repeat some work, and would part ways if they drew different dropout masks."""
    states = [Generators.now(topology.device)]
    dist.broadcast_object_list(states, group=topology.tp_group, group_src=0)
    states[0].restore(topology.device)


def _watch_first_batch(model: nn.Module, topology: Topology) -> None:
    # Only a warning, since a plan may take an input that is split already.
    def check(module: nn.Module, args: Any, kwargs: Any) -> None:
        handle.remove()
        if not batches.is_shared((args, kwargs), topology):
            warnings.warn(batches.SAME_BATCH, ZeroWarning, stacklevel=2)

    handle = model.register_forward_pre_hook(torch.compiler.disable(check), with_kwargs=True)


def _note_whole(layout: Layout, model: nn.Module, given: Optimizers) -> None:
    names = layout.names = plain_names(model)
    layout.trained = {name: param.requires_grad for param, name in names.items()}
    state = ParameterIndex(model).state_dict(model)
    layout.outline = map_leaves(state, lambda _: None)
    for key, value in state.items():
        plain = plain_key(model, key)
        layout.keys[plain] = names.get(value, plain) if isinstance(value, nn.Parameter) else plain

    def member(param: nn.Parameter) -> GroupMember:
        shape = layout.shares[param].shape if param in layout.shares else param.shape
        return GroupMember(names[param], tuple(shape), param.requires_grad)

    for optimizer in given:
        layout.groups[optimizer] = [
            [member(param) for param in group["params"] if precision.is_plain(param)]
            for group in optimizer.param_groups
        ]


def _keep_only(kept: set[nn.Parameter], given: Optimizers) -> None:
    for optimizer in given:
        for group in optimizer.param_groups:
            places = [at for at, p in enumerate(group["params"]) if p in kept and precision.is_plain(p)]
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = [group[key][at] for at in places]
        for param in [p for p in optimizer.state if isinstance(p, torch.Tensor) and p not in kept]:
            del optimizer.state[param]
