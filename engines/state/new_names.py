"""Saved state under its live names: a module's, an optimizer's, and that of a plain dict of tensors."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from engines.state.changes import FormerName
from engines.state.own_code import as_versions, saved_metadata
from engines.state.paths import child_name
from engines.state.restore import LoadContext
from engines.state.stored import Stored
from engines.torch_private import set_module_versions


def module_with_new_names(
    saved: dict[Any, Any],
    keys: Collection[str],
    parameters: Iterable[tuple[str, object]],
    context: LoadContext,
) -> dict[Any, Any]:
    """`keys` are those of the live state dict, and `parameters` has a tied one under each of its keys."""
    names = _new_names(saved, [key for key in saved if type(key) is str], keys, context, is_model=True)
    former, where = {new: old for old, new in names.items()}, context.name.replace("/", ".")
    for key, parameter in parameters:
        if key in keys:
            found = context.plan.adaptation.former_names.setdefault(id(parameter), [])
            found.append(FormerName(where, key, former.get(key)))
    renamed = OrderedDict((names.get(k, k), v) for k, v in saved.items() if k in names or type(k) is not str)
    metadata, moved = saved_metadata(saved, context.notes, context.name), _moved_prefixes(names)
    kept = {prefix: own for prefix, own in metadata.items() if prefix not in moved or not prefix}
    metadata = {new: metadata[old] for old, new in moved.items() if old in metadata}
    set_module_versions(renamed, as_versions(kept | metadata))
    return renamed


def _moved_prefixes(names: Mapping[str, str]) -> dict[str, str]:
    """Where each submodule has gone, as far as the keys tell, so that its version goes with it."""
    moved: dict[str, str] = {}
    for old, new in names.items():
        was, now = old.split("."), new.split(".")
        while was and now and was.pop() == now.pop():
            moved.setdefault(".".join([*was, ""]), ".".join([*now, ""]))
    return {old: new for old, new in moved.items() if old != new}


def dict_with_new_names(live: dict[Any, Any], saved: dict[Any, Any], context: LoadContext) -> dict[Any, Any]:
    """Only the keys of tensors are names of parameters or buffers."""
    tensors = {key: None for key, value in saved.items() if type(key) is str and isinstance(value, Stored)}
    names = _new_names(saved, tensors, live, context, is_model=False)
    if len(names) == len(tensors) and all(old == new for old, new in names.items()):
        return saved
    renamed = copy.copy(saved)
    renamed.clear()
    for key, value in saved.items():
        if key in names or key not in tensors:
            renamed[names.get(key, key)] = value
    return renamed


def optimizer_dict_with_new_names(live: Any, saved: Any, context: LoadContext) -> dict[Any, Any]:
    """A state dict that goes by parameter names, as those of `torch.distributed.checkpoint` do."""
    listed = _listed(saved)
    names = _new_names(saved["state"], listed, _listed(live), context.at("state"), is_model=False)

    def is_kept(key: Any) -> bool:
        return key in names or key not in listed

    state = {names.get(key, key): entry for key, entry in saved["state"].items() if is_kept(key)}
    groups = [
        {**group, "params": [names.get(key, key) for key in group["params"] if is_kept(key)]}
        for group in saved["param_groups"]
    ]
    return {**saved, "state": state, "param_groups": groups}


def saved_names(
    saved: Any, members: Collection[str], parameters: Mapping[str, object], context: LoadContext
) -> dict[str, str | None]:
    """The name in the `saved` optimizer of each of the live one's `members`, or `None` if it has none.

    It follows what the modules have done for those of the `parameters` that they hold.
    """
    adaptation, listed = context.plan.adaptation, _listed(saved)
    if adaptation.renaming is None:
        return {}
    found: dict[str, str | None] = {}
    for name, parameter in parameters.items():
        if (former := adaptation.former_names.get(id(parameter))) is not None:
            plain = [each.saved for each in former if each.saved is not None]
            # An optimizer that spans modules with equal keys has each module's place before them.
            full = [f"{each.module}.{each.saved}" for each in former if each.saved is not None]
            choices = plain + full if any(each.live == name for each in former) else full + plain
            found[name] = next((choice for choice in choices if choice in listed), None)
    if rest := [name for name in members if name not in found]:
        names = adaptation.renaming.new_names(listed, members, context.name, is_model=True)
        former_of = {new: old for old, new in names.items()}
        found |= {name: former_of.get(name) for name in rest}
    state = context.at("state")
    for new, old in found.items():
        if old not in (None, new) and old in saved["state"]:
            adaptation.report.renamed[state.at(old).name] = state.at(new).name
    return found


def _listed(optimizer: Any) -> dict[str, None]:
    return {key: None for group in optimizer["param_groups"] for key in group["params"] if type(key) is str}


def _new_names(
    saved: Collection[Any],
    keys: Collection[str],
    live: Collection[Any],
    context: LoadContext,
    *,
    is_model: bool,
) -> dict[str, str]:
    """Of `keys`. Reports the new names, and the keys whose places they have taken."""
    adaptation = context.plan.adaptation
    assert adaptation.renaming is not None
    names = adaptation.renaming.new_names(dict.fromkeys(keys), live, context.name, is_model=is_model)
    for key in keys:
        if key not in names:
            context.unexpected(key)
        elif names[key] != key and names[key] in live and key in saved:
            adaptation.report.renamed[child_name(context.name, key)] = child_name(context.name, names[key])
    return names
