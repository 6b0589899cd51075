"""Stage 3: one module whose weights are gathered together.

FSDP2 lends the module *gathered* parameters, which it takes for read-only copies, and gathers them for
backward only when a gradient reaches the module's output. Models keep neither rule: a layer constrains its
weight in forward, a loop has hooks on its parameters, a loss uses an inner layer's output.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.distributed.fsdp import FSDPModule

from zero_core.sharding.slot import Slot
from zero_core.torch_private import FsdpBlock, foreach_copy, gradient_hooks, parameter_table, tree_leaves


@dataclass
class Member:
    index: int
    slot: Slot
    owner: nn.Module
    key: str
    hooks: Mapping[int, Callable[[torch.Tensor], Any]]
    """The gradient hooks of the parameter that FSDP2 replaced."""


class Unit:
    """`watch` is given each gathered parameter once, and returns the node that accumulates its gradient."""

    def __init__(
        self,
        module: nn.Module,
        block: FsdpBlock,
        members: list[Member],
        watch: Callable[[int, nn.Parameter], Node],
    ) -> None:
        self.module = cast(FSDPModule, module)
        self._block = block
        self._block.reduce_unused_as_zeros()
        self._members, self._watch = members, weakref.WeakMethod(watch)
        self._lent: list[tuple[Slot, nn.Parameter, torch.Tensor]] = []
        """Each gathered parameter, with the memory that FSDP2 fills for it."""
        if not members:
            return
        me = weakref.ref(self)
        module.register_forward_pre_hook(partial(_call, me, Unit._before_gather), prepend=True)
        module.register_forward_pre_hook(partial(_call, me, Unit._after_gather))
        module.register_forward_hook(partial(_call, me, Unit.keep_edits), prepend=True)
        for layer in dict.fromkeys(member.owner for member in members):
            if layer is not module:
                layer.register_forward_hook(partial(_after_layer, me))

    @property
    def slots(self) -> list[Slot]:
        return [member.slot for member in self._members]

    def release(self) -> None:
        self.keep_edits()
        self.module.reshard()

    def before_write(self) -> None:
        """A shard is about to change, which would leave the gathered parameters behind."""
        if self._block.is_idle:
            self.release()

    @torch.no_grad()
    def keep_edits(self) -> None:
        """Copy this rank's part back. Only contents can tell of a write through `.data`, so all is copied."""
        if not self._lent or not self._block.is_gathered:
            return
        for _, param, view in self._lent:
            if param.data_ptr() != view.data_ptr() or param.stride() != view.stride():
                param.data = view.copy_(param.detach().clone())
        # Through `.data`, since a moved version counter would fail a lazy save.
        shards = [slot.weight.data for slot, _, _ in self._lent]
        foreach_copy(shards, [view.view(-1)[s.span.start : s.span.stop] for s, _, view in self._lent])
        self._block.mark_written()

    def _before_gather(self) -> None:
        if self._block.is_gathered:
            self.keep_edits()
            return
        for _, param, view in self._lent:
            # A recomputation that stopped early has skipped the hook after forward.
            param.data = view
        if not self._lent and torch.is_inference_mode_enabled():
            # The first gather makes the parameters for good, and inference tensors could never be trained.
            with torch.inference_mode(False), torch.no_grad():
                self.module.unshard()
        self._block.gather_if_recomputing()

    def _after_gather(self) -> None:
        if self._lent or (watch := self._watch()) is None:
            return
        for member in self._members:
            param = cast(nn.Parameter, parameter_table(member.owner)[member.key])
            with torch.inference_mode(False):
                self._lent.append((member.slot, param, param.data))
            watch(member.index, param).register_prehook(partial(_run_hooks, member.hooks, member.slot.param))

    def enter_backward(self, grad: torch.Tensor) -> None:
        if not self._block.is_gathered:
            self._block.enter_backward(grad)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(unit: weakref.ref[Unit], method: Callable[[Unit], None], *_: Any) -> None:
    if (alive := unit()) is not None:
        method(alive)


def _after_layer(unit: weakref.ref[Unit], layer: nn.Module, args: Any, output: Any) -> None:
    # A compiled block is one node, which all its gradients enter together.
    if torch.compiler.is_compiling() or (alive := unit()) is None:
        return
    for leaf in tree_leaves(output):
        if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
            leaf.register_hook(alive.enter_backward)


def _run_hooks(
    earlier: Mapping[int, Any], sharded: nn.Parameter, grads: tuple[torch.Tensor | None]
) -> tuple[torch.Tensor] | None:
    hooks = [*earlier.values(), *gradient_hooks(sharded).values()]
    if not hooks or (grad := grads[0]) is None:
        return None
    for hook in hooks:
        grad = grad if (changed := hook(grad)) is None else changed
    return (grad,)
