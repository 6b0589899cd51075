"""How far apart two tensors or two plain values are."""

from __future__ import annotations

import math
from argparse import Namespace
from dataclasses import dataclass
from decimal import Decimal
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from engines.state.codecs import codec_for

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_WIDE_INTEGERS = (torch.int64, torch.uint64)
# Stretches of this many elements keep the float64 temporaries in the cache.
_STRETCH = 1 << 18


@dataclass
class Distance:
    """Added up over the stretches of two tensors of one shape. Elements differ if their bits do."""

    differing: int = 0
    non_finite: int = 0
    """Differing elements where either side is NaN or infinite. The other figures leave them out."""
    max_abs: float | None = 0.0
    """`None` for a dtype that torch cannot compute with."""
    _gap: float = 0.0
    _norm: float = 0.0

    @property
    def relative(self) -> float | None:
        """The norm of the difference over the norm of the first."""
        return self._gap / self._norm if self._norm and self.max_abs is not None else None

    def add(self, a: torch.Tensor, b: torch.Tensor) -> None:
        a, b = a.detach().reshape(-1), b.detach().reshape(-1)
        for start in range(0, a.numel(), _STRETCH):
            self._add(a[start : start + _STRETCH], b[start : start + _STRETCH])

    def _add(self, a: torch.Tensor, b: torch.Tensor) -> None:
        unequal = None
        if a.dtype == b.dtype:
            bits = _BITS[a.dtype.itemsize]
            unequal = a.view(bits) != b.view(bits)
            unequal = unequal.view(-1, 2).any(1) if a.dtype.itemsize == 16 else unequal
        if torch.float4_e2m1fn_x2 in (a.dtype, b.dtype):
            self.differing += a.numel() if unequal is None else int(unequal.count_nonzero())
            self.max_abs = None
            return
        wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
        first = a.to(wide)
        self._norm = math.hypot(self._norm, _norm(first))
        if unequal is None:
            second = b.to(wide)
            unequal = (first != second) & ~(first.isnan() & second.isnan())
        if not (count := int(unequal.count_nonzero())):
            return
        self.differing += count
        gap = _whole_gap(a, b) if a.dtype == b.dtype in _WIDE_INTEGERS else (first - b.to(wide)).abs()
        if not math.isfinite(largest := float(gap.max())):
            self.non_finite += int((unequal & ~gap.isfinite()).count_nonzero())
            largest = float(gap.nan_to_num_(0, 0, 0).max())
        self.max_abs = max(self.max_abs or 0.0, largest)
        self._gap = math.hypot(self._gap, _norm(gap))


def _whole_gap(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """float64 cannot tell large neighbours apart, so subtract first. The result is right modulo 2**64."""
    x, y = a.numpy(), b.numpy()
    return torch.from_numpy((np.maximum(x, y) - np.minimum(x, y)).view(np.uint64).astype(np.float64))


def _norm(values: torch.Tensor) -> float:
    norm = float(torch.linalg.vector_norm(values))
    return norm if math.isfinite(norm) else float(torch.linalg.vector_norm(values[values.isfinite()]))


def same_value(a: Any, b: Any) -> bool:
    """For all that the built-in codecs give. NaN equals itself here, and 1 does not equal 1.0."""
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray | np.generic):
        return bool((a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()))
    if isinstance(a, torch.Generator):
        return same_value(a.get_state(), b.get_state())
    if isinstance(a, torch.Tensor):
        if (a.dtype, a.shape, a.layout) != (b.dtype, b.shape, b.layout):
            return False
        if a.layout != torch.strided:
            x, y = a.to_sparse_coo().coalesce(), b.to_sparse_coo().coalesce()
            return same_value([x.indices(), x.values()], [y.indices(), y.values()])
        distance = Distance()
        distance.add(a, b)
        return not distance.differing
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same_value, a, b))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same_value(item, b[key]) for key, item in a.items())
    if isinstance(a, Namespace | SimpleNamespace):
        return same_value(vars(a), vars(b))
    if (codec := codec_for(a)) and codec.feature:
        return same_value(codec.encode(a), codec.encode(b))
    return repr(a) == repr(b) if isinstance(a, float | complex | Decimal) else bool(a == b)
