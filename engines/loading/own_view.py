"""A checkpoint as one rank saved it, where the ranks' states differed.

The manifest has the lowest rank's values and the union of the ranks' keys. At the world size that saved, a
rank's piece table has what it needs to turn that into its own. At any other, a rank gets the manifest's.
"""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from engines.errors import SaveFailed, printable
from engines.format import tree
from engines.format.documents import damaged
from engines.format.regions import Region, region_of
from engines.format.tree import COPY, OWN, Path
from engines.reader.source import RankTable, SavedFiles
from engines.state.capture import Capture
from engines.state.codecs import is_stateful
from engines.state.paths import child_name, name_of
from engines.state.restore import LoadPlan
from engines.state.sharded import Piece, Sharded
from engines.state.stored import Stored
from engines.state.values import NAMESPACES, live_kind
from engines.trees import walk


class _Live(NamedTuple):
    """What the live state has at a path."""

    value: Any = None
    in_object: bool = False
    """It is a part of some object's `state_dict()`, whose form may depend on what the object has done."""

    def items(self) -> dict[str, Any]:
        """By step, as its node in a tree would have them."""
        value = self.value
        if type(value) is defaultdict:
            value = None, dict(value)
        elif type(value) is deque:
            value = list(value), value.maxlen
        elif type(value) in NAMESPACES:
            value = vars(value)
        elif (kind := live_kind(value)) and not isinstance(value, dict):
            value = kind.split(value)[0]
        if isinstance(value, Mapping):
            return {step: item for key, item in value.items() if (step := _step_of(key)) is not None}
        if isinstance(value, list | tuple):
            return {str(index): item for index, item in enumerate(value)}
        return {}


def _step_of(key: Any) -> str | None:
    try:
        return tree.step_of(key if type(key) is str else Capture(key).tree())
    except SaveFailed:  # No checkpoint has such a key.
        return None


class OwnView:
    """`table` is this rank's, or `None` at another world size."""

    def __init__(self, source: SavedFiles, table: RankTable | None, state: Mapping[Any, Any]) -> None:
        self._source, self._table, self._by_rank = source, table, source.manifest.by_rank
        self._entries = {child_name("", key) for key in state}
        self._live: dict[Path, _Live] = {(): _Live(state)}
        self.unasked: list[str] = []
        """Keys that only some ranks saved, and that this one does not load."""
        self.tensors: dict[str, Stored] = {}
        """This rank's own versions, by the names that the tree has for them."""
        if table is not None:
            self.tensors = {n.removesuffix(OWN): own for n, own in table.tensors.items() if n.endswith(OWN)}
            for name, copy in table.tensors.items():
                if name.endswith(COPY) and (shared := source.tensors.get(name.removesuffix(COPY))):
                    self.tensors[shared.name] = replace(
                        self.tensors.get(shared.name, shared), working_copy=copy
                    )
        try:
            self._values = {path: name_of(path) for path in self._by_rank.values}
            self._keys = {name_of((*path, step)) for path, steps in self._by_rank.keys for step in steps}
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise damaged(source.path, f"a path in it is malformed ({printable(repr(error))})") from error

    def tree(self) -> Any:
        own = {} if self._table is None else self._table.values
        changes: dict[Path, Callable[[Any], Any]] = {}
        for path in self._by_rank.values:
            if (label := tree.own_label(path)) in own and self._is_loaded(path):
                live = self._live_at(path, into_objects=False)
                changes[path] = functools.partial(_with_asked, own[label], live, path)
        for path, lacked in self._by_rank.keys:
            if self._is_loaded(path):
                saved, live = own.get(tree.own_label(path)), self._live_at(path, into_objects=True)
                changes[path] = functools.partial(self._narrow, path, set(lacked), saved, live)
        try:
            return tree.patched(self._source.manifest.tree, changes)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            reason = f"its state by rank is malformed ({printable(repr(error))})"
            raise damaged(self._source.path, reason) from error

    def _is_loaded(self, path: Path) -> bool:
        return not path or name_of(path[:1]) in self._entries

    def _live_at(self, path: Path, *, into_objects: bool) -> _Live:
        live = self._live[()]
        for length, step in enumerate(path, 1):
            if path[:length] not in self._live:
                self._live[path[:length]] = _Live(live.items().get(step), live.in_object)
            live = self._live[path[:length]]
            # Modules, optimizers and the like plan their own loads, and ZeRO's would gather a state dict.
            plans = isinstance(live.value, nn.Module | Optimizer) or hasattr(live.value, "restore_state")
            if into_objects and is_stateful(live.value) and not plans:
                live = self._live[path[:length]] = _Live(live.value.state_dict(), True)
        return live

    def _narrow(self, path: Path, lacked: set[str], saved: Any, live: _Live, node: Any) -> Any:
        """Of the keys that only some ranks had, keep this rank's own, or those that it asks for."""
        items, present = tree.children(node, path), live.items()
        own, asked = None if saved is None else lacked.intersection(saved), lacked & present.keys()
        if not path:
            self.unasked += [name_of((step,)) for step in sorted(lacked - asked) if own is None]
            return node
        if not live.in_object and _holds_tensors(live.value):
            kept = asked | {step for step in own or () if not any(tree.tensor_names(items.get(step)))}
        elif own is None:
            kept = asked or lacked
        elif live.in_object:
            # It asks for another rank's tensors if the job is laid out in another way.
            kept = asked if _holds_tensors([present[step] for step in asked - own]) else own
        else:
            kept = own | asked
        self.unasked += [name_of((*path, step)) for step in sorted(lacked - kept)]
        steps = [step for step in (*(saved or ()), *items) if step in kept or step not in lacked]
        return tree.with_children(node, {step: items[step] for step in steps})

    def private(self, keys: Sequence[str]) -> list[str]:
        """Those of the checkpoint's `keys` that other ranks may not even see."""
        names = {*self._keys, *self._values.values()}
        return [key for key in keys if is_under(key, names)] if names else []

    def displaced(self, plan: LoadPlan) -> list[str]:
        """The entries in which this rank wants other pieces of a tensor than those that it has its own of."""
        if self._table is None or not self.tensors:
            return []
        placed = self._table.pieces
        return sorted(
            {
                _entry_of(stored)
                for stored, pieces in plan.reads
                if self._shared(stored) is not stored
                and _regions(stored, pieces) != {piece.region for piece in placed.get(stored.name, ())}
            }
        )

    def fall_back(self, plan: LoadPlan, entries: Collection[str]) -> None:
        """Read the manifest's tensors in these entries, lest one be made of several ranks' versions."""
        if entries and self.tensors:
            plan.reads[:] = [
                (self._shared(stored) if _entry_of(stored) in entries else stored, pieces)
                for stored, pieces in plan.reads
            ]

    def _shared(self, stored: Stored) -> Stored:
        """The manifest's version of a rank's own, if it has one of the same form."""
        if stored.owner is None or not stored.name.endswith(OWN):
            return stored
        shared = self._source.tensors.get(stored.name.removesuffix(OWN), stored)
        return shared if (shared.shape, shared.dtype) == (stored.shape, stored.dtype) else stored

    def not_restored(self, displaced: Collection[str]) -> list[str]:
        """What differed by rank, and comes back as the lowest rank had it."""
        if self._table is not None:
            return [printable(n) for n in self._by_rank.tensors if n.partition("/")[0] in displaced]
        names = (*self._values.values(), *self._by_rank.tensors)
        return [printable(name) for name in names if name.partition("/")[0] in self._entries]


def is_under(name: str, keys: Collection[str]) -> bool:
    parts = name.split("/")
    return any("/".join(parts[:count]) in keys for count in range(1, len(parts) + 1))


def _with_asked(own: Any, live: _Live, path: Path, union: Any) -> Any:
    """A rank's own node, with the other ranks' keys that the user's own dicts ask for."""
    present, kind = live.items(), tree.kind_of(own, path)
    if live.in_object or not present or not kind or kind != tree.kind_of(union, path) or tree.is_sealed(own):
        return own
    items = tree.children(own, path)
    for step, item in tree.children(union, path).items():
        if step in present:
            below = _Live(present[step])
            items[step] = _with_asked(items[step], below, (*path, step), item) if step in items else item
    return tree.with_children(own, items)


def _holds_tensors(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor | Sharded) or is_stateful(leaf) for _, leaf in walk(value))


def _entry_of(stored: Stored) -> str:
    return stored.name.removesuffix(OWN).partition("/")[0]


def _regions(stored: Stored, pieces: Sequence[Piece]) -> set[Region]:
    return {region_of(stored.shape, box, start, data.numel()) for data, box, start in pieces if data.numel()}
