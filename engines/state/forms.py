"""A capture's leaves without their tensors, which can be compared and kept from one save to the next.

A capture has one flat list, its *data*, with every tensor that a leaf refers to. A form has positions in it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from engines.format.regions import Box
from engines.state.fence import Fence
from engines.state.sharded import Computed, Piece, Sharded

Leaf = Sharded | Computed


class PieceForm(NamedTuple):
    position: int
    elements: int
    box: Box | None = None
    start: int = 0


class Form(NamedTuple):
    """The fields of a `Sharded`, with a position in the place of each tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: tuple[PieceForm, ...]
    fence: Fence | None = None
    watch: int | None = None
    frozen: bool = False
    first_holder: bool = False
    working_copy: int | None = None
    computed: int | None = None
    """The position of the leaf itself, if it is a `Computed`."""


class Leaves(Mapping[str, Leaf]):
    """Forms joined with their data again, each as it is asked for."""

    def __init__(self, forms: Mapping[str, Form], data: Sequence[Any]) -> None:
        self._forms, self._data = forms, data

    def __getitem__(self, name: str) -> Leaf:
        form, data = self._forms[name], self._data
        if form.computed is not None:
            leaf: Computed = data[form.computed]
            return leaf
        return Sharded(
            form.shape,
            form.dtype,
            [Piece(data[position], box, start) for position, _, box, start in form.pieces],
            fence=form.fence,
            watch=None if form.watch is None else data[form.watch],
            frozen=form.frozen,
            first_holder=form.first_holder,
            working_copy=None if form.working_copy is None else data[form.working_copy],
        )

    def __contains__(self, name: object) -> bool:
        return name in self._forms

    def __iter__(self) -> Iterator[str]:
        return iter(self._forms)

    def __len__(self) -> int:
        return len(self._forms)
