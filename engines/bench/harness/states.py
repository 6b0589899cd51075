"""The tensors that are saved, and the check of what comes back."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from engines.bench.harness.settings import BenchError

Shapes = dict[str, tuple[int, ...]]
TINY_ELEMENTS = 64

_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


def gpt2_with_adam(size: int | None = None) -> Shapes:
    """GPT-2 small's 148 weights with two moments each, their rows scaled to about `size` bytes in all."""
    width = 768
    weights: Shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    linears = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(12):
        for name, (inputs, outputs) in linears.items():
            weights[f"h.{layer}.{name}.weight"] = (inputs * width, outputs * width)
            weights[f"h.{layer}.{name}.bias"] = (outputs * width,)
    for norm in ("ln_f", *(f"h.{layer}.ln_{index}" for layer in range(12) for index in (1, 2))):
        weights[f"{norm}.weight"] = weights[f"{norm}.bias"] = (width,)
    factor = 1 if size is None else size / (12 * sum(map(math.prod, weights.values())))
    return {
        f"{kind}.{name}": (max(1, round(rows * factor)), *rest)
        for kind in ("model", "exp_avg", "exp_avg_sq")
        for name, (rows, *rest) in weights.items()
    }


def tiny_tensors(count: int) -> Shapes:
    return {f"layer.{index}.weight": (TINY_ELEMENTS,) for index in range(count)}


class Workload:
    """Random fp32 tensors, and others to load them into. Ranks hold equal shares of each one's rows."""

    def __init__(self, shapes: Shapes, device: str) -> None:
        self.device = device
        ranks = dist.get_world_size()
        generator = np.random.default_rng(dist.get_rank())
        self.tensors = {}
        for name, (rows, *rest) in shapes.items():
            share = torch.empty(-(-rows // ranks), *rest)
            generator.random(dtype=np.float32, out=share.numpy())
            self.tensors[name] = share.to(device)
        self.targets = {name: torch.zeros_like(tensor) for name, tensor in self.tensors.items()}
        self.nbytes = ranks * sum(tensor.nbytes for tensor in self.tensors.values())
        self.whole, self.whole_targets = _as_whole(self.tensors, device), _as_whole(self.targets, device)

    def advance(self) -> None:
        """Change every value, so that data left from an earlier save cannot pass the check."""
        torch._foreach_add_(list(self.tensors.values()), 1.0)

    def blank_targets(self) -> None:
        torch._foreach_zero_(list(self.targets.values()))

    def check(self) -> None:
        check_equal(self.tensors, self.targets)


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


def _as_whole(shares: dict[str, torch.Tensor], device: str) -> dict[str, Any]:
    if dist.get_world_size() == 1:
        return shares
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    return {name: DTensor.from_local(share, mesh, [Shard(0)]) for name, share in shares.items()}
