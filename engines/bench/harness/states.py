"""The tensors that are saved, and the check of what comes back."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from engines.bench.harness.settings import GPT2_BYTES, BenchError
from engines.bench.harness.values import realistic

Shapes = dict[str, tuple[int, ...]]
Tensors = dict[str, torch.Tensor]
TINY_ELEMENTS = 64
_WIDTH = 768
_WITH_ADAM = ("model", "exp_avg", "exp_avg_sq")
_LINEAR_LAYERS = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}

_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


class State(NamedTuple):
    """The same tensors, in each form that a contender may take."""

    shares: Tensors
    """This rank's, as plain tensors."""
    whole: dict[str, Any]
    """For a library that knows of ranks."""
    objects: dict[str, Any]
    """For an engine."""


def gpt2_with_adam(size: int) -> Shapes:
    """GPT-2 small's 148 weights with two moments each, their rows scaled to about `size` bytes in fp32."""
    return _gpt2(size / GPT2_BYTES, _WITH_ADAM)


def gpt2_weights(size: int) -> Shapes:
    """The weights alone, scaled to about `size` bytes in bf16."""
    return _gpt2(6 * size / GPT2_BYTES, ["model"])


def _gpt2(factor: float, kinds: Sequence[str]) -> Shapes:
    weights: Shapes = {"wte.weight": (50257, _WIDTH), "wpe.weight": (1024, _WIDTH)}
    for layer in range(12):
        weights |= _linear_layers(layer)
    for norm in ("ln_f", *(f"h.{layer}.ln_{index}" for layer in range(12) for index in (1, 2))):
        weights[f"{norm}.weight"] = weights[f"{norm}.bias"] = (_WIDTH,)
    return {
        f"{kind}.{name}": (max(1, round(rows * factor)), *rest)
        for kind in kinds
        for name, (rows, *rest) in weights.items()
    }


def gpt2_blocks(size: int) -> Shapes:
    """The linear layers of as many of GPT-2 small's blocks as make about `size` bytes."""
    blocks = max(1, round(size / (4 * sum(map(math.prod, _linear_layers(0).values())))))
    return {
        f"model.{name}": shape for block in range(blocks) for name, shape in _linear_layers(block).items()
    }


def _linear_layers(block: int) -> Shapes:
    shapes: Shapes = {}
    for name, (inputs, outputs) in _LINEAR_LAYERS.items():
        shapes[f"h.{block}.{name}.weight"] = (inputs * _WIDTH, outputs * _WIDTH)
        shapes[f"h.{block}.{name}.bias"] = (outputs * _WIDTH,)
    return shapes


def tiny_tensors(count: int) -> Shapes:
    return {f"layer.{index}.weight": (TINY_ELEMENTS,) for index in range(count)}


class Workload:
    """Tensors with realistic values, and others to load them into. Ranks hold equal shares of the rows."""

    def __init__(self, shapes: Shapes, device: str, dtype: torch.dtype = torch.float32) -> None:
        ranks, bits = dist.get_world_size(), np.random.SFC64(dist.get_rank())
        shares = {
            name: realistic(name, (-(-rows // ranks), *rest), dtype, bits).to(device)
            for name, (rows, *rest) in shapes.items()
        }
        self.saved = _state(shares, device)
        self.loaded = _state({name: torch.zeros_like(share) for name, share in shares.items()}, device)
        self.nbytes = ranks * sum(share.nbytes for share in shares.values())

    def advance(self) -> None:
        """Change every value, so that data left from an earlier save cannot pass the check.

        Each becomes the next one that its type has, which keeps their distribution.
        """
        for tensor in self.saved.shares.values():
            tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int16).add_(1)

    def blank(self) -> None:
        for tensor in self.loaded.shares.values():
            tensor.zero_()

    def check(self) -> None:
        check_equal(self.saved.shares, self.loaded.shares)


def check_equal(saved: Mapping[str, torch.Tensor], loaded: Mapping[str, torch.Tensor]) -> None:
    wrong = [name for name, tensor in saved.items() if not _same_bits(tensor, loaded.get(name))]
    if wrong:
        raise BenchError(
            f"what was loaded differs from what was saved in {len(wrong)} of {len(saved)} tensors, "
            f"such as {wrong[0]}"
        )


def _same_bits(one: torch.Tensor, other: torch.Tensor | None) -> bool:
    if other is None or (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    one, other = one.cpu().contiguous(), other.cpu().contiguous()
    return not one.nbytes or not _memcmp(one.data_ptr(), other.data_ptr(), one.nbytes)


def _state(shares: Tensors, device: str) -> State:
    whole = shares
    if dist.get_world_size() > 1:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        whole = {name: DTensor.from_local(share, mesh, [Shard(0)]) for name, share in shares.items()}
    return State(shares, whole, {"state": whole})
