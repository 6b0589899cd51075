"""Which parts of a module have saving or loading code of their own, and the metadata that such code reads."""

from __future__ import annotations

import ast
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from engines.errors import StateMismatch, printable
from engines.state.module_parts import ModuleParts
from engines.state.paths import child_name
from engines.state.recurring import Memo
from engines.state.sharded import PerRank
from engines.state.wrappers import plain_key
from engines.torch_private import (
    has_load_code,
    has_load_post_hook,
    has_save_code,
    module_versions,
    overrides,
    set_module_versions,
)

_NOTE = "module_metadata"
_UNVERSIONED = {"version": 1}


class OwnCode(NamedTuple):
    """The plain prefixes, each for `str.startswith`, of the keys that a module's own code may handle."""

    saves: tuple[str, ...]
    loads: tuple[str, ...]
    """That code sees the saved values before they are copied, and may rename, change or drop them."""
    checks: tuple[str, ...]
    """That code runs after the copy, and may excuse missing and unexpected keys."""

    @classmethod
    def of(cls, module: nn.Module) -> OwnCode:
        parts = list(prefixed_modules(module))

        def where(has: Callable[[nn.Module], bool]) -> tuple[str, ...]:
            return tuple(plain_key(module, prefix) for prefix, part in parts if has(part))

        # torch calls this method of the outermost module only.
        loads = ("",) if overrides(module, "load_state_dict") else where(has_load_code)
        return cls(where(has_save_code), loads, where(has_load_post_hook))


def saves_itself(module: nn.Module) -> bool:
    return ModuleParts(module).saves_itself


def prefixed_modules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, part in module.named_modules(remove_duplicate=False):
        yield name and f"{name}.", part


def note_metadata(
    module: nn.Module | None,
    state: Mapping[Any, Any],
    notes: dict[str, Any],
    name: str,
    *,
    memo: Memo | None = None,
    parts: ModuleParts | None = None,
) -> None:
    """Keep what `state_dict()` attached to `state`: for each value, as a literal, the prefixes that have it.

    JSON would not tell a version `(1, 2)` from `[1, 2]`. A `memo` for a module needs its `parts`.
    """
    if not (versions := module_versions(state)):
        return
    group = functools.partial(_grouped, module, state, versions)
    if memo is None or (parts and parts.saves_itself):
        grouped = group()
    else:
        # A module's are new at each call. Those of a state dict that the caller keeps may yet be changed.
        signature = (parts.signature, versions) if parts else repr(versions), list(state)
        grouped = memo.recall((_NOTE, name), signature, group)
    if grouped:
        notes.setdefault(_NOTE, {})[name] = grouped


def _grouped(
    module: nn.Module | None, state: Mapping[Any, Any], versions: Mapping[str, Any]
) -> dict[str, list[str]]:
    # A module with no keys may stand in the place of another pipeline stage's, whose version it is not.
    holders = {""}
    for owner in {key[: key.rfind(".") + 1] for key in state if type(key) is str}:
        prefix = plain_key(module, owner)
        while prefix not in holders:
            holders.add(prefix)
            prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
    by_prefix = {plain_key(module, path and f"{path}."): own for path, own in versions.items()}
    grouped: dict[str, list[str]] = {}
    for prefix, own in by_prefix.items():
        if prefix in holders or own != _UNVERSIONED:
            grouped.setdefault(repr(dict(own)), []).append(prefix)
    for text in [text for text in grouped if not _is_literal(text)]:
        loads = () if module is None else OwnCode.of(module).loads
        if read := [prefix for prefix in grouped.pop(text) if prefix.startswith(loads)]:
            raise StateMismatch(
                f"the state dict's metadata for {read[0].rstrip('.') or 'the model'} is {printable(text)}, "
                "and only numbers, strings and their containers can be kept there. Use get_extra_state()"
            )
    return grouped


def saved_metadata(saved: Mapping[Any, Any], notes: Mapping[str, Any], name: str) -> dict[str, Any]:
    """By plain prefix. A state dict that was saved as such carries its own."""
    if (attached := module_versions(saved)) is not None:
        return {path and f"{path}.": dict(own) for path, own in attached.items()}
    try:
        grouped = notes.get(_NOTE, {}).get(name, {})
        metadata = {prefix: _parse(text) for text, prefixes in grouped.items() for prefix in prefixes}
        if not all(isinstance(prefix, str) for prefix in metadata):
            raise ValueError("a key prefix is not a string")
        return metadata
    except Exception as error:
        raise StateMismatch(f"The metadata of {printable(name)} is malformed: {printable(error)}") from error


def with_metadata(state: Any, notes: Mapping[str, Mapping[str, Any]], *, of_modules: bool) -> Any:
    """A checkpoint's values, in which each state dict has its metadata again, as after `torch.load`.

    Without `of_modules`, only those do that were saved as state dicts.
    """
    noted = [note for note in notes.values() if type(note.get(_NOTE)) is dict]
    owners = {name: note for note in noted for name in note[_NOTE]}

    def attach(value: Any, name: str) -> Any:
        if name in owners and type(value) in (OrderedDict, dict):
            if of_modules or type(value) is OrderedDict:
                value = OrderedDict(value)
                set_module_versions(value, as_versions(saved_metadata({}, owners[name], name)))
        elif not any(owner.startswith(name and f"{name}/") for owner in owners):
            return value
        elif isinstance(value, PerRank):
            value.value = attach(value.value, name)
        elif isinstance(value, dict):
            for key, item in value.items():
                value[key] = attach(item, child_name(name, key))
        elif type(value) in (list, tuple):
            return type(value)(attach(item, child_name(name, str(at))) for at, item in enumerate(value))
        return value

    return attach(state, "")


def as_versions(metadata: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """In the form that a state dict carries, and as copies, since modules may write to them."""
    return OrderedDict((prefix.removesuffix("."), dict(own)) for prefix, own in metadata.items())


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> dict[Any, Any]:
    return dict(ast.literal_eval(text))


def _is_literal(text: str) -> bool:
    try:
        _parse(text)
    except (ValueError, SyntaxError):
        return False
    return True
