"""Matching a saved optimizer's groups and per-parameter state to a live one's."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from engines.state.restore import LoadContext
from engines.state.stored import Stored

_PARAMETER_SHAPED = frozenset({"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "exp_inf"})


class GroupMember(NamedTuple):
    """A parameter in a live group. Where its name is unknown, its position in the optimizer stands in."""

    name: str | int
    shape: tuple[int, ...]
    trainable: bool = True


class Before(NamedTuple):
    """What is known of the live parameters' past, by their live names. Most have none."""

    renamable: Collection[str | int]
    """Their modules' own code may have loaded them from other keys, so they go by position too."""
    names: Mapping[Any, str | None]
    shapes: Mapping[str | int, tuple[int, ...] | None]
    """`None` if only another rank knows."""


class Matched(NamedTuple):
    state: dict[str | int, dict[str, Any]]
    """The saved state of each live parameter that has some."""
    unfit: set[str | int]
    """Parameters that were reported as missing or differently shaped. Their live state stays."""
    sources: list[list[int]] | None
    """The saved groups that each live group's parameters were in. `None` if none has changed its group."""


_Pairs = list[tuple[GroupMember, Any]]


def match_parameters(
    saved: Any,
    groups: Sequence[Sequence[GroupMember]],
    context: LoadContext,
    *,
    check_shapes: bool,
    before: Before,
) -> Matched | None:
    """By name where both sides have names, and otherwise by position. `None` after reporting a mismatch."""
    saved_groups = [group["params"] for group in saved["param_groups"]]
    places: dict[Any, int] = {
        key: at for at, keys in enumerate(saved_groups) for key in keys if type(key) is str
    }
    named = [
        (index, before.names.get(member.name, member.name))
        for index, members in enumerate(groups)
        for member in members
        if type(member.name) is str
    ]
    sources, by_position = None, set[str | int]()
    if len(saved_groups) == len(groups) and all(places.get(key, index) == index for index, key in named):
        pairs: _Pairs = []
        for index, (members, keys) in enumerate(zip(groups, saved_groups, strict=True)):
            where = context.at("param_groups", index)
            if any(type(key) is str for key in keys) and any(type(member.name) is str for member in members):
                pairs += _by_name(members, keys, saved["state"], where, before)
            elif (ordered := _by_order(members, keys, where)) is not None:
                pairs += ordered
                by_position.update(member.name for member in members)
            else:
                return None
    elif named and places:
        pairs, sources = _across_groups(groups, saved_groups, saved["state"], context, before)
    else:
        context.mismatch(
            f"{len(groups)} parameter groups here, but {len(saved_groups)} in the checkpoint. State can "
            "follow parameters to other groups only by name, for which their module must be in the state"
        )
        return None
    trainable = {member.name for members in groups for member in members if member.trainable}
    matched, unfit = {}, trainable - {member.name for member, _ in pairs}
    for member, key in pairs:
        if key not in saved["state"]:
            continue
        entry = matched[member.name] = saved["state"][key]
        shape = before.shapes.get(member.name, member.shape)
        is_checked = shape is not None and (check_shapes or member.name in by_position)
        for name in _PARAMETER_SHAPED & entry.keys() if is_checked else ():
            if isinstance(stored := entry[name], Stored) and stored.shape != shape:
                context.at("state", key, name).mismatch(
                    f"{stored.shape} in the checkpoint, but parameter {member.name} is {shape}"
                )
                unfit.add(member.name)
    return Matched({name: state for name, state in matched.items() if name not in unfit}, unfit, sources)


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
    before: Before,
) -> _Pairs:
    saved, former = set(keys), {member.name: before.names.get(member.name, member.name) for member in members}
    found: dict[str | int, Any] = {name: key for name, key in former.items() if key in saved}
    if len(members) == len(keys):
        claimed = set(found.values())
        for member, key in zip(members, keys, strict=True):
            if member.name in before.renamable and member.name not in found and key not in claimed:
                found[member.name] = key
    _report_rest(members, found, context)
    taken = set(found.values())
    for key in keys:
        if key not in taken and key in state:
            context.unexpected(key)
    return [(member, found[member.name]) for member in members if member.name in found]


def _across_groups(
    groups: Sequence[Sequence[GroupMember]],
    saved_groups: Sequence[Sequence[Any]],
    state: Mapping[Any, Any],
    context: LoadContext,
    before: Before,
) -> tuple[_Pairs, list[list[int]]]:
    """Where groups were split, merged or reordered, so that a position means nothing."""
    places = {key: index for index, keys in enumerate(saved_groups) for key in keys}
    everyone = [member for members in groups for member in members]
    former = {m.name: before.names.get(m.name, m.name) for m in everyone if type(m.name) is str}
    found: dict[str | int, Any] = {name: key for name, key in former.items() if key in places}
    # One parameter that no module holds, such as a temperature, cannot be taken for another.
    unnamed = [m.name for m in everyone if type(m.name) is int], [key for key in places if type(key) is int]
    if len(unnamed[0]) == len(unnamed[1]) == 1:
        found[unnamed[0][0]] = unnamed[1][0]
    for index, members in enumerate(groups):
        _report_rest(members, found, context.at("param_groups", index))
    taken = set(found.values())
    for key, index in places.items():
        if key not in taken and key in state:
            context.at("param_groups", index).unexpected(key)
    sources = [sorted({places[found[m.name]] for m in members if m.name in found}) for members in groups]
    return [(member, found[member.name]) for member in everyone if member.name in found], sources


def _report_rest(members: Sequence[GroupMember], found: Collection[str | int], context: LoadContext) -> None:
    for member in members:
        if member.trainable and member.name not in found:
            context.missing(member.name)


def _by_order(members: Sequence[GroupMember], keys: Sequence[Any], context: LoadContext) -> _Pairs | None:
    # Some libraries leave frozen parameters out of their groups.
    for candidates in (members, [member for member in members if member.trainable]):
        if len(candidates) == len(keys):
            return list(zip(candidates, keys, strict=True))
    context.mismatch(f"{len(members)} parameters here, but {len(keys)} in the checkpoint")
    return None
