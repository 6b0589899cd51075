"""A checkpoint's tensors and plain values as one flat mapping by name."""

from __future__ import annotations

import fnmatch
from collections import deque
from collections.abc import Callable
from typing import Any

from engines.cli.output import Output
from engines.errors import CheckpointError, CorruptCheckpoint, StorageError
from engines.reader.checkpoint import Checkpoint
from engines.state.paths import child_name


def leaves(checkpoint: Checkpoint, out: Output) -> dict[str, Any] | None:
    """A tie appears under each of its names. `None` if the state cannot be decoded in this process."""
    try:
        tree = checkpoint.tree()
    except (CorruptCheckpoint, StorageError):
        raise
    except CheckpointError as error:
        out.warn(f"Leaving out plain values and PerRank state. {error}")
        return None
    found: dict[str, Any] = {}
    _flatten(tree, "", found)
    return found | dict(checkpoint.omitted)


def tensors_only(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        name: stored
        for first, stored in (*checkpoint.tensors.items(), *checkpoint.omitted.items())
        for name in (first, *checkpoint.aliases.get(first, ()))
    }


def _flatten(value: Any, name: str, found: dict[str, Any]) -> None:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            _flatten(item, child_name(name, key), found)
    elif type(value) in (list, tuple, deque) and value:
        for index, item in enumerate(value):
            _flatten(item, child_name(name, str(index)), found)
    else:
        name = name or "%value"
        while name in found:  # Keys such as nan are unequal, yet print alike.
            name += "%"
        found[name] = value


def matcher(pattern: str | None) -> Callable[[str], bool]:
    """Only `*` and `?` are special, since names have brackets. Without them, any part of a name matches."""
    if pattern is None or not {"*", "?"} & set(pattern):
        return lambda name: (pattern or "") in name
    glob = pattern.replace("[", "[[]")
    return lambda name: fnmatch.fnmatchcase(name, glob)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
