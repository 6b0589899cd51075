"""Matching a saved optimizer's groups, settings and per-parameter state to a live one's."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from engines.errors import printable
from engines.state.restore import LoadContext
from engines.state.stored import Stored

# These choose a kernel or label the parameters. They belong to this run, not to the saved one.
_LIVE_SETTINGS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
_SCHEDULER_SETTINGS = frozenset({"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"})
_TELLING_SETTINGS = {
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
_PARAMETER_SHAPED = frozenset({"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "exp_inf"})


class GroupMember(NamedTuple):
    """A parameter in a live group. Where its name is unknown, its position in the optimizer stands in."""

    name: str | int
    shape: tuple[int, ...]
    trainable: bool = True


class Matched(NamedTuple):
    state: dict[str | int, dict[str, Any]]
    """The saved state of each live parameter that has some."""
    unfit: set[str | int]
    """Parameters that were reported as missing or differently shaped. Their live state stays."""


def match_parameters(
    saved: Any,
    groups: Sequence[Sequence[GroupMember]],
    context: LoadContext,
    *,
    check_shapes: bool,
    renamable: Collection[str | int] = (),
) -> Matched | None:
    """By name where both sides have names, and otherwise by position. `None` after reporting a mismatch.

    A `renamable` parameter may have been saved under another name, and then goes by its position too.
    """
    if not is_optimizer_state(saved):
        context.mismatch("an optimizer here, but something else in the checkpoint")
        return None
    saved_groups = [group["params"] for group in saved["param_groups"]]
    if len(saved_groups) != len(groups):
        context.mismatch(f"{len(groups)} parameter groups here, but {len(saved_groups)} in the checkpoint")
        return None
    matched, unfit = {}, set[str | int]()
    for index, (members, keys) in enumerate(zip(groups, saved_groups, strict=True)):
        where = context.at("param_groups", index)
        by_name = any(type(key) is str for key in keys) and any(
            type(member.name) is str for member in members
        )
        pairs = (
            _by_name(members, keys, saved["state"], where, renamable)
            if by_name
            else _by_order(members, keys, where)
        )
        if pairs is None:
            return None
        unfit.update(
            {member.name for member in members if member.trainable} - {member.name for member, _ in pairs}
        )
        for member, key in pairs:
            if key not in saved["state"]:
                continue
            matched[member.name] = saved["state"][key]
            for name in (
                _PARAMETER_SHAPED & matched[member.name].keys() if check_shapes or not by_name else ()
            ):
                stored = matched[member.name][name]
                if isinstance(stored, Stored) and stored.shape != member.shape:
                    context.at("state", key, name).mismatch(
                        f"{stored.shape} in the checkpoint, but parameter {member.name} is {member.shape}"
                    )
                    unfit.add(member.name)
    return Matched({name: state for name, state in matched.items() if name not in unfit}, unfit)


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
    return _TELLING_SETTINGS & group.keys()


def is_optimizer_state(saved: Any) -> bool:
    return (
        isinstance(saved, dict)
        and isinstance(saved.get("state"), dict)
        and isinstance(saved.get("param_groups"), list)
        and all(
            isinstance(group, dict)
            and isinstance(group.get("params"), list)
            and {str, int}.issuperset(map(type, group["params"]))
            and all(
                issubclass(kind, dict)
                for kind in set(map(type, map(saved["state"].get, group["params"], itertools.repeat({}))))
            )
            for group in saved["param_groups"]
        )
    )


def _by_name(
    members: Sequence[GroupMember],
    keys: Sequence[Any],
    state: Mapping[Any, Any],
    context: LoadContext,
    renamable: Collection[str | int],
) -> list[tuple[GroupMember, Any]]:
    saved, live = set(keys), {member.name for member in members}
    found = {name: name for name in live & saved}
    if len(members) == len(keys):
        for member, key in zip(members, keys, strict=True):
            if member.name in renamable and member.name not in saved and key not in live:
                found[member.name] = key
    for member in members:
        if member.trainable and member.name not in found:
            context.missing(member.name)
    taken = set(found.values())
    for key in keys:
        if key not in taken and key in state:
            context.unexpected(key)
    return [(member, found[member.name]) for member in members if member.name in found]


def _by_order(
    members: Sequence[GroupMember], keys: Sequence[Any], context: LoadContext
) -> list[tuple[GroupMember, Any]] | None:
    # Some libraries leave frozen parameters out of their groups.
    for candidates in (members, [member for member in members if member.trainable]):
        if len(candidates) == len(keys):
            return list(zip(candidates, keys, strict=True))
    context.mismatch(f"{len(members)} parameters here, but {len(keys)} in the checkpoint")
    return None
