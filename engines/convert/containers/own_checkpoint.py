"""A checkpoint of ours as a tree of `Lazy` tensors."""

from __future__ import annotations

from typing import Any

import torch

from engines.convert.containers.lazy import Lazy, replaced
from engines.convert.errors import ConversionError
from engines.reader.checkpoint import Checkpoint
from engines.state.stored import Stored


def lazy_tree(opened: Checkpoint) -> dict[Any, Any]:
    """The tensors can be read for as long as `opened` is open."""
    tree, tensors = opened.tree(), dict[tuple[str, int | None], Lazy]()
    if not isinstance(tree, dict):
        raise ConversionError(f"The checkpoint holds a {type(tree).__name__}, not a dict of state.")

    def lazy(stored: Stored) -> Lazy:
        def read_range(start: int, out: torch.Tensor) -> None:
            out.copy_(opened.read_range(stored, start, start + len(out)))

        made = Lazy(stored.shape, stored.dtype, lambda: opened.read(stored).detach(), read_range)
        return tensors.setdefault((stored.name, stored.owner), made)

    return dict(replaced(tree, Stored, lazy))
