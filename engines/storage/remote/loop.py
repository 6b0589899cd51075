"""An event loop for asynchronous fsspec drivers that keeps working while the interpreter exits.

fsspec's own loop looks host names up on a `ThreadPoolExecutor`, which refuses work before exit handlers
run, and so would lose the last save of a script that ends without waiting.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from engines.workers import Workers


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, owner: object) -> None:
        super().__init__()
        self._owner = owner
        self._helpers = Workers(2, "remote-helper")

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        return super().run_in_executor(executor or self._helpers, func, *args)


def start_loop(owner: object) -> asyncio.AbstractEventLoop:
    """The loop keeps `owner` alive to the very end, since clients complain when they are collected open."""
    loop = _Loop(owner)
    threading.Thread(target=loop.run_forever, name="zero-ckpt-remote", daemon=True).start()
    return loop
