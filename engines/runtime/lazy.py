"""Export lists whose modules are imported on first use, so that `import engines` does not import torch.

A module lists its exports once, under `if TYPE_CHECKING:`, as `from home import name as name`. Type checkers
and editors take that form for an export, and `exports` reads the same lines when the module is imported.
"""

from __future__ import annotations

import ast
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any


def exports(module_name: str) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """A module's `__all__`, `__getattr__` and `__dir__`."""
    module = sys.modules[module_name]
    homes = {
        alias.name: node.module
        for node in ast.walk(ast.parse(inspect.getsource(module)))
        if isinstance(node, ast.ImportFrom) and node.module
        for alias in node.names
        if alias.asname == alias.name
    }

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(homes[name]), name)
        setattr(module, name, value)
        return value

    return sorted(homes), find, lambda: sorted(homes)
