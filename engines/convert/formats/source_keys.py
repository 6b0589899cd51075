"""Where a source kept the entries of an import, so that a live state can go on using those keys."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def source_keys(source: Any, inner: dict[Any, Any], state: dict[Any, Any]) -> dict[str, list[str | int]]:
    """The path in `source` of each entry of `state` that has moved. `inner` is what those were taken from."""
    outer = [] if inner is source else [next(iter(source))]
    paths: dict[int, list[Any]] = {}
    for path, value in _containers(inner, outer):
        paths.setdefault(id(value), path)
    places = {}
    for key, value in state.items():
        if type(key) is not str:
            continue
        own = next(
            (name for name in (key, key.removeprefix("source_")) if inner.get(name, state) is value), None
        )
        path = paths.get(id(value), []) if own is None else [*outer, own]
        if path and path != [key] and all(type(part) in (str, int) for part in path):
            places[key] = path
    return places


def _containers(node: Any, path: list[Any]) -> Iterator[tuple[list[Any], Any]]:
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(value, dict):
            yield [*path, key], value
        elif isinstance(value, list) and isinstance(node, dict):
            yield from _containers(value, [*path, key])
