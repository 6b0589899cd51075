"""What the wrappers need from a sharded model, whatever the stage."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from engines.sharding_api import Fence, ZeroConfig
from zero_core import collectives, precision
from zero_core.errors import ZeroError
from zero_core.layout import Layout
from zero_core.loss_scale import LossScale
from zero_core.sharding.cuts import Cut
from zero_core.sharding.host_tensors import Vector
from zero_core.sharding.masters import Masters
from zero_core.sharding.offload import OffloadedGradients
from zero_core.sharding.recycler import Recycler
from zero_core.sharding.slot import Slot
from zero_core.topology import Topology
from zero_core.torch_private import buffer_table, is_persistent


class Sharding(ABC):
    """A model's slots, one for each plain parameter, and the communication that keeps them in step."""

    def __init__(
        self,
        module: nn.Module,
        config: ZeroConfig,
        topology: Topology,
        loss_scale: LossScale | None,
        layout: Layout,
    ) -> None:
        self.module = module
        self.config = config
        self.topology = topology
        self.loss_scale = loss_scale
        self.layout = layout
        dtype = config.communication_dtype
        self.wire = collectives.Wire(precision.DTYPES[dtype] if dtype else None, config.fp8_communication)
        self.slots: list[Slot] = []
        self.fence = Fence()
        """Guards masters and optimizer state, and under `lazy` weights, while a save copies them."""
        self.masters = Masters(topology.device, self.fence, offload=config.cpu_offload)
        offloads = config.cpu_offload and topology.device.type != "cpu"
        self.offload = OffloadedGradients(topology.device) if offloads else None
        self.recycler = Recycler(topology.device)
        self.syncing = True
        self.reductions = 0
        """Counts the times that gradients were averaged, which is the same on every rank."""
        self.unfilled = False
        """The model came on the meta device, and nothing has yet shown that all of it has values."""
        self._by_id: dict[int, Slot] = {}
        self._views: dict[Slot, torch.Tensor] = {}
        """For parameters that this rank has whole: the memory that each is meant to be."""

    @abstractmethod
    def settle(self) -> None:
        """Average every gradient that is still local. Collective."""

    @abstractmethod
    def recover(self) -> None:
        """Tidy up after a backward pass that an exception cut short, if there was one."""

    @abstractmethod
    def wait_for_weights(self) -> None:
        """End any gather of weights, so that the slots' weights may be read and written."""

    @abstractmethod
    def spread(self, slots: Sequence[Slot]) -> None:
        """Let every rank's forward see the new weights of `slots`. Collective."""

    @abstractmethod
    def cut_of(self, slot: Slot) -> Cut:
        """How `slot` was split between ranks."""

    @torch.no_grad()
    def ready(self) -> None:
        """Make each slot's weight the truth about its parameter, even after `param.data = other`."""
        self.wait_for_weights()
        for slot, view in self._views.items():
            param = slot.param
            if param.shape != view.shape or param.dtype != view.dtype or param.device != view.device:
                raise ZeroError(
                    f"{slot.name} was {view.dtype} {tuple(view.shape)} on {view.device} at configure(), and "
                    f"is now {param.dtype} {tuple(param.shape)} on {param.device}. Cast, move or resize a "
                    "model before configure(); zero.precision sets its dtype."
                )
            if param.data_ptr() != view.data_ptr() or param.stride() != view.stride():
                self.fence.wait()
                overlaps = param.untyped_storage().data_ptr() == view.untyped_storage().data_ptr()
                param.data = view.copy_(param.detach().clone() if overlaps else param.detach())

    def backward(self, loss: torch.Tensor, **options: object) -> None:
        if self.loss_scale is None:
            loss.backward(**options)
            return
        with self.loss_scale.applied():
            (loss.float() * self.scale).backward(**options)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.syncing = self.syncing, False
        try:
            yield
        finally:
            self.syncing = before

    @property
    def scale(self) -> float:
        return 1.0 if self.loss_scale is None else self.loss_scale.scale

    def slot_of(self, param: object) -> Slot | None:
        return self._by_id.get(id(param))

    def collect(self) -> None:
        scale = self.scale
        for slot in self.slots:
            slot.collect(scale)

    def show(self) -> None:
        for slot in self.slots:
            slot.show()

    @torch.no_grad()
    def zero_grad(self, slots: Sequence[Slot], set_to_none: bool) -> None:
        self.recover()
        self.collect()
        for slot in slots:
            if set_to_none:
                slot.grad = slot.local = None
            else:
                slot.wait_for_gradient()
            for part in (slot.grad, slot.local):
                if part is not None:
                    part.zero_()
        self.show()

    def complete_gradients(self) -> None:
        """Make each slot's `grad` its part of the true gradient, ready for use. Collective."""
        self.settle()
        self.collect()
        if self.offload is not None:
            self.offload.wait()

    @contextmanager
    def gradients(self) -> Iterator[None]:
        """Inside, the gradients are complete, and may be changed. Collective."""
        self.complete_gradients()
        try:
            with torch.no_grad():
                yield
        finally:
            self.show()

    @contextmanager
    def lending_to_hooks(self) -> Iterator[None]:
        """Within `gradients`. Local, since one rank alone may have a hook, as for logging."""
        self.show()
        for slot in self.slots:
            slot.in_hook = True
        try:
            yield
        finally:
            for slot in self.slots:
                slot.in_hook = True  # Again, as a call such as `full_grads` ends it.
            self.collect()

    def deliver(self, total: torch.Tensor) -> torch.Tensor:
        """Unscale a sum that is fresh from the wire, for `Slot.add_reduced`."""
        if self.loss_scale is None:
            return total
        return total.to(torch.promote_types(total.dtype, torch.float32)).div_(self.scale)

    @torch.no_grad()
    def publish(self, slots: Sequence[Slot]) -> None:
        """After a step or a load: masters to weights, and weights to every rank. Collective."""
        for slot in slots:
            slot.take_back_values()
        self.masters.write_weights(slots)
        # The writes went through other views. A graph that saved the old weights must fail, as in PyTorch.
        torch.autograd.graph.increment_version([slot.param for slot in slots])
        self.spread(slots)

    def master_for(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
        """A master that starts from `values`, if a trained weight of `dtype` needs one."""
        wide, offload = self._is_widened(dtype), self.config.cpu_offload
        if not wide and not offload:
            return None
        master = torch.empty(
            values.numel(),
            dtype=torch.promote_types(values.dtype, torch.float32) if wide else dtype,
            device="cpu" if offload else self.topology.device,
        )
        return master.fill_(torch.nan) if values.is_meta else master.copy_(values)

    def _is_widened(self, dtype: torch.dtype) -> bool:
        return self.config.precision != "fp32" and self.config.master_weights and dtype.itemsize == 2

    def begin_training(self, slot: Slot) -> None:
        """Give a master to a parameter that was frozen until now."""
        slot.trained = True
        if slot.master is None and (master := self.master_for(slot.weight, slot.weight.dtype)) is not None:
            slot.set_master(master)

    def whole(self, slot: Slot, part: torch.Tensor, device: torch.device | str = "cpu") -> torch.Tensor:
        """Join each rank's `part` into a new tensor of the parameter's shape. Collective."""
        if slot.bounds is None and slot.share is None:
            return part.to(device, copy=True).view(slot.shape)
        flat = torch.empty(slot.shape.numel(), dtype=part.dtype, device=self.topology.device)
        flat[slot.span.start : slot.span.stop] = part.reshape(-1)
        if slot.bounds is not None:
            collectives.start_gather(flat, slot.bounds, self.topology.shard_group)()
        if slot.share is not None:
            flat = slot.share.distributed(flat.view(slot.shape)).full_tensor().contiguous()
        return flat.to(device).view(slot.whole_shape)

    def saved_buffers(self) -> list[torch.Tensor]:
        found = {
            id(buffer): buffer
            for module in self.module.modules()
            for name, buffer in buffer_table(module).items()
            if buffer is not None and is_persistent(module, name)
        }
        return list(found.values())

    def check_filled(self) -> None:
        """Raise if a model made on the meta device still has a tensor without values. Collective."""
        if not self.unfilled:
            return
        self.ready()
        tensors = {slot.name: slot.weight for slot in self.slots} | dict(self.module.named_buffers())
        flags = self.topology.highest(have_nan(list(tensors.values()), self.topology.device))
        if empty := [name for name, flag in zip(tensors, flags, strict=True) if flag]:
            raise ZeroError(
                f"the model was made on the meta device, and {len(empty)} of its tensors have no values yet, "
                f"{empty[0]} among them. Fill it first, with zero.resume(), "
                'zero.checkpointer.load({"model": model}) or model.load_state_dict(...).'
            )
        self.unfilled = False

    def check_complete(self) -> None:
        """Raise if the model has gained a trainable parameter, which no rank would average."""
        for name, param in self.module.named_parameters():
            if param.requires_grad and self.slot_of(param) is None:
                raise ZeroError(
                    f"{name} was put into the model after configure(), so ZeRO cannot train it. Add or "
                    "replace layers first; they can stay frozen until they are needed."
                )

    def _add(self, slot: Slot, original: nn.Parameter | None = None) -> None:
        topology = self.topology
        slot.share = self.layout.shares.get(slot.param if original is None else original)
        slot.scaled = self.loss_scale is not None
        if slot.bounds is None:
            slot.counted = len(self.slots) % topology.data_size == topology.data_rank
            slot.visible = self.loss_scale is None and not self.config.cpu_offload
        else:
            slot.counted = topology.replica_rank == 0
        if topology.model_groups:
            # torch's own clipping would take one rank's gradients for all of the model's.
            slot.visible = False
            first_stage = self.layout.ties.get(slot.param, [topology.pp_rank])[0] == topology.pp_rank
            slot.counted &= first_stage and (slot.share is not None or topology.tp_rank == 0)
        if self.offload is not None:
            slot.offload, dtype = self.offload, slot.weight.dtype
            wide = self._is_widened(dtype) or self.loss_scale is not None
            summed = torch.float32 if wide else self.wire.carrier(dtype)
            vector = Vector(len(slot.span), torch.promote_types(slot.values.dtype, summed))
            self.offload.expect(slot.name, vector, trained=slot.trained)
        self.slots.append(slot)
        self._by_id[id(slot.param)] = slot


def have_nan(tensors: Sequence[torch.Tensor], device: torch.device) -> list[int]:
    """A flag for each tensor, for one wait in all and with no mask as large as a weight."""

    def flag(tensor: torch.Tensor) -> torch.Tensor:
        has_max = (
            tensor.dtype in precision.DTYPES.values() and tensor.layout == torch.strided and tensor.numel()
        )
        return (tensor.max() if has_max else tensor).isnan().any().to(device)

    return torch.stack([flag(tensor) for tensor in tensors]).int().tolist() if tensors else []


def move_into(param: nn.Parameter, view: torch.Tensor) -> None:
    """Make `view` the memory of `param`, which stays the same object."""
    param.grad = None
    if not param.is_meta:
        param.data = view.copy_(param.detach())
        return
    # NaN marks what no load has filled yet.
    real = nn.Parameter(view.fill_(torch.nan), param.requires_grad)
    vars(real).update(vars(param))
    torch.utils.swap_tensors(param, real)
