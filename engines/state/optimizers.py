"""Optimizer state by parameter name, so that it does not depend on how the optimizer was built or sharded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from engines.errors import printable
from engines.state.protocol import SaveContext
from engines.state.sharded import Sharded, Spread, is_dtensor
from engines.state.stored import Stored
from engines.state.tensors import UNINITIALISED

if TYPE_CHECKING:
    from engines.state.restore import LoadContext
    from engines.state.survey import Survey

# These choose a kernel or label the parameters. They belong to this run, not to the saved one.
_LIVE_SETTINGS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
_SCHEDULER_SETTINGS = frozenset({"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"})
_PARAMETER_SHAPED = frozenset({"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "exp_inf"})


class Slot(NamedTuple):
    """A live parameter. Where its name is unknown, its position in the optimizer stands in."""

    name: str | int
    shape: tuple[int, ...]
    trainable: bool = True


def match_parameters(
    saved: Any,
    groups: Sequence[Sequence[Slot]],
    context: LoadContext,
    *,
    check_shapes: bool = False,
    unfit: set[str | int] | None = None,
) -> dict[str | int, dict[str, Any]] | None:
    """The saved state of each live parameter that has some, or `None` after reporting why they do not fit.

    Names are matched where both sides have them, and positions otherwise. Parameters that were reported as
    missing or differently shaped are left out, and added to `unfit`.
    """
    if not _is_optimizer_state(saved):
        context.mismatch("an optimizer here, but something else in the checkpoint")
        return None
    saved_groups = [group["params"] for group in saved["param_groups"]]
    if len(saved_groups) != len(groups):
        context.mismatch(f"{len(groups)} parameter groups here, but {len(saved_groups)} in the checkpoint")
        return None
    matched, unfit = {}, set() if unfit is None else unfit
    for index, (slots, keys) in enumerate(zip(groups, saved_groups, strict=True)):
        where = context.at("param_groups", index)
        by_name = any(type(key) is str for key in keys) and any(type(slot.name) is str for slot in slots)
        pairs = _by_name(slots, keys, saved["state"], where) if by_name else _by_order(slots, keys, where)
        if pairs is None:
            return None
        unfit.update({slot.name for slot in slots if slot.trainable} - {slot.name for slot, _ in pairs})
        for slot, key in pairs:
            if key not in saved["state"]:
                continue
            matched[slot.name] = saved["state"][key]
            for name in _PARAMETER_SHAPED & matched[slot.name].keys() if check_shapes or not by_name else ():
                stored = matched[slot.name][name]
                if isinstance(stored, Stored) and stored.shape != slot.shape:
                    context.at("state", key, name).mismatch(
                        f"{stored.shape} in the checkpoint, but parameter {slot.name} is {slot.shape}"
                    )
                    unfit.add(slot.name)
    return {name: state for name, state in matched.items() if name not in unfit}


def group_settings(live: Mapping[str, Any], saved: Mapping[str, Any], context: LoadContext) -> dict[str, Any]:
    """The settings to put in a live parameter group, such as its learning rate."""
    ignored = _LIVE_SETTINGS | _SCHEDULER_SETTINGS
    lacking, surplus = live.keys() - saved.keys() - ignored, saved.keys() - live.keys() - ignored
    if lacking and surplus and not context.partial and _family(live) != _family(saved):
        context.mismatch(
            f"saved by another kind of optimizer, with {printable(sorted(map(str, surplus)))} "
            f"in place of {sorted(lacking)}"
        )
    return {key: context.adopt(live.get(key), saved[key]) for key in saved if key not in _LIVE_SETTINGS}


def _family(group: Mapping[str, Any]) -> set[str]:
    """Leaves out the keys that users label their groups with."""
    telling = {
        "betas",
        "momentum",
        "alpha",
        "rho",
        "lr_decay",
        "etas",
        "momentum_decay",
        "ns_steps",
        "amsgrad",
    }
    return telling & group.keys()


def _is_optimizer_state(saved: Any) -> bool:
    return (
        isinstance(saved, dict)
        and isinstance(saved.get("state"), dict)
        and isinstance(saved.get("param_groups"), list)
        and all(
            isinstance(group, dict)
            and isinstance(group.get("params"), list)
            and all(type(key) in (str, int) for key in group["params"])
            and all(isinstance(saved["state"].get(key, {}), dict) for key in group["params"])
            for group in saved["param_groups"]
        )
    )


def _by_name(
    slots: Sequence[Slot], keys: Sequence[Any], state: Mapping[Any, Any], context: LoadContext
) -> list[tuple[Slot, Any]]:
    saved, live = set(keys), {slot.name for slot in slots}
    for slot in slots:
        if slot.trainable and slot.name not in saved:
            context.missing(slot.name)
    for key in keys:
        if key not in live and key in state:
            context.unexpected(key)
    return [(slot, slot.name) for slot in slots if slot.name in saved]


def _by_order(
    slots: Sequence[Slot], keys: Sequence[Any], context: LoadContext
) -> list[tuple[Slot, Any]] | None:
    # Some libraries leave frozen parameters out of their groups.
    for candidates in (slots, [slot for slot in slots if slot.trainable]):
        if len(candidates) == len(keys):
            return list(zip(candidates, keys, strict=True))
    context.mismatch(f"{len(slots)} parameters here, but {len(keys)} in the checkpoint")
    return None


def _dtypes(optimizer: Optimizer) -> list[str]:
    return sorted({str(p.dtype) for group in optimizer.param_groups for p in group["params"]})


def _indexed(optimizer: Optimizer, packed: Any) -> dict[int, torch.Tensor] | None:
    """The parameters by the numbers in `packed`, or `None` if that is a state dict of some other form."""
    if not _is_optimizer_state(packed):
        return None
    numbers = [number for group in packed["param_groups"] for number in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return dict(zip(numbers, parameters, strict=True)) if len(numbers) == len(parameters) else None


def unsupported(optimizer: Optimizer) -> str | None:
    """Why its state can be neither saved nor loaded, where torch's own error would mislead."""
    # By class name, since importing the class is slow.
    if any(cls.__name__ == "ZeroRedundancyOptimizer" for cls in type(optimizer).__mro__):
        return "a ZeroRedundancyOptimizer has a state dict on one rank only; use ZeroPlugin at stage 1"
    if any(is_lazy(parameter) for group in optimizer.param_groups for parameter in group["params"]):
        return UNINITIALISED
    return None


def optimizer_state(optimizer: Optimizer, survey: Survey, context: SaveContext) -> Any:
    packed = optimizer.state_dict()
    parameters = _indexed(optimizer, packed)
    if parameters is None:
        return packed
    names = {number: survey.get(id(parameter), number) for number, parameter in parameters.items()}
    fence = survey.fence_of(optimizer)
    context.notes["parameter_dtypes"] = _dtypes(optimizer)

    def guarded(value: Any) -> Any:
        dense = (type(value) is torch.Tensor and value.layout == torch.strided) or is_dtensor(value)
        return Sharded.of(value, fence=fence, watch=value) if dense else value

    state = Spread()
    for number, entry in packed["state"].items():
        defer = fence is not None and number in parameters
        state[names.get(number, number)] = {k: guarded(v) for k, v in entry.items()} if defer else entry
    groups = [{**group, "params": [names[n] for n in group["params"]]} for group in packed["param_groups"]]
    return {**packed, "state": state, "param_groups": groups}


def restore_optimizer(optimizer: Optimizer, saved: Any, context: LoadContext) -> None:
    if reason := unsupported(optimizer):
        context.mismatch(reason)
        return
    packed = optimizer.state_dict()
    parameters = _indexed(optimizer, packed)
    if parameters is None:
        loaded = context.adopt(packed, saved)
        context.after(lambda: optimizer.load_state_dict(loaded))
        return
    slots = {
        number: Slot(context.parameter_names.get(id(p), number), tuple(p.shape), p.requires_grad)
        for number, p in parameters.items()
    }
    groups = [[slots[number] for number in group["params"]] for group in packed["param_groups"]]
    from_torch = type(optimizer).__module__.startswith("torch.")
    unfit: set[str | int] = set()
    matched = match_parameters(saved, groups, context, check_shapes=from_torch, unfit=unfit)
    if matched is None:
        return
    if misshapen := context.plan.misshapen:
        # Whatever an optimizer calls its state, that of a parameter with another shape cannot fit.
        unfit.update(slots[n].name for n, p in parameters.items() if Sharded.of(p).identity in misshapen)
    reported = len(context.plan.mismatched)
    settings = [
        live | group_settings(live, stored, context.at("param_groups", index))
        for index, (live, stored) in enumerate(
            zip(packed["param_groups"], saved["param_groups"], strict=True)
        )
    ]
    if len(context.plan.mismatched) > reported:
        return
    same_precision = context.notes.get("parameter_dtypes") == _dtypes(optimizer)
    state = {
        number: {
            key: _target(parameters[number], packed["state"].get(number, {}).get(key), key, value, context)
            for key, value in matched[slot.name].items()
        }
        for number, slot in slots.items()
        if slot.name in matched and slot.name not in unfit
    }
    state |= {n: entry for n, entry in packed["state"].items() if n in slots and slots[n].name in unfit}
    listed = {key for group in saved["param_groups"] for key in group["params"]}
    # Some optimizers keep entries of their own among those of the parameters.
    own = context.fetch({k: v for k, v in saved["state"].items() if k not in listed and type(k) is str})
    loaded = {
        key: context.adopt(packed.get(key), saved[key]) for key in saved.keys() - {"state", "param_groups"}
    }
    loaded["state"] = own | {number: dict(entry) for number, entry in state.items()}
    loaded["param_groups"] = settings

    def apply() -> None:
        optimizer.load_state_dict(loaded)
        for number, entry in state.items():
            _undo_casts(optimizer.state[parameters[number]], entry, same_precision)

    context.after(apply)


def _target(parameter: torch.Tensor, live: Any, key: str, saved: Any, context: LoadContext) -> Any:
    if not isinstance(saved, Stored):
        return context.fetch(saved)
    if (
        isinstance(live, torch.Tensor)
        and live.ndim
        and (live.shape, live.dtype) == (saved.shape, saved.dtype)
    ):
        return context.fill(live, saved)
    if saved.shape == parameter.shape and key != "step":
        like = parameter if is_dtensor(parameter) else parameter.detach().as_subclass(torch.Tensor)
        return context.fill(torch.empty_like(like, dtype=saved.dtype, requires_grad=False), saved)
    return context.fetch(saved)


def _undo_casts(live: dict[str, Any], loaded: dict[str, Any], same_precision: bool) -> None:
    """torch casts every tensor to its parameter's dtype, counters too, and garbles strings."""
    for key, value in loaded.items():
        now = live.get(key)
        if isinstance(value, torch.Tensor) and isinstance(now, torch.Tensor):
            if now.dtype != value.dtype and (same_precision or not value.is_floating_point()):
                live[key] = value.to(now.device)
        elif key in live and not isinstance(now, torch.Tensor) and not _has_tensors(value):
            live[key] = value


def _has_tensors(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_tensors, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor)
