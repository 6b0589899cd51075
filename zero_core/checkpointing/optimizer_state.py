"""Where the pieces of a sharded optimizer's state live, and that state whole."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from engines.sharding_api import (
    Fence,
    GroupMember,
    LoadContext,
    OptimizerState,
    ParameterPieces,
    SaveContext,
    Sharded,
    Stored,
    changes_only_in_step,
    map_leaves,
    numbered_parameters,
)
from zero_core import precision
from zero_core.checkpointing.model_state import sharded
from zero_core.checkpointing.whole_weights import best_values
from zero_core.errors import ZeroError
from zero_core.hybrid import numbering
from zero_core.inner import Inner, scalar_device
from zero_core.sharding.cuts import Cut
from zero_core.sharding.slot import Slot
from zero_core.torch_private import HookKind, tree_flatten, tree_map_only, tree_unflatten, without_hooks


class _SlotPieces(ParameterPieces):
    may_change_shape = False

    def __init__(self, slot: Slot, from_torch: bool) -> None:
        super().__init__(
            GroupMember(slot.name, tuple(slot.whole_shape), slot.param.requires_grad), slot.param
        )
        self._slot, self._from_torch, self.is_held = slot, from_torch, slot.is_mine
        self.is_cut = slot.is_mine and (slot.is_cut or slot.share is not None)

    @property
    def identity(self) -> Hashable:
        return self._slot

    def describe(self, entry: dict[Any, Any], fence: Fence | None) -> dict[Any, Any] | None:
        def leaf(tensor: Any) -> Any:
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
                return tensor
            guard = {"fence": fence, "watch": tensor} if fence else {}
            if _is_part(self._slot, tensor):
                return sharded(self._slot, tensor.detach(), **guard)
            whole = Sharded.of(tensor, **guard)
            # Parameters that share a table on this rank may be on different ranks after the next load.
            whole.identity = None
            return whole

        return map_leaves(entry, leaf) if entry and self.is_held else None

    def target(self, key: Any, live: Any, saved: Any, group: Mapping[str, Any], context: LoadContext) -> Any:
        if not isinstance(saved, Stored):
            return map_leaves(saved, lambda leaf: self._part(None, leaf, context))
        if not saved.shape and (device := scalar_device(self._slot, key, group)).type != "cpu":
            # `load_state_dict` would move each to the GPU with a wait of its own.
            return context.fill(torch.empty((), dtype=saved.dtype, device=device), saved)
        return self._part(live, saved, context)

    def _part(self, live: Any, saved: Any, context: LoadContext) -> Any:
        slot = self._slot
        if not isinstance(saved, Stored) or saved.shape != slot.whole_shape or not saved.shape:
            return context.fetch(saved)
        reusable = isinstance(live, torch.Tensor) and (live.shape, live.dtype) == (
            slot.part_shape,
            saved.dtype,
        )
        part = (
            live if reusable else torch.empty(slot.part_shape, dtype=saved.dtype, device=slot.values.device)
        )
        context.fill(sharded(slot, part), saved)
        return part

    def weights(self) -> torch.Tensor:
        return best_values(self._slot).view(self._slot.part_shape)

    def as_target(self, part: torch.Tensor) -> Sharded:
        return sharded(self._slot, part)

    def device_for(self, key: Any, loaded: torch.Tensor, group: Mapping[str, Any]) -> torch.device:
        is_counter = self._from_torch and not loaded.ndim
        return scalar_device(self._slot, key, group) if is_counter else loaded.device


@dataclass
class StateHooks:
    """The user's state-dict hooks, which `of` gives by kind, each bound to its optimizer."""

    of: Callable[[HookKind], list[Callable[..., Any]]] = lambda _: []

    def saving(self, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        for hook in self.of("state_dict_pre"):
            hook()
        state = make()
        for hook in self.of("state_dict_post"):
            state = hook(state) or state
        return state

    def loading(self, state: dict[str, Any], load: Callable[[dict[str, Any]], None]) -> None:
        for hook in self.of("load_state_dict_pre"):
            state = hook(state := dict(state)) or state
        load(state)
        for hook in self.of("load_state_dict_post"):
            hook()


def _own_state(inner: Inner) -> dict[str, Any]:
    with without_hooks(inner.optimizer, steps=False):
        return inner.optimizer.state_dict()


class _ShardedState(OptimizerState):
    def __init__(self, inner: Inner, hooks: StateHooks | None = None) -> None:
        inner.slots()
        self._hooks = hooks or StateHooks()
        packed = self._hooks.saving(partial(_own_state, inner))
        if (parameters := numbered_parameters(inner.optimizer, packed)) is None:
            raise ZeroError(
                f"{type(inner.optimizer).__name__}.state_dict() is not in torch's form, with 'state' and "
                "'param_groups', so ZeRO cannot tell which state is which parameter's."
            )
        self._inner, from_torch = inner, inner.is_from_torch
        self.slots = {n: slot for n, param in parameters.items() if (slot := inner.sharding.slot_of(param))}
        pieces = {number: _SlotPieces(slot, from_torch) for number, slot in self.slots.items()}
        super().__init__(inner.optimizer, packed, pieces)

    def groups(self) -> Sequence[Sequence[GroupMember]]:
        return self._inner.sharding.layout.groups.get(self.optimizer) or super().groups()

    def dtypes(self) -> list[str]:
        return sorted({str(slot.values.dtype) for slot in self.slots.values() if slot.trained})

    def load(self, content: dict[str, Any], whole: Mapping[int, Mapping[Any, Any]], dtypes: object) -> None:
        self._hooks.loading(content, partial(super().load, whole=whole, dtypes=dtypes))

    def load_state_dict(self, content: dict[str, Any], whole: Mapping[int, Mapping[Any, Any]]) -> None:
        for number, entry in whole.items():
            # Adagrad makes state for frozen parameters too, which says nothing of their having been trained.
            if entry and (self.slots[number].trained or entry.keys() != {"step", "sum"}):
                self._inner.sharding.begin_training(self.slots[number])
        with self._inner.on_parts(keep_places=True):
            self.optimizer.load_state_dict(content)


def _is_part(slot: Slot, value: object) -> bool:
    split = slot.is_cut or slot.share is not None
    return split and isinstance(value, torch.Tensor) and value.shape == slot.part_shape


def describe(
    inner: Inner, hooks: StateHooks, context: SaveContext, *, recurring: bool = False
) -> dict[str, Any]:
    defer = context.snapshot != "eager" and changes_only_in_step(inner.optimizer)
    # A sharding never moves a piece, and its fence stands for it without keeping its tensors alive.
    fence = inner.sharding.fence
    state = _ShardedState(inner, hooks).describe(
        context, fence if defer else None, layout=fence if recurring else None
    )
    if whole := inner.sharding.layout.groups.get(inner.optimizer):
        state["param_groups"] = list(map(numbering.whole_group, state["param_groups"], whole))
    return state


def restore(inner: Inner, hooks: StateHooks, saved: Any, context: LoadContext) -> None:
    inner.sharding.fence.wait()
    _ShardedState(inner, hooks).restore(saved, context)


@dataclass
class _Part:
    dtype: torch.dtype


@torch.no_grad()
def gather(inner: Inner) -> dict[str, Any]:
    live, sharding = _ShardedState(inner), inner.sharding
    sharding.wait_for_weights()
    state = {
        key: precision.to_host(value) for key, value in live.packed["state"].items() if key not in live.slots
    }
    for number, slot in live.slots.items():
        leaves, form = tree_flatten(live.packed["state"].get(number) or {})
        outline = [_Part(leaf.dtype) if _is_part(slot, leaf) else precision.to_host(leaf) for leaf in leaves]
        entry = [tree_unflatten(outline, form)]
        if slot.bounds is not None:
            holder = next(rank for rank, stop in enumerate(slot.bounds[1:]) if stop)
            dist.broadcast_object_list(entry, group=sharding.topology.host_group, group_src=holder)
        outline, form = tree_flatten(entry[0])
        for at, leaf in enumerate(outline):
            if isinstance(leaf, _Part):
                outline[at] = sharding.whole(
                    slot, leaves[at] if slot.is_mine else torch.empty(0, dtype=leaf.dtype)
                )
        if entry[0]:
            state[number] = tree_unflatten(outline, form)
    rest = {key: value for key, value in live.packed.items() if key != "state"}
    own = {"state": state, **copy.deepcopy(tree_map_only(torch.Tensor, precision.to_host, rest))}
    if groups := sharding.layout.groups.get(inner.optimizer):
        return numbering.to_whole(own, {n: slot.name for n, slot in live.slots.items()}, groups, sharding)
    return own


@torch.no_grad()
def scatter(inner: Inner, whole: Mapping[str, Any]) -> None:
    live = _ShardedState(inner)
    live_groups = live.packed["param_groups"]
    if not isinstance(whole, Mapping) or not {"state", "param_groups"} <= whole.keys():
        raise ZeroError(
            "load_state_dict() takes what state_dict() gives: a dict with 'state' and 'param_groups'."
        )
    if members := inner.sharding.layout.groups.get(inner.optimizer):
        whole = numbering.to_stage(whole, {slot.name for slot in live.slots.values()}, members)
    sizes, given = (
        [len(group["params"]) for group in groups] for groups in (live_groups, whole["param_groups"])
    )
    if sizes != given:
        raise ZeroError(
            f"this optimizer's groups have {sizes} parameters, but the state dict's have {given}."
        )
    numbers = {slot.name: number for number, slot in live.slots.items()}
    keys = {
        numbers.get(key, number): key
        for own, group in zip(live_groups, whole["param_groups"], strict=True)
        for number, key in zip(own["params"], group["params"], strict=True)
    }
    listed = set(keys.values())
    state = {key: value for key, value in whole["state"].items() if key not in listed}
    entries = {}
    for number, slot in live.slots.items():
        if not (entry := whole["state"].get(keys.get(number))):
            continue
        for name, value in entry.items() if inner.cut is Cut.ELEMENTWISE else ():
            if isinstance(value, torch.Tensor) and value.numel() > 1 and value.shape != slot.whole_shape:
                raise ZeroError(
                    f"{name} of {slot.name} has shape {tuple(value.shape)}, not {tuple(slot.whole_shape)}."
                )
        entries[number] = entry
        if slot.is_mine:
            state[number] = inner.part_of_state(slot, entry)
    groups = [
        {**group, "params": own["params"]}
        for own, group in zip(live_groups, whole["param_groups"], strict=True)
    ]
    inner.sharding.ready()
    inner.sharding.fence.wait()
    live.load({**whole, "state": state, "param_groups": groups}, entries, None)
