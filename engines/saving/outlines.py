"""Comparing the ranks' trees on rank 0, to find where their keys and plain values differ.

A rank's *outline* lists its nodes from the root down. It *opens* a node, and lists the children, only on the
way to a tensor or a `Spread`. So a dict of plain values is one item however it grows. Ranks share a handful
of outlines, and what differs between them travels apart, as a digest for each item of plain values.

The answer cuts the tree into *units*, each held whole by one group of ranks. Everything here is pure.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from engines.format import tree
from engines.format.checksums import digest
from engines.format.documents import dump
from engines.format.tree import Path
from engines.state.capture import Capture


class Item(NamedTuple):
    depth: int
    step: str
    kind: str
    tensors: str = ""
    """If it is closed and holds tensors: a digest of it, and of their dtypes and shapes."""
    opened: bool = False
    spread: bool = False
    vacant: Sequence[str] = ()
    """As in `Spread`, by step."""


class Outline(NamedTuple):
    items: list[Item]


class Values(NamedTuple):
    """For each item of plain values in an outline."""

    digests: list[str]
    keys: list[str]


class Unit(NamedTuple):
    path: Path
    group: int
    own: bool = False
    """It differs within its group, so each rank stores its own."""
    first: bool = False
    """This rank is the lowest of the group, whose version is the manifest's."""
    plain: bool = False
    """It is `own`, and holds no tensor on any rank."""
    united: bool = False
    """Its dicts' keys differ, so the manifest needs every rank's version."""


@dataclass
class _Node:
    """One path, over all outlines."""

    holders: list[int] = field(default_factory=list)
    """The outlines that have it. The first is that of the lowest rank."""
    items: list[Item] = field(default_factory=list)
    digests: set[str] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    children: dict[str, _Node] = field(default_factory=dict)
    orders: list[list[str]] = field(default_factory=list)


def outline(capture: Capture, to_open: Container[Path]) -> tuple[Outline, Values]:
    found: list[tuple[Item, Any]] = []

    def visit(node: Any, path: Path) -> tuple[bool, bool]:
        """Whether the node holds a tensor, and whether it must be opened even within a codec."""
        kind, at, step = tree.kind_of(node, path), len(found), path[-1] if path else ""
        found.append((Item(len(path), step, kind), node))
        if not kind:
            holds, opens = type(node) is dict and any(tree.tensor_names(node)), False
        else:
            below = [visit(child, (*path, key)) for key, child in tree.children(node, path).items()]
            spread = id(node) in capture.spreads or kind == "names"
            holds = any(holds for holds, _ in below)
            opens = spread or not path or path in to_open or any(opens for _, opens in below)
            if opens or (holds and not tree.is_sealed(node)):
                vacant = list(map(tree.step_of, getattr(capture.spreads.get(id(node)), "vacant", ())))
                found[at] = Item(len(path), step, kind, opened=True, spread=spread, vacant=vacant), node
                return holds, opens
        del found[at + 1 :]
        if holds:
            found[at] = Item(len(path), step, kind, _describe(node, capture.tensors)), node
        return holds, opens

    visit(capture.tree(), ())
    plain = [node for item, node in found if _is_plain(item)]
    values = Values([digest(dump(node)) for node in plain], [keys_digest(node) for node in plain])
    return Outline([item for item, _ in found]), values


def _is_plain(item: Item) -> bool:
    return not item.opened and not item.tensors


def _describe(node: Any, tensors: Mapping[str, Any]) -> str:
    leaves = filter(None, map(tensors.get, tree.tensor_names(node)))
    return digest(dump([node, [(str(leaf.dtype), tuple(leaf.shape)) for leaf in leaves]]))


def keys_digest(node: Any) -> str:
    """Of the keys in a node's dicts, whatever their order and however long the lists that hold them."""
    keys: set[Path] = set()
    pending: list[tuple[Any, Path]] = [(node, ())]
    while pending:
        node, path = pending.pop()
        if type(node) is list:
            pending += [(item, path) for item in node if type(item) in (dict, list)]
        elif type(node) is dict and not tree.is_sealed(node):
            keyed = tree.has_keys(node, ())
            for step, child in tree.children(node, ()).items():
                pending.append((child, (*path, step) if keyed else path))
                keys.add(pending[-1][1])
    return digest(dump(sorted(keys - {()}))) if keys - {()} else ""


class Comparison:
    """`which` gives each rank's outline. The paths in `own` stay so, even if their values are equal now."""

    def __init__(
        self,
        outlines: Sequence[Outline],
        which: Sequence[int],
        values: Sequence[Values],
        own: Collection[Path],
    ) -> None:
        self.to_open: list[Path] = []
        """What only some ranks have opened. If there is any, all must open it and compare again."""
        self.own: dict[Path, bool] = {}
        """The units that differ within their groups, and whether their keys do."""
        self.keys: list[tuple[Path, list[str]]] = []
        """Each open dict whose keys differ, with those that some rank lacks: of a `Spread`, the vacant."""
        self.units: list[list[Unit]] = [[] for _ in outlines]
        """For each outline, as its lowest rank sees them."""
        self.sent: list[list[Path]] = [[] for _ in outlines]
        """For each outline, the nodes that rank 0 needs from its lowest rank."""
        self.cut: list[list[Path]] = [[] for _ in outlines]
        """For each outline, the nodes above its units, from the root down."""
        self._stay_own, self._groups = own, dict[tuple[int, ...], int]()
        root, seen = _Node(), [dict[int, Values]() for _ in outlines]
        for index, reported in zip(which, values, strict=True):
            seen[index][id(reported)] = reported
        for index, each in enumerate(outlines):
            _merge(root, index, each, list(seen[index].values()))
        self._cut(root, ())

    def _differs(self, node: _Node, path: Path) -> bool:
        if len({item.kind for item in node.items}) == 1 and len({item.opened for item in node.items}) > 1:
            self.to_open.append(path)
            return False
        forms = {(item.kind, item.tensors, item.opened) for item in node.items}
        return (
            len(forms) > 1 or len(node.digests) > 1 or (path in self._stay_own and _is_plain(node.items[0]))
        )

    def _is_uniform(self, node: _Node, path: Path) -> bool:
        return (
            all(order == node.orders[0] for order in node.orders)
            and not self._differs(node, path)
            and all(self._is_uniform(child, (*path, step)) for step, child in node.children.items())
        )

    def _cut(self, node: _Node, path: Path) -> None:
        own = self._differs(node, path)
        if own or self._is_uniform(node, path):
            plain = own and all(map(_is_plain, node.items))
            united = plain and len(node.keys) > 1
            group = self._groups.setdefault(tuple(node.holders), len(self._groups))
            for holder in node.holders:
                self.units[holder].append(Unit(path, group, own, holder == node.holders[0], plain, united))
            if own:
                self.own[path] = united
            return
        for holder in node.holders:
            self.cut[holder].append(path)
        lacked = [step for step, child in node.children.items() if child.holders != node.holders]
        if any(item.spread for item in node.items):
            vacant = {step for item in node.items for step in item.vacant}
            lacked = [step for step in lacked if step in vacant]
        if lacked:
            self.keys.append((path, lacked))
        for step, child in node.children.items():
            if child.holders[0] != node.holders[0]:
                self.sent[child.holders[0]].append((*path, step))
            self._cut(child, (*path, step))


def _merge(root: _Node, index: int, outline: Outline, reports: Sequence[Values]) -> None:
    digests = zip(*(report.digests for report in reports), strict=True)
    keys = zip(*(report.keys for report in reports), strict=True)
    line: list[_Node] = []
    for item in outline.items:
        del line[item.depth :]
        node = root
        if line:
            line[-1].orders[-1].append(item.step)
            siblings = line[-1].children
            node = siblings.get(item.step) or siblings.setdefault(item.step, _Node())
        node.holders.append(index)
        node.items.append(item)
        if item.opened:
            node.orders.append([])
            line.append(node)
        elif not item.tensors:
            node.digests.update(next(digests))
            node.keys.update(next(keys))
