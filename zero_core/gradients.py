"""What happens to a model's gradients between backward and the step: norm, overflow check, clipping."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from zero_core.errors import ZeroError
from zero_core.sharding.base import Sharding
from zero_core.sharding.slot import Slot
from zero_core.topology import Topology
from zero_core.torch_private import foreach_multiply, foreach_norm


@dataclass
class Verdict:
    norm: torch.Tensor
    overflow: bool
    reductions: int
    served: set[int] = field(default_factory=set)


class Gradients:
    """Shared by a model's optimizers, which clip by one norm and skip a step together."""

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self.optimizers: list[torch.optim.Optimizer] = []
        self._verdict: Verdict | None = None
        self._clipped: tuple[int, torch.Tensor] | None = None

    def stepped_slots(self) -> list[Slot]:
        params = [
            p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]
        ]
        return list(dict.fromkeys(filter(None, map(self._sharding.slot_of, params))))

    def verdict(self, optimizer: torch.optim.Optimizer) -> Verdict:
        """Clip and check once for each set of gradients, whichever optimizer asks first. Collective."""
        sharding, config, verdict = self._sharding, self._sharding.config, self._verdict
        if verdict is None or verdict.reductions != sharding.reductions or id(optimizer) in verdict.served:
            slots = self.stepped_slots()
            norm = _norm(slots, config.norm_type, sharding.topology)
            overflow = False
            if sharding.loss_scale is not None:
                # Under a high p, the norm of finite gradients may be infinite.
                overflow = not norm.isfinite() and not _norm(slots, math.inf, sharding.topology).isfinite()
                sharding.loss_scale.update(overflow)
            if config.max_norm and not overflow:
                _clip(slots, config.max_norm, norm)
            elif self._clipped is not None and self._clipped[0] == sharding.reductions:
                norm = self._clipped[1]
            verdict = self._verdict = Verdict(norm, overflow, sharding.reductions)
            self._clipped = None
        verdict.served.add(id(optimizer))
        return verdict

    def clip(
        self, slots: Sequence[Slot], max_norm: float, norm_type: float | str, error_if_nonfinite: bool
    ) -> torch.Tensor:
        if isinstance(max_norm, bool) or not isinstance(max_norm, int | float) or not max_norm >= 0:
            raise ZeroError(
                "clip_grad_norm_ takes the limit first, as in optimizer.clip_grad_norm_(1.0), and it cannot "
                "be negative; got "
                f"{max_norm if isinstance(max_norm, int | float) else type(max_norm).__name__}."
            )
        if not float(norm_type) > 0:
            raise ZeroError(f"norm_type must be above 0, or inf; got {norm_type}.")
        with self._sharding.gradients():
            norm = _norm(slots, float(norm_type), self._sharding.topology)
            if error_if_nonfinite and not norm.isfinite():
                raise ZeroError(f"the gradients' norm is {norm.item()}, so they cannot be clipped.")
            _clip(slots, max_norm, norm)
        self._clipped = self._sharding.reductions, norm
        return norm


def _norm(slots: Sequence[Slot], p: float, topology: Topology) -> torch.Tensor:
    """The norm of the whole gradient, with the same bits on every rank."""
    parts = [slot.grad for slot in slots if slot.counted and slot.grad is not None and slot.grad.numel()]
    norms = [torch.zeros((), dtype=torch.float64, device=topology.device)[None]]
    for (_, dtype), same in _by_kind(parts).items():
        wide = torch.promote_types(dtype, torch.float32)
        norms.append(torch.stack(foreach_norm(same, p, wide)).to(norms[0]))
    own = torch.cat(norms)
    # A maximum over ranks may lose a NaN, but not an infinity.
    total = own.nan_to_num(math.inf, math.inf).max() if p == math.inf else own.pow(p).sum()
    for group in (topology.data_group, *topology.model_groups):
        if group.size() > 1:
            dist.all_reduce(total, dist.ReduceOp.MAX if p == math.inf else dist.ReduceOp.SUM, group)
    exact = any(slot.weight.dtype == torch.float64 for slot in slots)
    return (total if p == math.inf else total.pow(1 / p)).to(torch.float64 if exact else torch.float32)


def _clip(slots: Sequence[Slot], max_norm: float, norm: torch.Tensor) -> None:
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if factor.device.type == "cpu" and factor == 1:
        return
    for slot in slots:
        if slot.grad is not None and not slot.visible:
            slot.grad = slot.grad.to(torch.promote_types(slot.grad.dtype, slot.values.dtype))
    for (device, _), same in _by_kind([slot.grad for slot in slots if slot.grad is not None]).items():
        foreach_multiply(same, factor.to(device))


def _by_kind(tensors: Sequence[torch.Tensor]) -> dict[tuple[torch.device, torch.dtype], list[torch.Tensor]]:
    kinds = defaultdict(list)
    for tensor in tensors:
        kinds[tensor.device, tensor.dtype].append(tensor)
    return kinds
