"""Finding and replacing the nodes of an encoded tree, without decoding it.

A node's *path* is a tuple of steps. A step is a position as text, or a dict's key. A key that is no string,
or that starts with "[", is written as the JSON of a list that holds its node. Codecs and objects add none.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from engines.format.checksums import digest
from engines.format.documents import dump

Path = tuple[str, ...]
TENSOR_TAGS = ("tensor", "parameter", "frozen_parameter", "variable")
_CONTAINERS = ("dict", "OrderedDict", "Counter", "defaultdict", "deque")
OWN = "%own"
"""In a piece table, this ends the name of the rank's own version of a tensor or a node."""
COPY = "%copy"
"""And this ends the name of its working copy of a tensor that is stored in pieces."""


def step_of(key: Any) -> str:
    """`key` is a node."""
    return key if type(key) is str and key[:1] != "[" else dump([key]).decode()


def own_label(path: Path) -> str:
    return dump(path).decode() + OWN


def _lists_parameters(node: Any, path: Path) -> bool:
    """The names in an optimizer's group, which are united over the ranks as the keys of its state are."""
    in_group = path[-1:] == ("params",) and path[-3:-2] == ("param_groups",)
    return in_group and all(type(item) is str for item in node)


def kind_of(node: Any, path: Path) -> str:
    """Equal for two nodes whose children can be compared step by step. Empty if there are none to have."""
    match node:
        case list():
            return "names" if _lists_parameters(node, path) else f"list of {len(node)}"
        case {"dict": _} | {"pairs": _}:
            return "dict"
        case {"tuple": items}:
            return f"tuple of {len(items)}"
        case {"codec": [name, payload]} if inner := kind_of(payload, path):
            return f"{name}: {inner}"
        case {"object": [kind, name, data, details]} if inner := kind_of(data, path):
            return f"{digest(dump([kind, name, details]))}: {inner}"
    return ""


def is_sealed(node: Any) -> bool:
    """An object, and what a codec made, has a meaning only as a whole, unless it is a container."""
    match node:
        case {"codec": [name, _]} | {"object": [name, _, _, _]}:
            return name not in _CONTAINERS
    return False


def has_keys(node: Any, path: Path) -> bool:
    return kind_of(node, path).endswith(("dict", "names"))


def children(node: Any, path: Path) -> dict[str, Any]:
    """By step."""
    if type(node) is list:
        if _lists_parameters(node, path):
            return {step_of(name): name for name in node}
        return {str(index): item for index, item in enumerate(node)}
    if type(node) is not dict:
        return {}
    ((tag, content),) = node.items()
    if tag in ("dict", "pairs"):
        return {step_of(key): item for key, item in (content.items() if tag == "dict" else content)}
    if tag == "tuple":
        return children(content, ())
    if tag == "object":
        return children(content[2], path)
    return children(content[1], path) if tag == "codec" else {}


def with_children(node: Any, items: Mapping[str, Any]) -> Any:
    match node:
        case list():
            return list(items.values())
        case {"tuple": _}:
            return {"tuple": list(items.values())}
        case {"codec": [name, payload]}:
            return {"codec": [name, with_children(payload, items)]}
        case {"object": [kind, name, data, details]}:
            return {"object": [kind, name, with_children(data, items), details]}
    return mapping([(json.loads(step)[0] if step[:1] == "[" else step, item) for step, item in items.items()])


def mapping(items: list[tuple[Any, Any]]) -> dict[str, Any]:
    return {"dict": dict(items)} if all(type(key) is str for key, _ in items) else {"pairs": items}


def tensor_names(node: Any) -> Iterator[str]:
    """Once for each time that the node refers to a tensor."""
    if type(node) is dict:
        ((tag, content),) = node.items()
        if tag in TENSOR_TAGS:
            yield content
            return
        if tag in ("codec", "object"):
            yield from tensor_names(content)
            return
    for item in node if type(node) is list else children(node, ()).values():
        if type(item) in (dict, list):
            yield from tensor_names(item)


def patched(tree: Any, changes: Mapping[Path, Callable[[Any], Any]]) -> Any:
    """A tree in which the node at each path is what its function makes of it. Outer nodes come first."""
    below: dict[Path, dict[str, None]] = {}
    for path in changes:
        for length, step in enumerate(path):
            below.setdefault(path[:length], {})[step] = None

    def patch(node: Any, path: Path) -> Any:
        if path in changes:
            node = changes[path](node)
        items = children(node, path) if path in below else {}
        found = {step: patch(items[step], (*path, step)) for step in below.get(path, ()) if step in items}
        return with_children(node, items | found) if found else node

    return patch(tree, ())


def united(nodes: Sequence[Any], path: Path) -> Any:
    """The first node, with the keys that only the dicts of the others have."""
    if len(nodes) == 1 or is_sealed(nodes[0]) or not (kind := kind_of(nodes[0], path)):
        return nodes[0]
    versions: dict[str, list[Any]] = {}
    for node in nodes:
        if kind_of(node, path) == kind:
            for step, item in children(node, path).items():
                versions.setdefault(step, []).append(item)
    return with_children(nodes[0], {step: united(items, (*path, step)) for step, items in versions.items()})
