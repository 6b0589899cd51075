"""Stages 0 to 2: every rank has all the weights, as views into flat buckets, and steps on its part."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch
from torch import nn

from engines.sharding_api import ZeroConfig
from zero_core import collectives, precision
from zero_core.layout import Layout
from zero_core.loss_scale import LossScale
from zero_core.sharding.backward import watch_gradient
from zero_core.sharding.base import move_into
from zero_core.sharding.buckets import Item, plan_buckets
from zero_core.sharding.cuts import Cut
from zero_core.sharding.flat.arriving import Arrival
from zero_core.sharding.flat.reducer import Bucketed, reducer_of
from zero_core.sharding.slot import Slot
from zero_core.topology import Topology
from zero_core.torch_private import will_run


class FlatSharding(Bucketed):
    @torch.no_grad()
    def __init__(
        self,
        module: nn.Module,
        config: ZeroConfig,
        topology: Topology,
        loss_scale: LossScale | None,
        names: Mapping[nn.Parameter, str],
        cuts: Mapping[nn.Parameter, Cut],
        training: bool,
        layout: Layout,
    ) -> None:
        super().__init__(module, config, topology, loss_scale, layout)
        dtypes = precision.working_dtypes(module, config.precision)
        params = list(dtypes)
        # Tensor-parallel ranks must cut the weights that they have in common at the same places.
        items = [
            Item(layout.room_for(p), dtypes[p], p.requires_grad, cuts[p], p in layout.ties) for p in params
        ]
        self.buckets = plan_buckets(items, config.reduce_bucket_size, topology.shard_size)
        self._cuts: dict[Slot, Cut] = {}
        self._flats: list[torch.Tensor] = []
        slots: dict[int, Slot] = {}
        for bucket in self.buckets:
            self._flats.append(flat := torch.zeros(bucket.size, dtype=bucket.dtype, device=topology.device))
            for index, offset in bucket.offsets.items():
                param, size = params[index], params[index].numel()
                bounds = bucket.bounds_of(index, size)
                span = range(*bounds[topology.shard_rank :][:2]) if bounds else range(size)
                weight = flat[offset + span.start : offset + span.stop]
                slot = Slot(names[param], param, param.shape, bounds, span, weight, param.requires_grad)
                if training and param.requires_grad:
                    slot.master = self.master_for(slot.part_of(param), bucket.dtype)
                view = flat[offset : offset + size].view(param.shape)
                move_into(param, view)
                slots[index], self._views[slot], self._cuts[slot] = slot, view, bucket.cut
        for index in range(len(params)):
            self._add(slots[index])
        self._nodes = [watch_gradient(p, self._before, self._after, index) for index, p in enumerate(params)]
        self._arrivals: list[Arrival] = []
        # A rank that is done with the model must still send its part to those that are not.
        weakref.finalize(self, _finish, self._arrivals)
        self._announced: set[Slot] | None = None
        self._arrived: set[Slot] = set()
        self._unannounced: set[Slot] | None = None
        self._reducer = reducer_of(topology)
        self._reducer.join(self)

    def cut_of(self, slot: Slot) -> Cut:
        return Cut.NONE if slot.bounds is None else self._cuts[slot]

    def backward(self, loss: torch.Tensor, **options: object) -> None:
        rounds = self._reducer.rounds
        super().backward(loss, **options)
        if self.syncing and self._reducer.rounds == rounds:
            # This rank's loss reached no parameter. The others are waiting for it all the same.
            self._reducer.run_round(insist=True)

    def settle(self) -> None:
        while self._reducer.run_round():
            pass

    def recover(self) -> None:
        self._reducer.end()

    def wait_for_weights(self) -> None:
        while self._arrivals:
            self._arrivals.pop().wait()

    def spread(self, slots: Sequence[Slot]) -> None:
        changed = set(slots)
        for bucket, flat in zip(reversed(self.buckets), reversed(self._flats), strict=True):
            members = [self.slots[index] for index in bucket.offsets]
            if bucket.bounds is not None and not changed.isdisjoint(members):
                wait = collectives.start_gather(flat, bucket.bounds, self.topology.shard_group)
                guarded = [slot.param for slot in members] if self.config.overlap_allgather else []
                self._arrivals.insert(0, Arrival(wait, guarded))
        if not self.config.overlap_allgather:
            self.wait_for_weights()

    def expect(self) -> set[Slot]:
        trainable = [
            (s, node) for s, node in zip(self.slots, self._nodes, strict=True) if s.param.requires_grad
        ]
        self._announced = {slot for slot, node in trainable if will_run(node)}
        if self._unannounced is not None:
            return self._announced | self._unannounced
        # With no earlier pass to go by: most of a model is out of sight only under reentrant checkpointing.
        seen, total = (
            sum(slot.shape.numel() for slot in slots) for slots in (self._announced, dict(trainable))
        )
        return {slot for slot, _ in trainable} if 0 < seen < total / 2 else self._announced

    def learn(self) -> None:
        if self._announced is not None and self._arrived:
            self._unannounced = self._arrived - self._announced
        self._announced, self._arrived = None, set()

    def _before(self) -> None:
        if self.loss_scale is not None:
            self.loss_scale.check_applied()
        self._reducer.before_gradient(self)

    def _after(self, index: int) -> None:
        slot = self.slots[index]
        if (grad := slot.param.grad) is not None:
            slot.param.grad = None
            slot.add_local(grad, self.scale)
            self._arrived.add(slot)
        del grad
        self._reducer.after_gradient(slot)


def _finish(arrivals: list[Arrival]) -> None:
    with suppress(RuntimeError):
        while arrivals:
            arrivals.pop().wait()
