"""Random values that are distributed like those of real training, and so compress as those do.

`real_values.json` says how often each binary exponent occurs in the weights and moments of a real model.
`tests/engines/bench/real_values.py` made it. Signs and mantissas are random, as they are in the real state.
"""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

STATISTICS = Path(__file__).with_name("real_values.json")
_USUAL = "model.h.mlp.c_fc.weight"
_PATTERNS = 1 << 16
_BLOCK = 1 << 17


def role_of(name: str) -> str:
    """Tensors that differ only in their layer's number share their statistics."""
    return re.sub(r"\.h\.\d+\.", ".h.", name)


def realistic(name: str, shape: tuple[int, ...], dtype: torch.dtype, bits: np.random.SFC64) -> torch.Tensor:
    """An fp32 or bf16 tensor. A name that GPT-2 does not have gets the values of a linear layer's weight."""
    role = role_of(name)
    table = _upper_halves(role if role in _statistics() else _USUAL)
    tensor = torch.empty(shape, dtype=dtype)
    halves, step = tensor.view(-1).view(torch.int16).numpy().view(np.uint16), dtype.itemsize // 2
    # In blocks that stay in the CPU's cache. A bf16 value is the upper half of an fp32 one.
    for start in range(0, len(halves), _BLOCK):
        block = halves[start : start + _BLOCK]
        block[:] = bits.random_raw(-(-len(block) // 4)).view(np.uint16)[: len(block)]
        upper = block[step - 1 :: step]
        upper[:] = table.take(upper)
    return tensor


@functools.cache
def _statistics() -> dict[str, Any]:
    return dict(json.loads(STATISTICS.read_text()))


@functools.cache
def _upper_halves(role: str) -> Any:
    """Sign, exponent and leading mantissa bits, with each pattern as often as it should be drawn."""
    found = _statistics()[role]
    shares = np.cumsum([0, *found["counts"]]) / sum(found["counts"])
    exponents = found["lowest"] + np.arange(len(shares))
    values = np.exp2(np.interp((np.arange(_PATTERNS) + 0.5) / _PATTERNS, shares, exponents))
    values[np.random.default_rng(0).random(_PATTERNS) < found["negative"]] *= -1
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
