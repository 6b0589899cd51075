"""Stage 3, on FSDP2.

FSDP2 holds the weights in their working dtype, gathers them, and reduces their gradients through our
collectives. Masters and reduced gradients live in slots, as at the other stages: FSDP2 cuts along the first
dimension, so its shard is a flat range too. Parameters that FSDP2 cannot take stay whole on every rank.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from engines.sharding_api import ZeroConfig
from zero_core import collectives, precision, torch_private
from zero_core.errors import ZeroError
from zero_core.layout import Layout
from zero_core.loss_scale import LossScale
from zero_core.sharding.backward import after_backward, watch_gradient
from zero_core.sharding.base import Sharding, move_into
from zero_core.sharding.buckets import Item, plan_buckets
from zero_core.sharding.cuts import Cut
from zero_core.sharding.fsdp.block_collectives import Average, Gather
from zero_core.sharding.fsdp.blocks import find_units
from zero_core.sharding.fsdp.lockstep import Lockstep
from zero_core.sharding.fsdp.outside import Origin, Replaced, ShardedWeight
from zero_core.sharding.fsdp.unit import Member, Unit
from zero_core.sharding.slot import Slot
from zero_core.sharding.transfer import BucketTransfer
from zero_core.topology import Topology

_Place = tuple[nn.Module, str]


class FullSharding(Sharding):
    @torch.no_grad()
    def __init__(
        self,
        module: nn.Module,
        config: ZeroConfig,
        topology: Topology,
        loss_scale: LossScale | None,
        names: Mapping[nn.Parameter, str],
        training: bool,
        layout: Layout,
    ) -> None:
        super().__init__(module, config, topology, loss_scale, layout)
        blocks, roots = find_units(module, config.wrap)
        self._dtypes = precision.working_dtypes(module, config.precision)
        self._names, self._training = names, training
        # `slot_of` knows these by id, so they must stay alive.
        self._originals = list(self._dtypes)
        self._units: list[Unit] = []
        self._nodes: list[Node] = []
        self._gathered: dict[int, nn.Parameter] = {}
        self._mirrored: dict[int, torch.Tensor] = {}
        self._in_forward = self._in_backward = False
        self._forward_stream = self._current_stream()
        self._settled = False
        """Inside `gradients()`, with no backward since it began."""
        self._used: set[Slot] = set()
        self._had_none: set[Slot] = set()
        self._lockstep = lockstep = Lockstep.of(topology)
        self._stops_seen = lockstep.stops
        module_names = {unit: name or "the model" for name, unit in module.named_modules()}
        # The root's weights are the first that backward needs, so they stay gathered until then.
        for unit in [*blocks, *roots]:
            self._shard(unit, module_names[unit], config.reshard_after_forward and unit not in roots)
        for param in list(self._dtypes):
            self._replicate(param)
        del self._dtypes, self._names
        self._after_forward = lockstep.add_point("the end of forward")
        self._after_no_sync = lockstep.add_point("the end of backward under no_sync()")
        self._after_backward = lockstep.add_point("the end of backward", flags=2 * len(self.slots))
        self._at_step = lockstep.add_point("the optimizer's step", flags=2 * len(self.slots))
        self.roots = [torch_private.FsdpRoot(root) for root in roots]
        for root in roots:
            root.register_forward_pre_hook(partial(_before_root, weakref.ref(self)), prepend=True)
            root.register_forward_hook(partial(_after_root, weakref.ref(self)))
            # PEFT's `generate` calls the model inside it, and so bypasses the root's forward.
            if hasattr(root, "generate") and hasattr(root, "peft_config"):
                register_fsdp_forward_method(root, "generate")
        for index, slot in enumerate(self.slots):
            self._nodes.append(watch_gradient(slot.param, self.begin_backward, self._after_whole, index))
            if slot.bounds is not None:
                slot.param.requires_grad_(True)
                slot.param.register_post_accumulate_grad_hook(
                    partial(_take_reduced, weakref.ref(self), index)
                )
                slot.param.requires_grad_(slot.trained)
        for each in self._units:
            for slot in each.slots:
                check = partial(lockstep.check, lockstep.add_point(f"a read of {slot.name}"))
                ShardedWeight.mark(slot.param, Origin(slot.name, check, each.before_write))

    def cut_of(self, slot: Slot) -> Cut:
        return Cut.NONE if slot.bounds is None else Cut.ELEMENTWISE

    def wait_for_weights(self) -> None:
        for unit in self._units:
            unit.release()

    def spread(self, slots: Sequence[Slot]) -> None:
        """Forward gathers what it needs."""

    def backward(self, loss: torch.Tensor, **options: object) -> None:
        if options.get("inputs") is not None:
            raise ZeroError(
                "at stage 3 forward uses gathered copies of the parameters, so backward(inputs=...) would "
                "reach none. Freeze the others with requires_grad_(False) before forward, or use stage 2."
            )
        super().backward(loss, **options)

    def settle(self) -> None:
        self.recover()
        self.collect()
        if not self._settled:
            self._conclude(self._at_step)
            self._lockstep.end_step()
        self.show()

    @contextmanager
    def gradients(self) -> Iterator[None]:
        # A step enters this twice, and the ranks need meet only once.
        with super().gradients():
            before, self._settled = self._settled, True
            try:
                yield
            finally:
                self._settled = before and self._settled

    def collect(self) -> None:
        while self._mirrored:
            index, shown = self._mirrored.popitem()
            gathered = self._gathered[index]
            if gathered.grad is not shown:
                self.slots[index].param.grad = None
            gathered.grad = None
        super().collect()

    @property
    def _was_stopped(self) -> bool:
        """A rank that a wrong order found between passes starts afresh too, or it would gather less."""
        return self._stops_seen != self._lockstep.stops

    def recover(self) -> None:
        if not (self._in_backward or self._was_stopped) and all(root.is_idle for root in self.roots):
            return
        self._stops_seen = self._lockstep.stops
        self.collect()
        self._in_forward = self._in_backward = False
        self._used, self._had_none = set(), set()
        for root in self.roots:
            root.reset()
        for gathered in self._gathered.values():
            gathered.grad = None
        self.show()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        try:
            with super().no_sync():
                self._tell_units()
                yield
        finally:
            self._tell_units()

    def _tell_units(self) -> None:
        for unit in self._units:
            unit.module.set_requires_gradient_sync(self.syncing, recurse=False)

    def _shard(self, unit: nn.Module, label: str, reshard: bool) -> None:
        topology = self.topology
        places: dict[nn.Parameter, _Place] = {
            param: (owner, key)
            for owner in unit.modules()
            for key, param in owner.named_parameters(recurse=False)
            if param in self._dtypes and param.ndim and param.numel() and not param.is_complex()
        }
        # FSDP2 takes one dtype for each block.
        sizes: Counter[torch.dtype] = Counter()
        for param in places:
            sizes[self._dtypes[param]] += param.numel()
        places = {p: place for p, place in places.items() if self._dtypes[p] == sizes.most_common(1)[0][0]}
        for param in unit.parameters():
            if param in self._dtypes and param not in places:
                self._replicate(param)
        prepared = {param: self._prepare(param) for param in places}
        unit.register_forward_hook(_without_views)
        ignored = {param for param in unit.parameters() if param not in places}
        fully_shard(unit, mesh=topology.mesh["shard"], reshard_after_forward=reshard, ignored_params=ignored)
        sharded: Any = unit
        block = torch_private.FsdpBlock(unit)
        sharded.set_custom_all_gather(Gather(topology, label, self._in_pass, block))
        sharded.set_custom_reduce_scatter(
            Average(topology, label, self._in_pass, wire=self.wire, announce=self.begin_backward)
        )
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        members = []
        for old, (owner, key) in places.items():
            new, (bounds, span, master) = torch_private.parameter_table(owner)[key], prepared[old]
            weight = torch_private.local_part(new).detach().view(-1)
            slot = Slot(self._names[old], new, new.shape, bounds, span, weight, new.requires_grad, master)
            members.append(Member(len(self.slots), slot, owner, key, torch_private.gradient_hooks(old)))
            self._add(slot, old)
            self._by_id[id(old)] = slot
            Replaced.mark(old, new)
        self._units.append(Unit(unit, block, members, self._watch))

    def _watch(self, index: int, gathered: nn.Parameter) -> Node:
        """FSDP2 makes a block's gathered parameters at its first forward, and keeps them from then on."""
        self._gathered[index] = gathered
        self._nodes.append(node := watch_gradient(gathered, self.begin_backward, self._after_gathered, index))
        return node

    def _prepare(self, param: nn.Parameter) -> tuple[tuple[int, ...], range, torch.Tensor | None]:
        """Cast `param` for FSDP2, having first taken this rank's master from it."""
        topology, dtype = self.topology, self._dtypes.pop(param)
        row = param.numel() // len(param)
        bounds = tuple(row * rows for rows in collectives.even_bounds(len(param), topology.shard_size))
        span = range(*bounds[topology.shard_rank :][:2])
        master = None
        if self._training and param.requires_grad:
            master = self.master_for(param.detach().reshape(-1)[span.start : span.stop], dtype)
        if param.is_meta:
            # One block at a time is whole, and only until FSDP2 has cut it.
            move_into(param, torch.empty(param.shape, dtype=dtype, device=topology.device))
        else:
            param.grad = None
            param.data = param.detach().to(topology.device, dtype).contiguous()
        return bounds, span, master

    def _replicate(self, param: nn.Parameter) -> None:
        view = torch.empty(param.shape, dtype=self._dtypes.pop(param), device=self.topology.device)
        span = range(param.numel())
        slot = Slot(self._names[param], param, param.shape, None, span, view.view(-1), param.requires_grad)
        if self._training and param.requires_grad:
            slot.master = self.master_for(slot.part_of(param), view.dtype)
        move_into(param, view)
        self._views[slot] = view
        self._add(slot)

    def _in_pass(self) -> bool:
        return self._in_forward or torch_private.in_backward()

    def _current_stream(self) -> Any:
        return torch.get_device_module(self.topology.device).current_stream()

    def before_forward(self) -> None:
        if (self._in_backward or self._was_stopped) and not torch_private.in_backward():
            self.recover()
        self._in_forward = not self._in_backward
        self._forward_stream = self._current_stream()

    def after_forward(self, output: Any) -> None:
        if self._in_backward:
            return
        self._in_forward = False
        self._lockstep.meet(self._after_forward)
        if not torch.is_grad_enabled():
            # No backward will come to do it, and an edit of a gathered copy would be lost.
            self.wait_for_weights()
            return
        for root in self.roots:
            # Backward reads the shards on this stream, and must find forward's edits in them.
            root.order_gathers()
        for leaf in torch_private.tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(partial(_enter_backward, weakref.ref(self)))
        # Until backward, `module.zero_grad()` reaches the gathered parameters and not the sharded ones.
        for index, gathered in self._gathered.items():
            if index in self._mirrored or not gathered.untyped_storage().size():
                continue
            if (shown := self.slots[index].param.grad) is not None:
                gathered.grad = self._mirrored[index] = shown

    def begin_backward(self) -> None:
        if self._in_backward:
            return
        if self.loss_scale is not None:
            self.loss_scale.check_applied()
        self.collect()
        for unit in self._units:
            unit.keep_edits()
        self._in_backward, self._settled = True, False
        self._had_none = {slot for slot in self.slots if slot.grad is None}
        after_backward(self._end)

    def _end(self) -> None:
        for root in self.roots:
            # FSDP2 misses a pass that begins at no output that it can see, as inside a Distribution.
            root.finish_backward()
        if self.syncing:
            self._conclude(self._after_backward)
        else:
            self._lockstep.meet(self._after_no_sync)
        self._in_backward = False
        self.show()

    def _after_gathered(self, index: int) -> None:
        slot, param = self.slots[index], self._gathered[index]
        if param.grad is None:
            return
        if self.syncing:
            self._used.add(slot)
            if param.grad.is_sparse:
                param.grad = param.grad.to_dense()
            if (local := slot.take_local(self.scale)) is not None:
                param.grad.add_(local)
        else:
            slot.add_local(param.grad, self.scale)
            param.grad = None
        # Autograd runs this on the stream of the block's first forward. FSDP2 reads on that of the latest.
        if (stream := self._current_stream()) != self._forward_stream:
            self._forward_stream.wait_stream(stream)

    def _after_whole(self, index: int) -> None:
        """Autograd has reached a parameter itself: a replicated one, or a shard, by a penalty on it."""
        slot = self.slots[index]
        if slot.bounds is not None:
            self._used.add(slot)
        elif (grad := slot.param.grad) is not None:
            slot.param.grad = None
            slot.add_local(grad, self.scale)

    def _conclude(self, point: int) -> None:
        """Drop the zeros that stood in for gradients that no rank had, and average what is still local."""
        flags = [slot in self._used for slot in self.slots] + [slot.local is not None for slot in self.slots]
        flags_anywhere = self._lockstep.meet(point, flags)
        used, local = flags_anywhere[: len(self.slots)], flags_anywhere[len(self.slots) :]
        self.reductions += any(flags_anywhere)
        for slot, is_used in zip(self.slots, used, strict=True):
            if slot in self._had_none and not is_used:
                slot.grad = None
        self._used, self._had_none = set(), set()
        indices = [index for index, is_local in enumerate(local) if is_local]
        wanted = [self.slots[index] for index in indices]
        items = [Item(slot.shape.numel(), slot.weight.dtype, True, Cut.NONE) for slot in wanted]
        for bucket in plan_buckets(items, self.config.reduce_bucket_size, 1):
            bucket.offsets = {indices[at]: offset for at, offset in bucket.offsets.items()}
            BucketTransfer(self, bucket, set(wanted)).finish()


def _take_reduced(owner: weakref.ref[FullSharding], index: int, param: torch.Tensor) -> None:
    if (sharding := owner()) is None or not isinstance(grad := param.grad, DTensor):
        return
    slot = sharding.slots[index]
    param.grad = None
    if slot.grad is not None and slot.grad.device.type != "cpu":
        # FSDP2 calls this on a stream of its own, and autograd, for a penalty on the shard, on the main one.
        for root in sharding.roots:
            slot.grad.record_stream(root.wait_for_reductions())
    with torch.no_grad():
        placements = cast(DTensor, param).placements
        if grad.placements != placements:
            grad = grad.redistribute(placements=placements)
        slot.add_reduced(sharding.deliver(torch_private.local_part(grad).reshape(-1)))


def _before_root(owner: weakref.ref[FullSharding], *_: Any) -> None:
    if (sharding := owner()) is not None:
        torch.compiler.disable(sharding.before_forward)()


def _after_root(owner: weakref.ref[FullSharding], module: nn.Module, args: Any, output: Any) -> None:
    if (sharding := owner()) is not None:
        torch.compiler.disable(sharding.after_forward)(output)


def _enter_backward(owner: weakref.ref[FullSharding], grad: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        raise ZeroError(
            "stage 3 frees a block's weights after its backward, so that pass cannot be differentiated in "
            "turn (create_graph=True, as for a gradient penalty). Use stage 2."
        )
    if (sharding := owner()) is not None:
        sharding.begin_backward()


def _without_views(module: nn.Module, args: Any, output: Any) -> Any:
    # An in-place operation on a view drops the hook by which FSDP2 gathers the weights for backward.
    def is_view(leaf: object) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.requires_grad and torch_private.is_view(leaf)

    if any(map(is_view, torch_private.tree_leaves(output))):
        return torch_private.tree_map_only(is_view, torch.clone, output)
    return None
