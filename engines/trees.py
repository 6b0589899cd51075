"""Walks nested dicts, lists, tuples and deques. All else is a leaf, named tuples and `torch.Size` included.

A leaf's path holds the dicts' keys as they are, and the sequences' positions as text.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

KeyPath = tuple[Any, ...]
_Enter = Callable[[Any], bool]
_SEQUENCES = (list, tuple, deque)
DROP = object()
"""Returned for a leaf, this removes it from a dict. In a sequence `None` takes its place."""


def is_container(node: object) -> bool:
    return isinstance(node, dict) or type(node) in (list, tuple, deque)


def walk(tree: Any, enter: _Enter = is_container, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The path and the value of each leaf, in order. A container that `enter` refuses is a leaf."""
    if not enter(tree):
        yield path, tree
    elif isinstance(tree, dict):
        for key, child in tree.items():
            yield from walk(child, enter, (*path, key))
    else:
        for index, child in enumerate(tree):
            yield from walk(child, enter, (*path, str(index)))


def map_leaves(tree: Any, function: Callable[[Any], Any], enter: _Enter = is_container) -> Any:
    """A tree of the same container types, with `function(leaf)` in the place of each leaf."""
    if not enter(tree):
        return function(tree)
    if isinstance(tree, dict):
        # A copy keeps the dict's type and attributes, which schedulers and modules rely on.
        mapping = copy.copy(tree)
        for key, child in tree.items():
            if (mapped := map_leaves(child, function, enter)) is DROP:
                del mapping[key]
            else:
                mapping[key] = mapped
        return mapping
    items = [None if (mapped := map_leaves(child, function, enter)) is DROP else mapped for child in tree]
    return deque(items, tree.maxlen) if type(tree) is deque else type(tree)(items)


def map_paths(
    tree: Any, function: Callable[[KeyPath, Any], Any], enter: _Enter = is_container, path: KeyPath = ()
) -> Any:
    """As `map_leaves`, but `function` is also given each leaf's path."""
    leaves = walk(tree, enter, path)
    return map_leaves(tree, lambda _: function(*next(leaves)), enter)


def unfold(root: Any, children: Callable[[Any], Collection[Any] | None], limit: int) -> tuple[int, int]:
    """The size and the depth that a graph has as a tree, in time that is linear in the graph.

    Shared nodes count each time that they are reached, and a cycle is not followed. A size above `limit` is
    given as `limit + 1`. `children` is empty or `None` for a leaf.
    """
    known: dict[int, tuple[int, int]] = {}
    pending: list[tuple[Any, list[Any] | None]] = [(root, None)]
    while pending:
        node, branches = pending.pop()
        if branches is not None:
            below = [known[id(branch)] for branch in branches]
            size = 1 + len(children(node) or ()) + sum(size - 1 for size, _ in below)
            known[id(node)] = min(size, limit + 1), 1 + max((depth for _, depth in below), default=0)
        elif id(node) not in known:
            known[id(node)] = 1, 0
            branches = list(filter(children, children(node) or ()))
            pending += [(node, branches), *((branch, None) for branch in branches)]
    return known[id(root)]


def items_of(node: Any) -> Collection[Any] | None:
    """For `unfold`: what a dict, list or tuple holds."""
    return node.values() if isinstance(node, dict) else node if isinstance(node, _SEQUENCES) else None
