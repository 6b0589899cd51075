"""One rank's part of one parameter.

The *weight* is what forward reads. The *master* is what the optimizer steps on, where that is another
tensor. A *local* gradient is this rank's own, whole and not yet averaged, and under fp16 still scaled; the
*reduced* gradient is this rank's part of the average, never scaled. The parameter's true gradient is the
reduced one plus the mean of the ranks' local ones.
"""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import nn

from engines.sharding_api import is_dtensor
from zero_core.errors import ZeroWarning
from zero_core.layout import Share
from zero_core.sharding.held_gradient import HeldGradient
from zero_core.sharding.offload import OffloadedGradients

_PARTS_ONLY = (
    "A step pre-hook uses a sharded gradient, and sees this rank's part of it, with zeros for the rest. That "
    "is exact for work on single elements, but a norm or a mean is not the whole gradient's. For those, use "
    "zero.max_norm and optimizer.grad_norm, or call model.full_grads() on every rank."
)


@dataclass(eq=False)
class Slot:
    name: str
    param: nn.Parameter
    shape: torch.Size
    bounds: tuple[int, ...] | None
    """Where the flattened parameter is cut between the ranks of a shard group. None: each has all."""
    span: range
    """The flat indices of this rank's part."""
    weight: torch.Tensor
    trained: bool
    master: torch.Tensor | None = None
    counted: bool = True
    """Whether this rank, of those with the same part, counts it in a norm."""
    visible: bool = False
    """Whether the reduced gradient is whole and fit to be `param.grad`."""
    scaled: bool = False
    """Whether an infinite gradient means an overflow, which must still be there for the step to see."""
    share: Share | None = None
    """Under tensor parallelism, where the parameter lies in the plain model's."""
    offload: OffloadedGradients | None = None
    """What takes the reduced gradient from a GPU to the host, where that is kept."""
    grad: torch.Tensor | None = None
    local: torch.Tensor | None = None
    in_hook: bool = False
    """Until the next `collect`, a step's pre-hook is running, and `grad` is complete."""
    padded: torch.Tensor | None = field(default=None, repr=False)
    """What `pad` gave that hook to edit."""
    _local_scale: float = 1.0
    _shown: torch.Tensor | None = field(default=None, repr=False)
    _held: HeldGradient | None = field(default=None, repr=False)
    _handle: nn.Parameter | None = field(default=None, repr=False)

    @property
    def values(self) -> torch.Tensor:
        """This rank's part at its best precision, but for any edits of the weight."""
        return self.weight if self.master is None else self.master

    @property
    def whole_shape(self) -> torch.Size:
        return self.shape if self.share is None else self.share.shape

    @property
    def is_mine(self) -> bool:
        return self.bounds is None or len(self.span) > 0

    @property
    def is_cut(self) -> bool:
        return len(self.span) != math.prod(self.shape)

    @property
    def part_shape(self) -> tuple[int, ...]:
        # A slice keeps the number of dimensions, by which some optimizers choose their weight decay.
        return (1,) * (len(self.shape) - 1) + (len(self.span),) if self.is_cut else tuple(self.shape)

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        if self.share is not None:
            whole = self.share.of(whole)
        return whole.detach().reshape(-1)[self.span.start : self.span.stop]

    def handle(self) -> nn.Parameter:
        """What the optimizer sees in the place of the parameter."""
        if self.visible and self.master is None:
            return self.param
        if self._handle is None:
            self._handle = nn.Parameter(self.values.view(self.part_shape))
            vars(self._handle).update(vars(self.param))
        return self._handle

    def take_back_gradient(self) -> None:
        if self._handle is not None:
            self._handle.grad = None
        self.param.grad = None

    def take_back_values(self) -> None:
        """Some optimizers point a parameter at new memory, and leave the old as it was."""
        handle = self._handle
        if handle is not None and handle.numel() and handle.data_ptr() != self.values.data_ptr():
            self.values.copy_(handle.detach().reshape(-1))
            handle.data = self.values.view(self.part_shape)

    def set_master(self, master: torch.Tensor) -> None:
        self.master, self._handle = master, None

    def add_local(self, grad: torch.Tensor, scale: float) -> None:
        grad = grad.detach().to_dense() if grad.layout != torch.strided else grad.detach()
        earlier = self.take_local(scale)
        self.local, self._local_scale = grad if earlier is None else earlier.add_(grad), scale

    def take_local(self, scale: float) -> torch.Tensor | None:
        local, self.local = self.local, None
        if local is not None and scale != self._local_scale:
            local.mul_(scale / self._local_scale)
        return local

    def add_reduced(self, part: torch.Tensor) -> None:
        if self.offload is not None:
            self.grad = self.offload.receive(self.name, part, add=self.grad is not None)
        elif self.visible:
            self.grad = part.to(self.weight.dtype) if self.grad is None else self.grad.add_(part)
        elif self.grad is None:
            self.grad = part
        else:
            self.grad = self.grad.to(torch.promote_types(self.grad.dtype, self.values.dtype)).add_(part)

    def wait_for_gradient(self) -> None:
        """Before `grad` is read or written, since it may still be on its way to the host."""
        if self.offload is not None:
            self.offload.wait()

    def collect(self, scale: float) -> None:
        """Take note of what the user has done to `param.grad`, and leave that empty for autograd."""
        found, shown, self._shown = self.param.grad, self._shown, None
        edited = self.padded if found is shown else found
        in_hook, self.in_hook, self.padded = self.in_hook, False, None
        if in_hook and edited is not None and not isinstance(edited, HeldGradient):
            self._take_part(edited)
        elif found is not shown:
            self.grad = self.local = None
            if isinstance(found, HeldGradient):
                raise found.refusal()
            if found is not None:
                self.add_local(found.detach() * scale, scale)
        elif found is not None and found is not self._held:
            self.grad = found.detach().reshape(-1)
        if found is not None:
            self.param.grad = None

    def pad(self, *, keep: bool) -> torch.Tensor:
        """The gradient, with zeros for the other ranks' parts. With `keep`, edits of it count."""
        if self.padded is not None:
            return self.padded
        if self.is_cut:
            warnings.warn(_PARTS_ONLY, ZeroWarning, stacklevel=1)
        part = cast(torch.Tensor, self.grad)
        whole = part.new_zeros(self.shape, device=self.weight.device)
        whole.view(-1)[self.span.start : self.span.stop] = part
        self.padded = whole if keep else None
        return whole

    def _take_part(self, whole: Any) -> None:
        flat = (whole.full_tensor() if self.share is None and is_dtensor(whole) else whole).detach()
        flat = (flat.to_local() if is_dtensor(flat) else flat).to_dense().reshape(-1)
        self.grad = flat[self.span.start : self.span.stop].to(self.values.device, copy=self.is_cut)

    def show(self) -> None:
        """Undo `collect`: set `param.grad` to the gradient, or to a stand-in for it."""
        if self.grad is None and self.local is None:
            return
        if self.visible and self.grad is not None and self.local is None:
            self._shown = self.grad.view(self.shape)
        else:
            if self._held is None:
                self._held = HeldGradient.of(self)
            self._shown = self._held
        self.param.grad = self._shown
