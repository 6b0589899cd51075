"""A checkpoint's tensors and plain values as one flat mapping by name."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Callable
from typing import Any

from engines.cli.output import Output
from engines.errors import CheckpointError, CorruptCheckpoint, StorageError
from engines.reader.checkpoint import Checkpoint
from engines.state.paths import child_name
from engines.trees import is_container, walk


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
    # An empty container is a value, or `diff` could not tell it from an absent one.
    for path, value in walk(tree, lambda node: is_container(node) and len(node) > 0):
        name = functools.reduce(child_name, path, "") or "%value"
        while name in found:  # Keys such as nan are unequal, yet print alike.
            name += "%"
        found[name] = value
    return found | dict(checkpoint.omitted)


def tensors_only(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        name: stored
        for first, stored in (*checkpoint.tensors.items(), *checkpoint.omitted.items())
        for name in (first, *checkpoint.aliases.get(first, ()))
    }


def matcher(pattern: str | None) -> Callable[[str], bool]:
    """Only `*` and `?` are special, since names have brackets. Without them, any part of a name matches."""
    if pattern is None or not {"*", "?"} & set(pattern):
        return lambda name: (pattern or "") in name
    glob = pattern.replace("[", "[[]")
    return lambda name: fnmatch.fnmatchcase(name, glob)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
