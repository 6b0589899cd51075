"""Keeps master weights and working weights in step, in both directions, wherever each of them is.

The user may edit a weight at any time, and the edit wins. A step merges it into the master. A save stores it
but leaves the master alone: the user may be about to put the old weights back, as after evaluating a moving
average. So a save has to see the weights as they are at its call, and it takes no copy of them on a GPU:

- Masters on a GPU are compared at the call. Only those with edits are copied then, merged, to the host.
- For masters on the host, the weights are copied to the host at the call, and compared later.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import torch

from engines.sharding_api import Fence
from zero_core import torch_private
from zero_core.sharding import edits
from zero_core.sharding.host_tensors import HostTensors, Vector
from zero_core.sharding.slot import Slot


class Masters:
    """Every method passes over the slots that have no master."""

    def __init__(self, device: torch.device, fence: Fence, *, offload: bool) -> None:
        self._device, self._fence = device, fence
        self._on_device = device.type != "cpu" and not offload
        self._offloaded = device.type != "cpu" and offload
        self.copies = HostTensors(device)
        """Of the weights, or if the masters are on a GPU, of those masters that the last save merged."""

    def merge_edits(self, slots: Sequence[Slot]) -> None:
        slots = _with_master(slots)
        if self._on_device:
            edits.merge_on_device(slots)
            return
        weights = self._weights_on_host(slots)
        for slot in slots:
            edits.merge_on_host(slot.values, weights[slot])

    def write_weights(self, slots: Sequence[Slot]) -> None:
        slots = [slot for slot in _with_master(slots) if slot.span]
        if self._on_device:
            by_dtype = defaultdict(list)
            for slot in slots:
                by_dtype[slot.values.dtype, slot.weight.dtype].append(slot)
            for same in by_dtype.values():
                torch_private.foreach_copy([slot.weight for slot in same], [slot.values for slot in same])
        elif self._offloaded:
            copies = self._reserve({slot: slot.weight for slot in slots})
            self.copies.wait()
            for slot, copy in copies.items():
                # The host rounds one while the last is on its way.
                slot.weight.copy_(copy.copy_(slot.values), non_blocking=True)
            self.copies.mark()
        else:
            for slot in slots:
                slot.weight.copy_(slot.values)

    def values_now(self, slots: Sequence[Slot]) -> dict[Slot, torch.Tensor]:
        """What `merge_edits` would make of the masters. Good until the next step, load or save."""
        slots = _with_master(slots)
        if self._on_device:
            return {slot: slot.values for slot in slots} | self._merged_from_device(slots)
        weights = self._weights_on_host(slots)
        return {slot: edits.merged_on_host(slot.values, weights[slot]) for slot in slots}

    def values_deferred(
        self, slots: Sequence[Slot], before_copy: list[Callable[[], None]], unchanging: Collection[Slot]
    ) -> dict[Slot, torch.Tensor]:
        """As `values_now`, but good only after `before_copy`. `unchanging` weights need no copy."""
        if self._on_device or not (slots := _with_master(slots)):
            return self.values_now(slots)
        copied = self._start_copies([slot for slot in slots if self._offloaded or slot not in unchanging])
        values = {slot: slot.values.detach() for slot in slots}
        weights = {slot: copied.get(slot, slot.weight) for slot in slots}
        before_copy.append(partial(self._merge_later, values, weights))
        return values

    def _merge_later(self, values: Mapping[Slot, torch.Tensor], weights: Mapping[Slot, torch.Tensor]) -> None:
        self.copies.wait()
        for slot, alias in values.items():
            if (merged := edits.merged_on_host(alias, weights[slot])) is not alias:
                alias.data = merged

    def _merged_from_device(self, slots: Sequence[Slot]) -> dict[Slot, torch.Tensor]:
        if not (edited := edits.edited_on_device(slots)):
            if self.copies.tensors:
                self._fence.wait()
                self.copies = HostTensors(self._device)
            return {}
        merged = self._reserve({slot: slot.values for slot in edited})
        edits.copy_merged_from_device(merged)
        self.copies.mark()
        # Not left to the save's thread, since planning a save may read them.
        self.copies.wait()
        return merged

    def _weights_on_host(self, slots: Sequence[Slot]) -> dict[Slot, torch.Tensor]:
        if not self._offloaded:
            return {slot: slot.weight for slot in slots}
        copies = self._start_copies(slots)
        self.copies.wait()
        return copies

    def _start_copies(self, slots: Sequence[Slot]) -> dict[Slot, torch.Tensor]:
        """On the caller's stream, which puts them after the edits so far and before any to come."""
        copies = self._reserve({slot: slot.weight for slot in slots})
        for slot, copy in copies.items():
            copy.copy_(slot.weight, non_blocking=True)
        self.copies.mark()
        return copies

    def _reserve(self, originals: Mapping[Slot, torch.Tensor]) -> dict[Slot, torch.Tensor]:
        if self.copies.tensors:
            # An earlier save may still be reading them.
            self._fence.wait()
        self.copies.reserve({slot.name: Vector.like(tensor) for slot, tensor in originals.items()})
        return {slot: self.copies.tensors[slot.name] for slot in originals}


def _with_master(slots: Sequence[Slot]) -> list[Slot]:
    return [slot for slot in slots if slot.master is not None]
