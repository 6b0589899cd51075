"""Finding the keys and plain values that differ by rank, and storing them so that each rank gets its own.

The manifest's tree has the union of the ranks' keys, and the lowest rank's value under each. A rank whose
value is another puts that in its piece table. A new plan compares the ranks' outlines. Each later save
compares one digest for each group of ranks, and a difference there calls for a new plan.
"""

from __future__ import annotations

import collections
import functools
import logging
import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple

from engines.format import tree
from engines.format.checksums import digest
from engines.format.documents import dump
from engines.format.tree import Path
from engines.ranks.team import Team, distinct
from engines.saving.differences import Concern, Digests, concern_about_value
from engines.saving.outlines import Comparison, Outline, Unit, Values, keys_digest, outline
from engines.state.capture import Capture
from engines.state.paths import name_of
from engines.state.sharded import is_whole

log = logging.getLogger("engines")
_UNITED_BYTES = 128 << 20
_Nodes = list[tuple[Path, Any]]


class ValueReport(NamedTuple):
    replicated: Digests
    own: Digests
    """Of the units that are known to differ. If they are equal this time, nothing is stored by rank."""
    nodes: _Nodes | None
    """What rank 0 needs for the manifest's tree, unless it is the same as at the save before."""


class _Share(NamedTuple):
    """One rank's part in a `Comparison`."""

    to_open: Sequence[Path] = ()
    cut: Sequence[Path] = ()
    units: Sequence[Unit] = ()
    sent: Sequence[Path] = ()
    keyed: Sequence[Path] = ()
    """The dicts whose keys it lists in its piece table."""
    drifted: Sequence[str] = ()


class ValueCheck:
    def __init__(self, team: Team, purpose: str) -> None:
        self._team, self._purpose = team, purpose
        self._share = _Share()
        self._forms: dict[Path, tuple[str, list[str]]] = {}
        self._nodes: dict[Path, Any] = {}
        self._sent: bytes | None = None
        self._sending = b""
        self._too_large = False
        self.own: dict[Path, bool] = {}
        """On rank 0, as in `Comparison`. So is `keys`."""
        self.keys: list[tuple[Path, list[str]]] = []
        self._received: dict[int, _Nodes] = {}

    @property
    def drifted(self) -> Sequence[str]:
        return self._share.drifted

    @property
    def keys_differ(self) -> bool:
        """Below the top level, whose entries a load asks for by key in any case."""
        return any(path for path, _ in self.keys)

    def compare(self, capture: Capture) -> None:
        """Collective."""
        team, to_open = self._team, set[Path]()
        while True:
            own, values = outline(capture, to_open)
            deal = functools.partial(self._deal, capture, team.gather(self._purpose, own))
            with team.exchange(self._purpose) as exchange:
                self._share = exchange.deal(values, deal, _Share)
            if not self._share.to_open:
                break
            to_open.update(self._share.to_open)
        self._forms, self._sent, self._received = {}, None, {}

    def _deal(self, capture: Capture, ranks: list[Outline], values: list[Values]) -> list[_Share]:
        outlines, which = distinct(ranks)
        found = Comparison(outlines, which, values, self.own)
        if found.to_open:
            return [_Share(found.to_open)] * len(which)
        self.own, self.keys = found.own, found.keys
        names = [name_of(path) for path, united in found.own.items() if not united]
        drifted = [name for name in names if concern_about_value(capture, name) is Concern.DRIFT]
        firsts, others, keyed = {}, [], dict(found.keys)
        for index, (cut, units, sent) in enumerate(zip(found.cut, found.units, found.sent, strict=True)):
            keys = [path for path in cut if path in keyed]
            firsts[index] = _Share([], cut, units, sent, keys, drifted)
            others.append(_Share([], cut, [unit._replace(first=False) for unit in units], [], keys, drifted))
        return [firsts.pop(index, others[index]) for index in which]

    def tensors_apart(self, capture: Capture) -> set[str] | None:
        """Those in the units that this rank stores itself. `None` if the tree no longer fits the units."""
        nodes = self._nodes = {(): capture.tree()}
        for path in self._share.cut:
            below = tree.children(nodes[path], path)
            form = tree.kind_of(nodes[path], path), list(below)
            if self._forms.setdefault(path, form) != form:
                return None
            nodes.update({(*path, step): node for step, node in below.items()})
        uses = collections.Counter[str]()
        for unit in self._share.units:
            names = list(tree.tensor_names(nodes[unit.path])) if unit.own else []
            if names and unit.plain:
                return None
            if not unit.first:
                uses.update(names)
        # A shard stays a part of the checkpoint's tensor, and so does a tie to something outside the units.
        return {
            name
            for name, count in uses.items()
            if name in capture.tensors
            and is_whole(capture.tensors[name])
            and count > len(capture.aliases.get(name, ()))
        }

    def look(self) -> ValueReport:
        """After `tensors_apart`."""
        replicated: dict[int, list[Any]] = collections.defaultdict(list)
        own: dict[int, list[Any]] = collections.defaultdict(list)
        for unit in self._share.units:
            node = self._nodes[unit.path]
            if not unit.own:
                replicated[unit.group].append(node)
                continue
            # Tensors that are set apart are not compared, and so count as different.
            own[unit.group].append(node if unit.plain else self._team.rank)
            if unit.plain and not unit.united:
                replicated[unit.group].append(keys_digest(node))
        nodes = [(path, self._nodes[path]) for path in self._share.sent] + self._to_unite()
        self._sending = dump(nodes)
        if self._sending != self._sent:
            self._sent = None  # If the exchange fails, it is not known which of the two rank 0 has.
        return ValueReport(_digests(replicated), _digests(own), None if self._sent else nodes)

    def _to_unite(self) -> _Nodes:
        units = [unit for unit in self._share.units if unit.united and not unit.first]
        nodes = [(unit.path, self._nodes[unit.path]) for unit in units]
        if len(dump(nodes)) * self._team.size <= _UNITED_BYTES:
            return nodes
        if not self._too_large:
            self._too_large = True
            log.warning(
                "%s comes back to rank %d, but is too large to be kept for another world size too.",
                *(", ".join(name_of(path) for path, _ in nodes), self._team.rank),
            )
        return []

    def receive(self, reports: Sequence[ValueReport | None]) -> None:
        """On rank 0."""
        self._received |= {
            rank: own.nodes for rank, own in enumerate(reports) if own and own.nodes is not None
        }

    def delivered(self) -> None:
        self._sent = self._sending

    def own_nodes(self, *, apart: bool) -> dict[str, Any]:
        """For this rank's piece table. Without `apart`, the units that once differed are equal now."""
        stored = [unit.path for unit in self._share.units if unit.united or (unit.own and not unit.first)]
        nodes = {tree.own_label(path): self._nodes[path] for path in stored} if apart else {}
        return nodes | {tree.own_label(path): self._forms[path][1] for path in self._share.keyed}

    def whole_tree(self, capture: Capture) -> Any:
        """On rank 0: its own tree, with the keys that only other ranks have."""
        by_parent: dict[Path, _Nodes] = collections.defaultdict(list)
        for rank in sorted(self._received):
            for path, node in self._received[rank]:
                by_parent[path[:-1]].append((path, node))
        changes = {parent: functools.partial(_add, parent, nodes) for parent, nodes in by_parent.items()}
        return tree.patched(capture.tree(), changes)


def _add(parent: Path, nodes: _Nodes, node: Any) -> Any:
    items = tree.children(node, parent)
    versions: dict[str, list[Any]] = collections.defaultdict(list)
    for path, other in nodes:
        versions[path[-1]].append(other)
    for step, others in versions.items():
        items[step] = tree.united([items[step], *others] if step in items else others, (*parent, step))
    return tree.with_children(node, items)


def _digests(nodes: dict[int, list[Any]]) -> Digests:
    # Three times as fast as JSON. In this version of it, equal values have equal bytes.
    return {group: digest(marshal.dumps(own, 2)) for group, own in nodes.items()}
