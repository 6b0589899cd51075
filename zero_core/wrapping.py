"""From a plain model to a sharded one. The checks come first, so that a refusal changes nothing."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from engines.sharding_api import ZeroConfig, is_dtensor
from zero_core import collectives, precision, torch_private
from zero_core.errors import ZeroError
from zero_core.inner import Inner
from zero_core.layout import Layout, plain_names
from zero_core.loss_scale import LossScale
from zero_core.sharding.base import Sharding
from zero_core.sharding.cuts import Cut
from zero_core.sharding.flat.sharding import FlatSharding
from zero_core.topology import Topology

_configured: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_shardings: weakref.WeakSet[Sharding] = weakref.WeakSet()


def is_configured(module: nn.Module) -> bool:
    params = list(module.parameters(recurse=False))
    return module in _configured or any(each.slot_of(param) for each in _shardings for param in params)


def check(
    module: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    cuts: Sequence[Cut],
    config: ZeroConfig,
    topology: Topology,
) -> None:
    """Refuse, on every rank, what cannot be trained right. Collective."""
    if config.stage == 3:
        torch_private.check(stage_3=True)
    for part in module.modules():
        if isinstance(part, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise ZeroError(
                f"ZeRO takes the place of {type(part).__name__}. Give configure() the plain model."
            )
    for name, param in module.named_parameters():
        if is_dtensor(param):
            from zero_core.hybrid.tensor import check_placement

            check_placement(name, param, topology.mesh["tp"])
        else:
            _check_parameter(name, param, config)
    _check_separate(module)
    names = {param: name for name, param in module.named_parameters()}
    for optimizer, cut in zip(optimizers, cuts, strict=True):
        _check_optimizer(optimizer, cut, names, config)
    _check_same(module, optimizers, names, config, topology)


def shard(
    module: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    cuts: Sequence[Cut],
    config: ZeroConfig,
    topology: Topology,
    loss_scale: LossScale | None,
    layout: Layout,
) -> Sharding:
    """Give all ranks the first one's weights and buffers, and cut them. Collective."""
    unfilled = any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
    _place_buffers(module, topology.device)
    collectives.broadcast([*filter(precision.is_plain, module.parameters()), *module.buffers()], topology)
    for part in module.modules():
        if not all(map(precision.is_plain, part.parameters(recurse=False))):
            part.to(topology.device)
    names, training = layout.names or plain_names(module), bool(optimizers)
    loss_scale = loss_scale if training else None
    sharding: Sharding
    if config.stage == 3 and topology.shard_size > 1:
        from zero_core.sharding.fsdp.sharding import FullSharding

        sharding = FullSharding(module, config, topology, loss_scale, names, training, layout)
    else:
        by_parameter = _cut_by_parameter(module, optimizers, cuts, config.stage)
        # Stages would choose different owners for a parameter that they have in common.
        by_parameter |= {p: Cut.NONE for p in layout.ties if by_parameter.get(p) is Cut.PER_PARAMETER}
        sharding = FlatSharding(module, config, topology, loss_scale, names, by_parameter, training, layout)
    sharding.unfilled = unfilled
    _configured.update(
        part for part in module.modules() if any(map(precision.is_plain, part.parameters(False)))
    )
    _shardings.add(sharding)
    return sharding


def _cut_by_parameter(
    module: nn.Module, optimizers: Sequence[torch.optim.Optimizer], cuts: Sequence[Cut], stage: int
) -> dict[nn.Parameter, Cut]:
    coarsest = list(Cut).index
    # A parameter that no optimizer has may yet be added to any of them.
    default = max(cuts, key=coarsest, default=Cut.ELEMENTWISE if stage else Cut.NONE)
    needs: dict[nn.Parameter, list[Cut]] = {param: [] for param in module.parameters()}
    for optimizer, cut in zip(optimizers, cuts, strict=True):
        for group in optimizer.param_groups:
            for param in group["params"]:
                needs[param].append(cut)
    return {param: max(need, key=coarsest, default=default) for param, need in needs.items()}


def _check_parameter(name: str, param: nn.Parameter, config: ZeroConfig) -> None:
    if nn.parameter.is_lazy(param):
        raise ZeroError(f"{name} has no shape yet. Run one forward pass before configure().")
    if param.layout != torch.strided:
        raise ZeroError(f"{name} is sparse, and ZeRO keeps weights dense. Use a dense parameter.")
    if param.is_meta and config.stage < 3:
        raise ZeroError(
            f"{name} is on the meta device, but at stage {config.stage} every rank holds all the weights. "
            "Make the model on a real device, or use stage 3."
        )
    if param.requires_grad and not precision.is_plain(param):
        raise ZeroError(
            f"{name} is a {type(param).__name__} of {param.dtype}, and ZeRO trains only plain floating "
            "parameters. Freeze it, or make it an nn.Parameter."
        )


def _check_separate(module: nn.Module) -> None:
    """Two parameters on one memory would each get a place of their own, and part ways."""
    runs = sorted(
        (str(p.device), p.data_ptr(), p.data_ptr() + (p.nbytes if p.is_contiguous() else 1), name)
        for name, p in module.named_parameters()
        if precision.is_plain(p) and p.numel() and not p.is_meta
    )
    for (device, _, stop, first), (other_device, start, _, second) in itertools.pairwise(runs):
        if device == other_device and start < stop:
            raise ZeroError(
                f"{first} and {second} are two parameters on the same memory. To tie them, assign the "
                "parameter itself (b.weight = a.weight); otherwise clone one."
            )


def _check_optimizer(
    optimizer: torch.optim.Optimizer, cut: Cut, names: dict[nn.Parameter, str], config: ZeroConfig
) -> None:
    kind = type(optimizer).__name__
    if Inner.is_taken(optimizer):
        raise ZeroError(f"this {kind} has been given to configure() before. Make a new one.")
    if isinstance(optimizer, torch.optim.LBFGS) and config.precision == "fp16":
        raise ZeroError("LBFGS cannot skip a step in which fp16 overflows. Use bf16 or fp32.")
    for number, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if param not in names:
                raise ZeroError(
                    f"group {number} of {kind} has a parameter of shape {tuple(param.shape)} that is not in "
                    "the model. Build the optimizer from this model; for one optimizer over several models, "
                    "put them in an nn.ModuleDict and configure that."
                )
    if config.precision == "fp16" and not config.master_weights:
        eps = min((g["eps"] for g in optimizer.param_groups if isinstance(g.get("eps"), float)), default=1.0)
        if torch.tensor(eps, dtype=torch.float16) == 0:
            raise ZeroError(
                f"{kind}'s eps of {eps:g} is 0 in fp16, so without master weights a step divides by zero. "
                "Keep zero.master_weights, use bf16, or raise eps to 1e-4."
            )


def _check_same(
    module: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    names: dict[nn.Parameter, str],
    config: ZeroConfig,
    topology: Topology,
) -> None:
    if topology.world_group.size() == 1:
        return
    facts = [f"zero.{key} = {value!r}" for key, value in config if key != "verbose"]
    facts += [
        f"{name} as {tensor.dtype} {tuple(tensor.shape)}"
        + (", trainable" if tensor.requires_grad else "")
        + (", on the meta device" if tensor.is_meta else "")
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
    ]
    for optimizer in optimizers:
        for number, group in enumerate(optimizer.param_groups):
            facts += [f"{names[p]} in group {number} of {type(optimizer).__name__}" for p in group["params"]]
    first: list[list[str]] = [facts]
    dist.broadcast_object_list(first, group=topology.world_group, group_src=0)
    pairs = itertools.zip_longest(first[0], facts, fillvalue="nothing")
    difference = next((pair for pair in pairs if pair[0] != pair[1]), None)
    odd_one = torch.tensor(0 if difference is None else topology.rank, device="cpu")
    dist.all_reduce(odd_one, dist.ReduceOp.MAX, topology.world_group)
    if rank := int(odd_one):
        found = [difference]
        dist.broadcast_object_list(found, group=topology.world_group, group_src=rank)
        expected, other = found[0] or ("", "")
        raise ZeroError(
            f"every rank must configure the same model in the same way, but where rank 0 has {expected}, "
            f"rank {rank} has {other}."
        )


def _place_buffers(module: nn.Module, device: torch.device) -> None:
    """Move buffers to the device. A meta one gets memory, and values if no load will bring any."""
    places = [
        _Place(owner, name, buffer)
        for owner in module.modules()
        for name, buffer in torch_private.buffer_table(owner).items()
        if buffer is not None
    ]
    moved = {
        buffer: _mark(torch.empty_like(buffer, device=device), 0) if buffer.is_meta else buffer.to(device)
        for buffer in dict.fromkeys(place.buffer for place in places)
    }
    for owner, name, buffer in places:
        torch_private.buffer_table(owner)[name] = moved[buffer]
    saved = {buffer for owner, name, buffer in places if torch_private.is_persistent(owner, name)}
    unsaved = [place for place in places if place.buffer.is_meta and place.buffer not in saved]
    if unknown := _initialise(module, unsaved, device):
        # Or a second `configure` would take the marks for values.
        for owner, name, buffer in places:
            torch_private.buffer_table(owner)[name] = buffer
        raise ZeroError(
            f"the buffer {unknown[0].name} of {type(unknown[0].owner).__name__} is on the meta device and is "
            "not persistent, so no checkpoint can fill it. Give it its value before configure()."
        )


class _Place(NamedTuple):
    owner: nn.Module
    name: str
    buffer: torch.Tensor


def _mark(buffer: torch.Tensor, integer: int) -> torch.Tensor:
    return buffer.fill_(torch.nan if buffer.is_floating_point() or buffer.is_complex() else integer)


@torch.no_grad()
def _initialise(model: nn.Module, places: list[_Place], device: torch.device) -> list[_Place]:
    """Hugging Face models know how to compute a rotary table anew. Returns the buffers that they do not set.

    No integer can mark what is unset, so it is done twice: only what was set comes out the same.
    """
    initialisers: dict[nn.Module, Any] = {
        owner: part._init_weights  # noqa: SLF001
        for part in (model.modules() if places else ())
        if hasattr(type(part), "_init_weights")
        for owner in part.modules()
    }

    def attempt(integer: int) -> list[torch.Tensor]:
        marked = {p.buffer: _mark(torch.empty_like(p.buffer, device=device), integer) for p in places}
        for owner, name, buffer in places:
            torch_private.buffer_table(owner)[name] = marked[buffer]
        for owner in dict.fromkeys(place.owner for place in places if place.owner in initialisers):
            initialisers[owner](owner)
        for owner, name, _ in places:
            # An initialiser may have assigned a tensor of its own making.
            if not (made := owner.get_buffer(name)).is_meta:
                torch_private.buffer_table(owner)[name] = made.to(device)
        return [owner.get_buffer(name).clone() for owner, name, _ in places]

    pairs = zip(places, attempt(0), attempt(1), strict=True)
    return [place for place, first, second in pairs if first.is_meta or not torch.equal(first, second)]
