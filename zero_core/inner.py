"""The user's optimizer, run on this rank's parts of the parameters.

Between steps its groups and state are keyed by the model's parameters, as the user and a scheduler expect.
Only while it runs are those exchanged for the slots' handles.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from engines.sharding_api import wraps_tensors
from zero_core.errors import ZeroError
from zero_core.sharding.base import Sharding
from zero_core.sharding.cuts import Cut
from zero_core.sharding.slot import Slot
from zero_core.torch_private import HookKind, optimizer_hooks, tree_map_only, without_hooks

# torch's optimizers keep these as one number for each parameter, in a dtype of their own.
_COUNTERS = {"step", "mu_product", "eta", "mu"}
# Unless they are fused or capturable they read these on the host, and would wait for a GPU to give each.
_HOST_COUNTERS = {"step", "mu_product"}


def _refuse(*_: Any) -> None:
    """A hook for a direct call of the user's optimizer. Our own calls run without its hooks."""
    raise ZeroError(
        "this optimizer was given to configure(), and holds only parts of its state. "
        "Use the optimizer that configure() returned."
    )


class Inner:
    def __init__(self, optimizer: torch.optim.Optimizer, sharding: Sharding, cut: Cut) -> None:
        self.optimizer, self.sharding, self.cut = optimizer, sharding, cut
        self._rekey({p: slot.param for p in self.params() if (slot := sharding.slot_of(p))})
        for group in optimizer.param_groups:
            group["params"][:] = [self.live(param) for param in group["params"]]
        self.slots()
        for group in optimizer.param_groups:
            for slot in filter(None, map(sharding.slot_of, group["params"])):
                if (state := optimizer.state.pop(slot.param, None)) and slot.is_mine:
                    optimizer.state[slot.param] = self._first_state(slot, state, group)
        optimizer.register_step_pre_hook(_refuse)
        optimizer.register_state_dict_pre_hook(_refuse)
        optimizer.register_load_state_dict_pre_hook(_refuse)
        self._swap: tuple[list[list[Any]], dict[Any, Any]] | None = None

    @staticmethod
    def is_taken(optimizer: torch.optim.Optimizer) -> bool:
        return _refuse in optimizer_hooks(optimizer, "step_pre")

    def hooks(self, kind: HookKind) -> list[Callable[..., Any]]:
        """The user's, for us to run around the whole of a call and not around this rank's part of it."""
        own = optimizer_hooks(self.optimizer, kind)
        return [partial(hook, self.optimizer) for hook in own if hook is not _refuse]

    @property
    def is_from_torch(self) -> bool:
        return type(self.optimizer).__module__.startswith("torch.")

    def live(self, param: torch.Tensor) -> torch.Tensor:
        slot = self.sharding.slot_of(param)
        return param if slot is None else slot.param

    def params(self) -> list[torch.Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def slots(self) -> list[Slot]:
        """Checks on the way, since groups may have been added."""
        slots = []
        for param in self.params():
            if (slot := self.sharding.slot_of(param)) is not None or param.requires_grad:
                slots.append(self.checked(param, slot))
        return slots

    def checked(self, param: torch.Tensor, slot: Slot | None) -> Slot:
        if slot is None:
            raise ZeroError(
                f"the optimizer has a parameter of shape {tuple(param.shape)} that was not in the model at "
                "configure(). Add all parameters to the model first; they can stay frozen until they are "
                "needed."
            )
        if not self.sharding.cut_of(slot).serves(self.cut):
            raise ZeroError(
                f"{slot.name} was sharded for another optimizer, more finely than "
                f"{type(self.optimizer).__name__} allows. Put it in this optimizer before configure()."
            )
        return slot

    def part_of_state(self, slot: Slot, state: Any) -> Any:
        """This rank's part of one parameter's whole state, for `load_state_dict` to cast and place."""

        def part(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.shape != slot.whole_shape or not (tensor.ndim or slot.is_cut):
                return tensor.clone()
            return _part(slot, tensor, None)

        return tree_map_only(torch.Tensor, part, state)

    def _first_state(self, slot: Slot, state: Mapping[Any, Any], group: Mapping[str, Any]) -> dict[Any, Any]:
        """This rank's part of state from before `configure`, as the optimizer would have made it after."""

        def part(key: Any, tensor: torch.Tensor) -> torch.Tensor:
            if tensor.shape == slot.whole_shape and (tensor.ndim or key not in _COUNTERS):
                follows = self.is_from_torch and tensor.is_floating_point()
                return _part(slot, tensor, slot.values.dtype if follows else None)
            device = slot.values.device
            if not tensor.ndim and tensor.device != device:
                device = scalar_device(slot, key, group)
            return torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device)

        return {key: tree_map_only(torch.Tensor, partial(part, key), value) for key, value in state.items()}

    @contextmanager
    def on_parts(self, keep_places: bool = False) -> Iterator[None]:
        """Inside, the optimizer has handles for parameters: this rank's only, unless `keep_places`."""
        self._swap_in(keep_places)
        try:
            with without_hooks(self.optimizer):
                yield
        finally:
            self._swap_out()

    @contextmanager
    def on_parameters(self) -> Iterator[None]:
        """Within `on_parts`: go back to the model's parameters for a while, as for a closure."""
        self._swap_out()
        try:
            yield
        finally:
            self._swap_in(False)

    def _swap_in(self, keep_places: bool) -> None:
        groups = self.optimizer.param_groups
        before, handles = [list(group["params"]) for group in groups], {}
        for param in self.params():
            slot = self.sharding.slot_of(param)
            if slot is None or slot.is_mine or keep_places:
                handles[id(param)] = param if slot is None else slot.handle()
        # In place, because LBFGS keeps the list.
        for group in groups:
            group["params"][:] = [handles[id(param)] for param in group["params"] if id(param) in handles]
        pairs = [(param, handles[id(param)]) for params in before for param in params if id(param) in handles]
        self._rekey(dict(pairs))
        self._swap = before, {handle: param for param, handle in pairs}

    def _swap_out(self) -> None:
        if self._swap is None:
            return
        (before, params), self._swap = self._swap, None
        for group, members in zip(self.optimizer.param_groups, before, strict=True):
            group["params"][:] = members
        self._rekey(params)

    def _rekey(self, keys: Mapping[Any, Any]) -> None:
        state = self.optimizer.state
        entries = [(keys.get(key, key), value) for key, value in state.items()]
        state.clear()
        state.update(entries)


def scalar_device(slot: Slot, key: Any, group: Mapping[str, Any]) -> torch.device:
    """Where the state under `key` belongs, if it is a tensor with no dimensions."""
    on_host = key in _HOST_COUNTERS and not (group.get("fused") or group.get("capturable"))
    return torch.device("cpu") if on_host else slot.values.device


def _part(slot: Slot, whole: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if whole.is_meta:
        # Adagrad fills in its state when it is made. The checkpoint to come has the values.
        return slot.values.new_zeros(slot.part_shape)
    if wraps_tensors(whole):
        if slot.is_cut or slot.share is not None:
            raise ZeroError(f"the state of {slot.name} is a {type(whole).__name__}, which cannot be sliced.")
        return whole.to(slot.values.device, copy=True)
    return slot.part_of(whole).view(slot.part_shape).to(slot.values.device, dtype, copy=True)
