"""Finding a saved object's class when no live object stands in its place, without importing anything."""

from __future__ import annotations

import contextlib
import sys
import typing
from argparse import Namespace
from collections import deque
from types import SimpleNamespace
from typing import Any

from engines.state.objects import SCALARS, Described, kind_of, name_of
from engines.state.sharded import PerRank


class LiveClasses:
    """The classes that the live state shows.

    They are those of its values, those that these name in their annotations, and those in the module of an
    object that loads itself. So an empty list of records, or a field that is still `None`, can be loaded.
    Nothing is looked at until a class is needed.
    """

    def __init__(self) -> None:
        self._pending: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._classes: dict[tuple[str, str], list[type]] = {}

    def add(self, live: Any) -> None:
        self._pending.append(live)

    def add_owner(self, cls: type) -> None:
        """Its instances are handed saved objects, whose classes its own code must know."""
        self._pending.append(_Owner(cls))

    def find(self, saved: Described) -> type | None:
        while self._pending:
            if type(live := self._pending.pop()) not in SCALARS and id(live) not in self._seen:
                self._seen[id(live)] = live
                self._pending.extend(self._look_at(live))
        found = self._classes.get((saved.kind, saved.class_name), [])
        # A script's classes are in `__main__`, and under another name once it is imported.
        found = [cls for cls in found if name_of(cls) == saved.name] or found
        return found[0] if len(found) == 1 else None

    def _look_at(self, live: Any) -> list[Any]:
        """Note the class that `live` is, and return what it leads to."""
        if isinstance(live, _Owner):
            modules = [sys.modules.get(base.__module__) for base in live.cls.__mro__]
            names = [value for module in modules for value in getattr(module, "__dict__", {}).values()]
            return [value for value in (*names, *vars(live.cls).values()) if issubclass(type(value), type)]
        if issubclass(type(live), type):
            if (kind := kind_of(live)) is None:
                return []
            self._classes.setdefault((kind.name, live.__qualname__), []).append(live)
            with contextlib.suppress(Exception):  # An annotation may name what only a type checker imports.
                return list(typing.get_type_hints(live).values())
            return []
        if kind := kind_of(type(live)):
            return [type(live), kind.split(live)]
        if isinstance(live, dict):
            return [*live, *live.values()]
        if isinstance(live, list | tuple | deque | set | frozenset):
            return list(live)
        if isinstance(live, Namespace | SimpleNamespace | PerRank):
            return [vars(live)]
        return [typing.get_origin(live), *typing.get_args(live)]


class _Owner:
    def __init__(self, cls: type) -> None:
        self.cls = cls
