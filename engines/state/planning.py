"""The part of `LoadContext` that the code behind it calls back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, Self

from engines.state.live_classes import LiveClasses


class Planning(Protocol):
    name: str

    @property
    def classes(self) -> LiveClasses: ...

    def at(self, *keys: object) -> Self: ...

    def mismatch(self, message: str) -> None: ...

    def warn(self, message: str) -> None: ...

    def after(self, callback: Callable[[], object]) -> None: ...

    def fill(self, live: Any, saved: Any) -> Any: ...

    def adopt(self, live: Any, saved: Any) -> Any: ...

    def take(self, live: object, saved: Any) -> bool | None: ...
