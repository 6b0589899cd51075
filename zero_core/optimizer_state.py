"""A sharded optimizer's state as the plain optimizer would have it: for checkpoints, and whole.

All of it goes through the user's optimizer's own `state_dict` and `load_state_dict`, since some classes
keep more there, or in another form, than `state` shows.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from engines.state import optimizers
from engines.state.sharded import Sharded, Spread
from engines.state.stored import Stored, map_leaves
from engines.state.survey import changes_only_in_step
from zero_core import precision
from zero_core.errors import ZeroError
from zero_core.hybrid import numbering
from zero_core.inner import Inner, scalar_device
from zero_core.model_state import sharded
from zero_core.sharding.cuts import Cut
from zero_core.sharding.slot import Slot
from zero_core.torch_private import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

if TYPE_CHECKING:
    from engines import LoadContext, SaveContext


@dataclass
class _Packed:
    """The optimizer's state dict, with this rank's parts, and the slot behind each number in it."""

    content: dict[str, Any]
    slots: dict[int, Slot]

    @classmethod
    def of(cls, inner: Inner) -> _Packed:
        inner.slots()
        with inner.unguarded():
            content = inner.optimizer.state_dict()
        params = inner.params()
        try:
            numbers = [number for group in content["param_groups"] for number in group["params"]]
            pairs = list(zip(numbers, map(inner.sharding.slot_of, params), strict=True))
            content["state"].items()
        except (KeyError, TypeError, ValueError, AttributeError):
            raise ZeroError(
                f"{type(inner.optimizer).__name__}.state_dict() is not in torch's form, with 'state' and "
                "'param_groups', so ZeRO cannot tell which state is which parameter's."
            ) from None
        return cls(content, {number: slot for number, slot in pairs if slot is not None})

    def groups(self) -> list[list[Slot]]:
        return [
            [self.slots[n] for n in group["params"] if n in self.slots]
            for group in self.content["param_groups"]
        ]


def _group_of_each(content: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    return {number: group for group in content["param_groups"] for number in group["params"]}


def _is_part(slot: Slot, value: object) -> bool:
    split = slot.is_cut or slot.share is not None
    return split and isinstance(value, torch.Tensor) and value.shape == slot.part_shape


def _dtypes(packed: _Packed) -> list[str]:
    return sorted({str(slot.values.dtype) for slot in packed.slots.values() if slot.trained})


def describe(inner: Inner, context: SaveContext) -> dict[str, Any]:
    packed = _Packed.of(inner)
    defer = context.snapshot != "eager" and changes_only_in_step(inner.optimizer)
    context.notes["parameter_dtypes"] = _dtypes(packed)

    def leaf(slot: Slot, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            return tensor
        guard = {"fence": inner.sharding.fence, "watch": tensor} if defer else {}
        if _is_part(slot, tensor):
            return sharded(slot, tensor.detach(), **guard)
        whole = Sharded.of(tensor, **guard)
        # Parameters that share a table on this rank may be on different ranks after the next load.
        whole.identity = None
        return whole

    state = Spread()
    for number, entry in packed.content["state"].items():
        if (slot := packed.slots.get(number)) is None:
            state[number] = entry
        elif entry and slot.is_mine:
            state[slot.name] = map_leaves(entry, partial(leaf, slot))
    groups = [
        {**group, "params": [slot.name for slot in slots]}
        for group, slots in zip(packed.content["param_groups"], packed.groups(), strict=True)
    ]
    if whole := inner.sharding.layout.groups.get(inner.optimizer):
        groups = list(map(numbering.whole_group, groups, whole))
    return {**packed.content, "state": state, "param_groups": groups}


def restore(inner: Inner, saved: Any, context: LoadContext) -> None:
    inner.sharding.fence.wait()
    packed = _Packed.of(inner)
    groups = inner.sharding.layout.groups.get(inner.optimizer) or [
        [optimizers.Slot(slot.name, tuple(slot.whole_shape), slot.param.requires_grad) for slot in slots]
        for slots in packed.groups()
    ]
    matched = optimizers.match_parameters(saved, groups, context, check_shapes=inner.is_from_torch)
    if matched is None:
        return
    state, group_of = {}, _group_of_each(packed.content)
    for number, slot in packed.slots.items():
        if slot.name in matched and slot.is_mine:
            live, where = packed.content["state"].get(number, {}), context.at("state", slot.name)
            state[number] = _targets(slot, live, group_of[number], where, matched[slot.name])
    listed = {key for group in saved["param_groups"] for key in group["params"]}
    # Some optimizers keep entries of their own among those of the parameters.
    own = context.fetch(
        {key: value for key, value in saved["state"].items() if key not in listed and type(key) is str}
    )
    content = {
        key: context.adopt(packed.content.get(key), saved[key])
        for key in saved.keys() - {"state", "param_groups"}
    }
    content["state"] = own | state
    content["param_groups"] = [
        live | optimizers.group_settings(live, stored, context.at("param_groups", index))
        for index, (live, stored) in enumerate(
            zip(packed.content["param_groups"], saved["param_groups"], strict=True)
        )
    ]
    stepped = [
        slot
        for slot in packed.slots.values()
        if matched.get(slot.name) and not _unstepped(matched[slot.name], slot)
    ]
    dtypes = context.notes.get("parameter_dtypes")
    context.after(lambda: _load(inner, packed, content, stepped, dtypes))


def _unstepped(state: Mapping[str, Any], slot: Slot) -> bool:
    # Adagrad makes state for frozen parameters too, which says nothing about their having been trained.
    return not slot.trained and state.keys() == {"step", "sum"}


def _targets(
    slot: Slot,
    live: Mapping[Any, Any],
    group: Mapping[str, Any],
    context: LoadContext,
    saved: Mapping[Any, Any],
) -> dict[Any, Any]:
    """One parameter's state, in tensors that the load will fill."""
    state = {}
    for key, value in saved.items():
        if not isinstance(value, Stored):
            state[key] = map_leaves(value, partial(_target, slot, None, context))
        elif not value.shape and (device := scalar_device(slot, key, group)).type != "cpu":
            # `load_state_dict` would move each to the GPU with a wait of its own.
            state[key] = context.fill(torch.empty((), dtype=value.dtype, device=device), value)
        else:
            state[key] = _target(slot, live.get(key), context, value)
    return state


def _target(slot: Slot, live: Any, context: LoadContext, saved: Any) -> Any:
    if not isinstance(saved, Stored) or saved.shape != slot.whole_shape or not saved.shape:
        return context.fetch(saved)
    reusable = isinstance(live, torch.Tensor) and (live.shape, live.dtype) == (slot.part_shape, saved.dtype)
    part = live if reusable else torch.empty(slot.part_shape, dtype=saved.dtype, device=slot.values.device)
    context.fill(sharded(slot, part), saved)
    return part


def _load(inner: Inner, packed: _Packed, content: dict[str, Any], stepped: list[Slot], dtypes: Any) -> None:
    for slot in stepped:
        inner.sharding.begin_training(slot)
    same_precision = dtypes == _dtypes(packed)
    entries = {number: dict(entry) for number, entry in content["state"].items() if number in packed.slots}
    with inner.on_parts(keep_places=True):
        inner.optimizer.load_state_dict(content)
    # torch has given every tensor its parameter's dtype and device, counters too, and taken strings for
    # sequences.
    group_of = _group_of_each(content)
    for number, entry in entries.items():
        slot = packed.slots[number]
        live = inner.optimizer.state[slot.param]
        for key, value in entry.items():
            now = live.get(key)
            if isinstance(value, torch.Tensor) and isinstance(now, torch.Tensor):
                is_counter = inner.is_from_torch and not now.ndim
                device = scalar_device(slot, key, group_of[number]) if is_counter else now.device
                if now.dtype != value.dtype and (same_precision or not value.is_floating_point()):
                    live[key] = value.to(device)
                elif now.device != device:
                    live[key] = value.to(device, now.dtype)
            elif key in live and not any(
                isinstance(item, torch.Tensor) for item in tree_leaves((now, value))
            ):
                live[key] = value


@dataclass
class _Part:
    dtype: torch.dtype


@torch.no_grad()
def gather(inner: Inner) -> dict[str, Any]:
    packed, sharding = _Packed.of(inner), inner.sharding
    sharding.wait_for_weights()
    state = {
        key: precision.to_host(value)
        for key, value in packed.content["state"].items()
        if key not in packed.slots
    }
    for number, slot in packed.slots.items():
        leaves, form = tree_flatten(packed.content["state"].get(number) or {})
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
    rest = {key: value for key, value in packed.content.items() if key != "state"}
    own = {"state": state, **copy.deepcopy(tree_map_only(torch.Tensor, precision.to_host, rest))}
    if groups := sharding.layout.groups.get(inner.optimizer):
        return numbering.to_whole(own, {n: slot.name for n, slot in packed.slots.items()}, groups, sharding)
    return own


@torch.no_grad()
def scatter(inner: Inner, whole: Mapping[str, Any]) -> None:
    packed = _Packed.of(inner)
    live_groups = packed.content["param_groups"]
    if not isinstance(whole, Mapping) or not {"state", "param_groups"} <= whole.keys():
        raise ZeroError(
            "load_state_dict() takes what state_dict() gives: a dict with 'state' and 'param_groups'."
        )
    if members := inner.sharding.layout.groups.get(inner.optimizer):
        whole = numbering.to_stage(whole, {slot.name for slot in packed.slots.values()}, members)
    sizes, given = (
        [len(group["params"]) for group in groups] for groups in (live_groups, whole["param_groups"])
    )
    if sizes != given:
        raise ZeroError(
            f"this optimizer's groups have {sizes} parameters, but the state dict's have {given}."
        )
    numbers = {slot.name: number for number, slot in packed.slots.items()}
    keys = {
        numbers.get(key, number): key
        for live, group in zip(live_groups, whole["param_groups"], strict=True)
        for number, key in zip(live["params"], group["params"], strict=True)
    }
    listed = set(keys.values())
    state = {key: value for key, value in whole["state"].items() if key not in listed}
    stepped = []
    for number, slot in packed.slots.items():
        if not (entry := whole["state"].get(keys.get(number))):
            continue
        for name, value in entry.items() if inner.cut is Cut.ELEMENTWISE else ():
            if isinstance(value, torch.Tensor) and value.numel() > 1 and value.shape != slot.whole_shape:
                raise ZeroError(
                    f"{name} of {slot.name} has shape {tuple(value.shape)}, not {tuple(slot.whole_shape)}."
                )
        if not _unstepped(entry, slot):
            stepped.append(slot)
        if slot.is_mine:
            state[number] = inner.part_of_state(slot, entry)
    groups = [
        {**group, "params": live["params"]}
        for live, group in zip(live_groups, whole["param_groups"], strict=True)
    ]
    inner.sharding.ready()
    inner.sharding.fence.wait()
    _load(inner, packed, {**whole, "state": state, "param_groups": groups}, stepped, None)
