"""Optimizer state by parameter name, so that it does not depend on how the optimizer was built or sharded.

All of it goes through the optimizer's own `state_dict` and `load_state_dict`, since some classes keep more
there, or in another form, than `state` shows. A library that shards parameters subclasses `ParameterPieces`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import Parameter, is_lazy
from torch.optim import Optimizer

from engines.errors import StateMismatch, printable
from engines.state import resizing
from engines.state.changes import Shape
from engines.state.fence import Fence
from engines.state.group_settings import loaded_groups
from engines.state.modules import as_tensor
from engines.state.new_names import saved_names
from engines.state.objects import SHARDS, SUBCLASS, Described
from engines.state.optimizer_matching import Before, GroupMember, is_optimizer_state, match_parameters
from engines.state.parameter_index import ParameterIndex
from engines.state.protocol import SaveContext
from engines.state.recurring import Recurring, glance, nested
from engines.state.restore import LoadContext
from engines.state.sharded import Sharded, Spread, is_dtensor
from engines.state.stored import Stored
from engines.state.subclasses import describe_subclass, plain_like, wraps_tensors
from engines.state.tensors import UNINITIALISED
from engines.trees import map_leaves, walk


class ParameterPieces:
    """Where this rank's pieces of one parameter's state live. Here, as the parameter's own do."""

    is_held = True
    """Whether this rank has any of the state."""
    is_cut = False
    """Whether the optimizer sees a slice of the parameter, as a tensor of its own."""
    may_change_shape = True
    """Whether its module's own loading code can give the parameter another shape."""

    def __init__(self, member: GroupMember, parameter: torch.Tensor) -> None:
        self.member, self.parameter = member, parameter

    @property
    def identity(self) -> Hashable:
        """That of the parameter's `Sharded` in its module's load."""
        return id(self.parameter) if is_lazy(self.parameter) else Sharded.of(self.parameter).identity

    def describe(self, entry: dict[Any, Any], fence: Fence | None) -> dict[Any, Any] | None:
        """What to save for the state in `entry`, if anything."""

        def guarded(value: Any) -> Any:
            dense = (type(value) is torch.Tensor and value.layout == torch.strided) or is_dtensor(value)
            return Sharded.of(value, fence=fence, watch=value) if dense else value

        return entry if fence is None else {key: guarded(value) for key, value in entry.items()}

    def flattened(self, entry: dict[Any, Any], fence: Fence | None) -> dict[Any, Any]:
        """`entry` with each tensor subclass, such as a quantized moment, taken apart."""
        wrapping = [key for key, value in entry.items() if wraps_tensors(value)]
        if not wrapping:
            return entry
        if self.is_cut:
            raise StateMismatch(
                f"{wrapping[0]} of {self.member.name} is a slice in a {type(entry[wrapping[0]]).__name__}, "
                'which cannot be joined with the others. Set optimizer.zero_sharding = "per_parameter"'
            )

        def leaf(inner: torch.Tensor) -> Sharded:
            whole = Sharded.of(inner, fence=fence, watch=inner if fence else None)
            whole.identity = None  # A table that parameters share here may be on several ranks later.
            return whole

        return entry | {key: describe_subclass(entry[key], leaf, needs_no_live=True) for key in wrapping}

    def object_for(self, live: Any, saved: Described, context: LoadContext) -> Any:
        if saved.kind == SHARDS and not wraps_tensors(live) and is_dtensor(self.parameter):
            live = plain_like(self.parameter, self.parameter.dtype)  # For its layout.
        if saved.kind == SUBCLASS and self.is_cut:
            context.mismatch(
                f"a whole {printable(saved.class_name)} in the checkpoint, which cannot be sliced"
            )
        return context.adopt(live, saved)

    def target(self, key: Any, live: Any, saved: Any, group: Mapping[str, Any], context: LoadContext) -> Any:
        """The value under `key` to give `load_state_dict`, in tensors that the load will fill."""
        if not isinstance(saved, Stored):
            return context.fetch(saved)
        if (
            isinstance(live, torch.Tensor)
            and live.ndim
            and not wraps_tensors(live)
            and (live.shape, live.dtype) == (saved.shape, saved.dtype)
        ):
            return context.fill(live, saved)
        if not is_lazy(self.parameter) and saved.shape == self.parameter.shape and key != "step":
            like = self.parameter
            if wraps_tensors(like):
                return context.fill(plain_like(like, saved.dtype), saved)
            like = like if is_dtensor(like) else like.detach().as_subclass(torch.Tensor)
            return context.fill(torch.empty_like(like, dtype=saved.dtype, requires_grad=False), saved)
        return context.fetch(saved)

    def weights(self) -> torch.Tensor:
        """This rank's part of the parameter, in the form that the optimizer's state has."""
        return as_tensor(self.parameter).detach()

    def as_target(self, part: torch.Tensor) -> torch.Tensor | Sharded:
        """What to fill, for a tensor that is laid out as `weights` is."""
        return part

    def resized(
        self, key: Any, saved: Any, old: Shape, group: Mapping[str, Any], context: LoadContext
    ) -> Any:
        """As `target`, for a parameter that was saved with the shape `old`. The new part is as at step 0."""
        if not isinstance(saved, Stored):
            return map_leaves(
                saved,
                lambda leaf: (
                    self.resized(key, leaf, old, group, context)
                    if isinstance(leaf, Stored)
                    else context.fetch(leaf)
                ),
            )
        shape = resizing.state_shape(key, saved, old, self.member.shape)
        if shape is None or shape == saved.shape:
            return self.target(key, None, saved, group, context)
        is_like = shape == self.member.shape
        if is_like and resizing.starts_as_weight(key):
            part = self.weights().to(saved.dtype, copy=True)
        else:
            if (value := resizing.first_value(key, group)) is None:
                context.warn(
                    f"It is not known what the optimizer's {printable(key)} starts as, so resize has filled "
                    "its new part with zeros."
                )
            like = self.weights() if is_like else torch.empty(shape, device="cpu")
            part = torch.full_like(like, value or 0.0, dtype=saved.dtype)
        context.at(key).fill(self.as_target(part) if is_like else part, saved)
        return part

    def device_for(self, key: Any, loaded: torch.Tensor, group: Mapping[str, Any]) -> torch.device:
        """Where a tensor belongs, now that `load_state_dict` has placed it."""
        return loaded.device


class OptimizerState:
    """An optimizer's state dict, `packed`, with the pieces behind each parameter's number in it."""

    def __init__(
        self, optimizer: Optimizer, packed: dict[str, Any], pieces: Mapping[int, ParameterPieces]
    ) -> None:
        self.optimizer, self.packed, self.pieces = optimizer, packed, pieces

    def groups(self) -> Sequence[Sequence[GroupMember]]:
        """The parameters of each group, on all ranks together."""
        return [
            [self.pieces[number].member for number in group["params"] if number in self.pieces]
            for group in self.packed["param_groups"]
        ]

    def dtypes(self) -> list[str]:
        """Those that the optimizer steps in."""
        return sorted({str(pieces.parameter.dtype) for pieces in self.pieces.values()})

    def describe(self, context: SaveContext, fence: Fence | None, *, layout: object = None) -> dict[str, Any]:
        """With a `layout`, which stands for where the pieces live, its state may be a `Recurring`."""
        context.notes["parameter_dtypes"] = self.dtypes()
        state = None
        if layout is not None:
            names = [pieces.member.name for pieces in self.pieces.values()]
            state = _recurring(self.packed, (layout, list(self.pieces), names), fence, lambda: self)
        groups = [
            {**group, "params": [member.name for member in members]}
            for group, members in zip(self.packed["param_groups"], self.groups(), strict=True)
        ]
        return {**self.packed, "state": state or self.entries(fence), "param_groups": groups}

    def entries(self, fence: Fence | None) -> Spread:
        state = Spread()
        for number, entry in self.packed["state"].items():
            if (pieces := self.pieces.get(number)) is None:
                state[number] = entry
            elif (described := pieces.describe(pieces.flattened(entry, fence), fence)) is not None:
                state[pieces.member.name] = described
        state.vacant = [
            p.member.name for p in self.pieces.values() if p.is_held and p.member.name not in state
        ]
        return state

    def restore(self, saved: Any, context: LoadContext) -> None:
        if not is_optimizer_state(saved):
            context.mismatch("an optimizer here, but something else in the checkpoint")
            return
        packed, from_torch = self.packed, type(self.optimizer).__module__.startswith("torch.")
        before = self._before(saved, context)
        matched = match_parameters(saved, self.groups(), context, check_shapes=from_torch, before=before)
        if matched is None:
            return
        reported = len(context.plan.mismatched)
        groups = loaded_groups(
            self.optimizer, packed["param_groups"], saved["param_groups"], matched.sources, context
        )
        if len(context.plan.mismatched) > reported:
            return
        listed = {key for group in saved["param_groups"] for key in group["params"]}
        # Some optimizers keep entries of their own among those of the parameters.
        state = context.fetch({k: v for k, v in saved["state"].items() if k not in listed and type(k) is str})
        misshapen, group_of, whole = context.plan.misshapen, _group_of_each(packed), {}
        for number, pieces in self.pieces.items():
            name, live = pieces.member.name, packed["state"].get(number)
            entry, old = matched.state.get(name), before.shapes.get(name)
            # Whatever an optimizer calls its state, that of a parameter with another shape cannot fit.
            unfit = name in matched.unfit or (misshapen and pieces.identity in misshapen)
            if unfit or (old and entry and not _can_resize(entry, old, pieces.member, context)):
                if live is not None:
                    state[number] = live
            elif entry is not None:
                whole[number], where = entry, context.at("state", name)
                if pieces.is_held and old:
                    state[number] = {
                        key: pieces.resized(key, value, old, group_of[number], where)
                        for key, value in entry.items()
                    }
                elif pieces.is_held:
                    state[number] = {
                        key: pieces.object_for((live or {}).get(key), value, where.at(key))
                        if isinstance(value, Described)
                        else pieces.target(key, (live or {}).get(key), value, group_of[number], where)
                        for key, value in entry.items()
                    }
        others = saved.keys() - {"state", "param_groups"}
        content = {key: context.adopt(packed.get(key), saved[key]) for key in others}
        content |= {"state": state, "param_groups": groups}
        context.after(lambda: self.load(content, whole, context.notes.get("parameter_dtypes")))
        for pieces in (self.pieces[number] for number in whole):
            is_resized = pieces.may_change_shape and pieces.member.name in before.shapes
            if is_resized or id(pieces.parameter) in context.plan.reshaped:
                context.after(partial(_check_reshaped, pieces, context))

    def _before(self, saved: Any, context: LoadContext) -> Before:
        plan, own = context.plan, {pieces.member.name: pieces for pieces in self.pieces.values()}
        renamable = {name for name, pieces in own.items() if id(pieces.parameter) in plan.renamable}
        if not plan.adaptation.changes:
            return Before(renamable, {}, {})
        members = {m.name: None for group in self.groups() for m in group if isinstance(m.name, str)}
        parameters = {name: own[name].parameter for name in members if name in own}
        shapes: dict[str | int, Shape | None] = {}
        if plan.adaptation.changes.resize:
            known = plan.adaptation.saved_shapes
            shapes = {
                name: known[pieces.identity] for name, pieces in own.items() if pieces.identity in known
            }
            shapes |= {name: None for name in members if name not in own}
        return Before(renamable, saved_names(saved, members, parameters, context), shapes)

    def load(self, content: dict[str, Any], whole: Mapping[int, Mapping[Any, Any]], dtypes: object) -> None:
        """`content` has this rank's pieces of the state that is `whole`, and that was kept for `dtypes`."""
        entries = {number: dict(entry) for number, entry in content["state"].items() if number in self.pieces}
        self.load_state_dict(content, whole)
        same_precision, group_of = dtypes == self.dtypes(), _group_of_each(content)
        # torch has cast every tensor to its parameter's dtype, counters too, and has garbled strings.
        for number, entry in entries.items():
            pieces = self.pieces[number]
            live = self.optimizer.state[pieces.parameter]
            for key, value in entry.items():
                now = live.get(key)
                if isinstance(value, torch.Tensor) and isinstance(now, torch.Tensor):
                    device = pieces.device_for(key, now, group_of[number])
                    if now.dtype != value.dtype and (same_precision or not value.is_floating_point()):
                        live[key] = value.to(device)
                    elif now.device != device:
                        live[key] = value.to(device, now.dtype)
                elif key in live and not any(
                    isinstance(leaf, torch.Tensor) for _, leaf in walk((now, value), _is_nested)
                ):
                    live[key] = value

    def load_state_dict(self, content: dict[str, Any], whole: Mapping[int, Mapping[Any, Any]]) -> None:
        self.optimizer.load_state_dict(content)


def _can_resize(entry: Mapping[Any, Any], old: Shape, member: GroupMember, context: LoadContext) -> bool:
    """Reports a mismatch if not."""
    for (key, *_), leaf in walk(entry):
        unknown = isinstance(leaf, Stored) and resizing.state_shape(key, leaf, old, member.shape) is None
        if unknown or (isinstance(leaf, Described) and leaf.kind in (SHARDS, SUBCLASS)):
            context.at("state", member.name, key).mismatch(
                f"it cannot be resized, since it is quantized or does not follow the shape {old} of its "
                "parameter. With strict=False, that parameter's state starts afresh"
            )
            return False
    return True


def _check_reshaped(pieces: ParameterPieces, context: LoadContext) -> None:
    """The module may have fitted the saved weight to the parameter, and not the parameter to it."""
    member, shape = pieces.member, tuple(pieces.parameter.shape)
    if shape != member.shape:
        context.at("state", member.name).mismatch(
            f"{member.shape} in the checkpoint, but the parameter is {shape}"
        )


def _is_nested(value: object) -> bool:
    return isinstance(value, dict | list | tuple)


def _group_of_each(content: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    return {number: group for group in content["param_groups"] for number in group["params"]}


def numbered_parameters(optimizer: Optimizer, packed: Any) -> dict[int, torch.Tensor] | None:
    """The parameters by the numbers in `packed`, or `None` if that is a state dict of some other form."""
    if not is_optimizer_state(packed):
        return None
    numbers = [number for group in packed["param_groups"] for number in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return dict(zip(numbers, parameters, strict=True)) if len(numbers) == len(parameters) else None


def unsupported(optimizer: Optimizer, reshaped: Container[int] = ()) -> str | None:
    """Why its state can be neither saved nor loaded, where torch's own error would mislead."""
    # By class name, since importing the class is slow.
    if any(cls.__name__ == "ZeroRedundancyOptimizer" for cls in type(optimizer).__mro__):
        return "a ZeroRedundancyOptimizer has a state dict on one rank only; use ZeroPlugin at stage 1"
    unusual = (group for group in optimizer.param_groups if set(map(type, group["params"])) != {Parameter})
    if any(is_lazy(p) and id(p) not in reshaped for group in unusual for p in group["params"]):
        return UNINITIALISED
    return None


def _unsharded(
    optimizer: Optimizer, packed: Any, names: Mapping[int, str], reshaped: Mapping[int, tuple[int, ...]]
) -> OptimizerState | None:
    if (parameters := numbered_parameters(optimizer, packed)) is None:
        return None
    pieces = {
        number: ParameterPieces(
            GroupMember(names.get(id(p), number), reshaped.get(id(p)) or tuple(p.shape), p.requires_grad), p
        )
        for number, p in parameters.items()
    }
    return OptimizerState(optimizer, packed, pieces)


def _recurring(
    packed: Mapping[str, Any], members: object, fence: Fence | None, whole: Callable[[], Any]
) -> Recurring | None:
    """`members` is a signature of the parameters, and `whole` gives the `OptimizerState`."""
    keys, values = nested(packed["state"]) or (None, [])
    if keys is None or (seen := glance(values, fenced=fence is not None)) is None:
        return None
    signature = members, fence, keys, seen.signature
    return Recurring(signature, seen.data, values if fence else (), lambda: whole().entries(fence))


def optimizer_state(optimizer: Optimizer, context: SaveContext, index: ParameterIndex) -> Any:
    packed, fence = optimizer.state_dict(), index.fence_of(optimizer)
    if (parameters := numbered_parameters(optimizer, packed)) is None:
        return packed
    whole: Callable[[], Any] = partial(_unsharded, optimizer, packed, index, {})
    numbers, found = list(parameters), index.names_of(parameters.values())
    if index.memo is None or (state := _recurring(packed, (numbers, found), fence, whole)) is None:
        return whole().describe(context, fence)
    # As `describe`, without the objects that it takes for each parameter.
    dtypes = {parameter.dtype for parameter in parameters.values()}
    context.notes["parameter_dtypes"] = sorted(map(str, dtypes))
    names = {number: number if name is None else name for number, name in zip(numbers, found, strict=True)}
    groups = [{**group, "params": list(map(names.get, group["params"]))} for group in packed["param_groups"]]
    return {**packed, "state": state, "param_groups": groups}


def restore_optimizer(optimizer: Optimizer, saved: Any, context: LoadContext) -> None:
    reshaped = context.plan.reshaped
    if reason := unsupported(optimizer, reshaped):
        context.mismatch(reason)
    elif state := _unsharded(optimizer, packed := optimizer.state_dict(), context.parameter_names, reshaped):
        state.restore(saved, context)
    elif context.plan.adaptation.changes.live_settings:
        raise StateMismatch(
            f'optimizer_settings is "live", but the state dict of {type(optimizer).__name__} has no '
            "'state' and 'param_groups' that tell its settings from its state. Nothing was changed."
        )
    else:
        loaded = context.adopt(packed, saved)
        context.after(lambda: optimizer.load_state_dict(loaded))
