"""Tensors that can only be made several at a time, such as a layer's experts."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from engines.convert.containers.lazy import Lazy

Tensors = Mapping[str, torch.Tensor]


def on_meta(tensor: Lazy) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class Batches:
    """Keeps only the batch that was made last, so a batch's tensors should be read one after another."""

    def __init__(self) -> None:
        self._maker: object = None
        self._made: dict[str, torch.Tensor] = {}

    def add(self, expected: Tensors, make: Callable[[], Tensors]) -> dict[str, Lazy]:
        """`expected` has the shapes and dtypes of what `make` gives."""

        def lazy(key: str, like: torch.Tensor) -> Lazy:
            def compute() -> torch.Tensor:
                if self._maker is not make or key not in self._made:
                    self._made = {}  # First, so that two batches are never in memory.
                    self._maker, self._made = make, dict(make())
                return self._made.pop(key).detach().to(like.dtype).contiguous()

            return Lazy(tuple(like.shape), like.dtype, compute)

        return {key: lazy(key, like) for key, like in expected.items()}
