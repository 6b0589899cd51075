"""An optimizer's state dict under a pipeline: between one stage's numbers and the whole model's."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from engines.sharding_api import GroupMember
from zero_core.errors import ZeroError
from zero_core.layout import join_stages
from zero_core.sharding.base import Sharding

Groups = Sequence[Sequence[GroupMember]]


def whole_group(group: Mapping[str, Any], members: Sequence[GroupMember]) -> dict[str, Any]:
    """One stage's `group`, with the names of all stages' parameters."""
    return {**group, **{key: [m.name for m in members] for key in group.keys() & {"params", "param_names"}}}


def to_whole(
    own: dict[str, Any], names: Mapping[int, str], groups: Groups, sharding: Sharding
) -> dict[str, Any]:
    """The plain optimizer's state dict, from each stage's `own`. Collective."""
    named = {names.get(key, key): entry for key, entry in own["state"].items()}
    state = join_stages(named, sharding.layout, sharding.topology)
    numbers = {member.name: at for at, member in enumerate(itertools.chain(*groups))}
    whole = [
        whole_group(group, members) | {"params": [numbers[member.name] for member in members]}
        for group, members in zip(own["param_groups"], groups, strict=True)
    ]
    return own | {"state": {numbers.get(key, key): e for key, e in state.items()}, "param_groups": whole}


def to_stage(whole: Mapping[str, Any], held: set[str], groups: Groups) -> dict[str, Any]:
    """The part of the plain optimizer's state dict that concerns the parameters in `held`."""
    sizes, given = [len(members) for members in groups], [len(g["params"]) for g in whole["param_groups"]]
    if sizes != given:
        raise ZeroError(
            f"this optimizer's groups have {sizes} parameters, but the state dict's have {given}."
        )
    state, kept = dict(whole["state"]), []
    for group, members in zip(whole["param_groups"], groups, strict=True):
        keys, names = list(group["params"]), [member.name for member in members]
        if set(keys) == set(names):
            names = keys
        places = [at for at, name in enumerate(names) if name in held]
        for key, name in zip(keys, names, strict=True):
            if name not in held:
                state.pop(key, None)
        lists = group.keys() & {"params", "param_names"}
        kept.append({**group, **{key: [group[key][at] for at in places] for key in lists}})
    return {**whole, "state": state, "param_groups": kept}
