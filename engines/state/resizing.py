"""`resize=True`: the part that two shapes have in common, and optimizer state for the rest."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

from engines.format.regions import Box
from engines.state.changes import Shape
from engines.state.sharded import Piece, Sharded, box_views
from engines.state.stored import Stored
from engines.state.tensors import box_view

# Sums and running averages of gradients or updates.
_STARTS_AT_ZERO = re.compile(
    r"(max_)?exp_(avg|inf).*|momentum.*|(square|grad)_avg|acc_delta|prev|(row|col)_var|variance|sum|s|m|v"
)
# ASGD's average, schedule-free's iterate, Prodigy's start, Lookahead's slow weights and master weights.
_STARTS_AS_WEIGHT = re.compile(r"ax|z|[px]0|slow_.*|cached_params|master.*")


def can_resize(shape: Shape, saved: Any) -> bool:
    """Whether `saved` is a stored tensor of another shape with as many dimensions."""
    return (
        isinstance(saved, Stored)
        and saved.omitted is None
        and len(saved.shape) == len(shape)
        and saved.shape != tuple(shape)
    )


def overlap(live: Sharded, shape: Shape) -> Sharded:
    """`live` as a tensor of `shape`, with views of those parts of its pieces that lie within that."""
    common, pieces = Box((0,) * len(shape), shape), []
    for piece in live.pieces:
        for box, view in box_views(piece, live.shape):
            if shared := box.intersect(common):
                pieces.append(Piece(box_view(view, Box(common.offsets, shared.sizes)), shared))
    return Sharded(shape, live.dtype, pieces, identity=live.identity or live)


def with_overlap(live: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
    """A copy of `live` that has the values of `saved` where both have elements."""
    merged = live.detach().to(torch.promote_types(live.dtype, saved.dtype), copy=True)
    common = Box((0,) * live.ndim, tuple(map(min, live.shape, saved.shape)))
    box_view(merged, common).copy_(box_view(saved.detach(), common))
    return merged


def state_shape(key: Any, state: Stored, old: Shape, new: Shape) -> Shape | None:
    """The shape of an optimizer's tensor once its parameter's has changed. `None` if that is not known."""
    shape, name = state.shape, str(key)
    if not shape:
        return shape
    if not state.dtype.is_floating_point and not state.dtype.is_complex:
        return shape if shape == (1,) else None  # Quantized values come in blocks, each with its scale.
    # Factored state has lost one of the last two dimensions, and where both are alike only its name tells.
    words = name.split("_")
    if len(old) > 1 and (axis := -1 if "row" in words else -2 if "col" in words else 0):
        for kept in ((1,), ()):
            if shape == _without(old, axis, kept):
                return _without(new, axis, kept)
    if shape == old:
        return new
    if shape == (1,):
        return shape
    if len(shape) == len(old) and all(size in (1, was) for size, was in zip(shape, old, strict=True)):
        return tuple(now if size == was else 1 for size, was, now in zip(shape, old, new, strict=True))
    along = {now for was, now in zip(old, new, strict=True) if shape == (was,)}
    return (along.pop(),) if len(along) == 1 else None


def _without(shape: Shape, axis: int, kept: Shape) -> Shape:
    return (*shape[:axis], *kept, *shape[len(shape) + axis + 1 :])


def starts_as_weight(key: Any) -> bool:
    return bool(_STARTS_AS_WEIGHT.fullmatch(str(key)))


def first_value(key: Any, group: Mapping[str, Any]) -> float | None:
    """What an optimizer fills that state with before the first step. `None` if that is not known."""
    if key == "sum" and "initial_accumulator_value" in group:
        return float(group["initial_accumulator_value"])
    if key == "step_size" and "etas" in group:
        return float(group["lr"])
    return 0.0 if _STARTS_AT_ZERO.fullmatch(str(key)) else None
