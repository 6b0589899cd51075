"""A checkpoint of ours as a tree of `Lazy` tensors."""

from __future__ import annotations

from typing import Any

import torch

from engines.convert.containers.lazy import Lazy, replaced
from engines.convert.errors import ConversionError
from engines.format.features import OBJECTS
from engines.reader.checkpoint import Checkpoint
from engines.state.objects import SHARDS, SUBCLASS, Described
from engines.state.stored import Stored
from engines.trees import walk


class InnerTensors(dict[Any, Any]):
    """Those of a weight that is a tensor subclass, as a quantized one is."""


def lazy_tree(opened: Checkpoint) -> dict[Any, Any]:
    """The tensors can be read for as long as `opened` is open."""
    tree, tensors = opened.tree(), dict[tuple[str, int | None], Lazy]()
    if not isinstance(tree, dict):
        raise ConversionError(f"The checkpoint holds a {type(tree).__name__}, not a dict of state.")
    if OBJECTS in opened.summary.requires:
        for path, leaf in walk(opened.tree(described=True), lambda node: isinstance(node, dict)):
            if isinstance(leaf, Described) and leaf.kind in (SUBCLASS, SHARDS) and len(path) == 2:
                entry = tree.get(path[0], {})
                if path[1] in entry:
                    inner = entry[path[1]]
                    entry[path[1]] = InnerTensors(inner if leaf.kind == SUBCLASS else enumerate(inner))

    def lazy(stored: Stored) -> Lazy:
        def read_range(start: int, out: torch.Tensor) -> None:
            out.copy_(opened.read_range(stored, start, start + len(out)))

        made = Lazy(stored.shape, stored.dtype, lambda: opened.read(stored).detach(), read_range)
        return tensors.setdefault((stored.name, stored.owner), made)

    return dict(replaced(tree, Stored, lazy))
