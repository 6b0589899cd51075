"""The settings, such as the learning rate, that each of an optimizer's groups has after a load."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from engines.errors import printable
from engines.state.changes import Regrouping
from engines.state.restore import LoadContext
from engines.state.stored import Stored

Group = Mapping[str, Any]

# These choose a kernel or label the parameters. They belong to this run, not to the saved one.
_LIVE_SETTINGS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
_SCHEDULER_SETTINGS = frozenset({"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"})
RATES = _SCHEDULER_SETTINGS | {"lr"}
"""What a schedule is worked out from."""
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
_ADVICE = 'Pass optimizer_settings="live" to keep all of the script\'s settings.'


def loaded_groups(
    optimizer: Optimizer,
    live: Sequence[Group],
    saved: Sequence[Group],
    sources: list[list[int]] | None,
    context: LoadContext,
) -> list[dict[str, Any]]:
    """`sources` has the saved groups behind each live one, unless each is still in its place."""
    adaptation, groups = context.plan.adaptation, []
    origins = [[saved[at] for at in own] for own in sources or ([at] for at in range(len(saved)))]
    for index, (group, stored) in enumerate(zip(live, origins, strict=True)):
        where = context.at("param_groups", index)
        for each in stored[:1]:
            _check_kind(group, each, where)
        if adaptation.changes.live_settings:
            taken = _progress(optimizer, group, stored, where)
        elif sources is None:
            taken = {key: value for key, value in stored[0].items() if key not in _LIVE_SETTINGS}
        else:
            taken = _agreed(group, stored, where)
        take = where.adopt if sources is None else partial(_own_copy, where)
        groups.append({**group, **{key: take(group.get(key), value) for key, value in taken.items()}})
    adaptation.has_settings = True
    if sources is not None:
        adaptation.report.regrouped[context.name] = sources
        lacks_rates = any(
            _disputed(stored) & RATES if stored else group["params"]
            for group, stored in zip(live, origins, strict=True)
        )
        adaptation.regroupings[id(optimizer.param_groups)] = Regrouping(sources, len(saved), lacks_rates)
        if not adaptation.changes.live_settings:
            _warn_of_splits(live, groups, sources, context)
    return groups


def _check_kind(live: Group, saved: Group, context: LoadContext) -> None:
    ignored = _LIVE_SETTINGS | _SCHEDULER_SETTINGS
    lacking, surplus = live.keys() - saved.keys() - ignored, saved.keys() - live.keys() - ignored
    # The family leaves out the keys that users label their groups with.
    same_family = _TELLING_SETTINGS & live.keys() == _TELLING_SETTINGS & saved.keys()
    if lacking and surplus and not context.partial and not same_family:
        context.mismatch(
            f"saved by another kind of optimizer, with {printable(sorted(map(str, surplus)))} "
            f"in place of {sorted(lacking)}"
        )


def _own_copy(context: LoadContext, live: Any, saved: Any) -> Any:
    """Schedulers change a rate that is a tensor in place, so the groups of a split must not share one."""
    if not isinstance(saved, Stored):
        return context.adopt(live, saved)
    device = live.device if isinstance(live, torch.Tensor) else "cpu"
    return context.fill(torch.empty(saved.shape, dtype=saved.dtype, device=device), saved)


def _agreed(live: Group, saved: Sequence[Group], context: LoadContext) -> dict[str, Any]:
    """The settings that all the saved groups have in common. A label, such as a name, stays the live one."""
    disputed = {key for key in _disputed(saved) & live.keys() if not isinstance(live[key], str)}
    if disputed:
        context.warn(
            f"{printable(context.name)} has parameters from saved groups that differ in "
            f"{', '.join(sorted(disputed))}, so it keeps the script's values for that. {_ADVICE}"
        )
        _note_kept(sorted(disputed), context)
    kept = _LIVE_SETTINGS | disputed | (RATES if disputed & RATES else set())
    return {
        key: value
        for group in saved[:1]
        for key, value in group.items()
        if key not in kept and not isinstance(live.get(key), str)
    }


def _disputed(groups: Sequence[Group]) -> set[str]:
    keys = {key for group in groups for key in group} - _LIVE_SETTINGS
    return {key for key in keys if not all(_same(groups[0].get(key), other.get(key)) for other in groups[1:])}


def _warn_of_splits(
    live: Sequence[Group], loaded: Sequence[Group], sources: list[list[int]], context: LoadContext
) -> None:
    """A group is usually split in order to give its parts different settings, which the load undoes."""
    lost = {
        key
        for one, other in itertools.combinations(range(len(live)), 2)
        if set(sources[one]) & set(sources[other])
        for key in _disputed([live[one], live[other]]) - _disputed([loaded[one], loaded[other]])
    }
    if lost:
        context.warn(
            f"The script gives the groups of {printable(context.name)} different {', '.join(sorted(lost))}, "
            f"but they were one group in the checkpoint, so they all get its value. {_ADVICE}"
        )


def _progress(
    optimizer: Optimizer, live: Group, saved: Sequence[Group], context: LoadContext
) -> dict[str, Any]:
    """What is no setting: some optimizers keep a count of steps, or an estimate, in their groups."""
    settings = _setting_names(optimizer, live)
    for group in saved:
        # RMSprop, unlike SGD, makes its momentum buffer at the first step only.
        needs_state = ["amsgrad", "centered", *["momentum"] * ("centered" in live)]
        if added := [key for key in needs_state if live.get(key) and not group.get(key, True)]:
            context.mismatch(f"{added[0]} is on here, and the checkpoint lacks the state that it needs")
    # Under a schedule the two rates are from different steps.
    compared = (live.keys() & settings) - _LIVE_SETTINGS - ({"lr"} if "initial_lr" in live else set())
    _note_kept([key for key in live if key in compared and key in _disputed([live, *saved])], context)
    is_from_torch = type(optimizer).__module__.startswith("torch.")
    return {
        key: value
        for group in saved[:1]
        for key, value in group.items()
        if key not in settings and not is_from_torch
    }


def _setting_names(optimizer: Optimizer, live: Group) -> set[str]:
    """The optimizer's arguments, a scheduler's additions, and whatever the script has put in the group."""
    inner = getattr(optimizer, "optimizer", optimizer)  # As in accelerate's wrapper.
    classes = [cls for cls in type(inner).__mro__ if "__init__" in vars(cls)]
    arguments = {name for cls in classes for name in inspect.signature(vars(cls)["__init__"]).parameters}
    added = live.keys() - optimizer.defaults.keys() - {"step"}
    return {*arguments, *added, *RATES, *_LIVE_SETTINGS, *_TELLING_SETTINGS, "weight_decay", "eps"}


def _note_kept(keys: Sequence[str], context: LoadContext) -> None:
    context.plan.adaptation.report.kept_settings.extend(context.at(key).name for key in keys)


def _same(one: Any, other: Any) -> bool:
    """The value of a stored tensor is not known yet."""
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, torch.Tensor | Stored) or isinstance(other, torch.Tensor | Stored):
        return one is other
    return bool(one == other)
