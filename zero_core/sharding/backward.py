"""Hooks into autograd's backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import Node

from zero_core.torch_private import at_end_of_pass, running_node


def watch_gradient(
    param: torch.Tensor, before: Callable[[], None], after: Callable[[int], None], index: int
) -> Node:
    """Call two bound methods around each accumulation into `param.grad`, even after a later unfreezing.

    The hooks last while the returned node is kept. They do not fire under `torch.autograd.grad`, and they
    hold their owner weakly, as the garbage collector cannot see a cycle through a node.
    """
    weak_before, weak_after = weakref.WeakMethod(before), weakref.WeakMethod(after)

    def pre_hook(*_: Any) -> None:
        if method := weak_before():
            method()

    def post_hook(*_: Any) -> None:
        if method := weak_after():
            method(index)

    requires_grad = param.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(param.requires_grad_(True)).node
    param.requires_grad_(requires_grad)
    node.register_prehook(pre_hook)
    node.register_hook(post_hook)
    return node


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call `callback` once the outermost pass ends.

    Reentrant activation checkpointing runs a whole pass inside one node of another.
    """

    def at_end() -> None:
        outer = running_node()
        if outer is None:
            # Behind the other callbacks, in which FSDP2 reduces the gradients that it has left.
            at_end_of_pass(callback)
            return

        def back_outside(*_: Any) -> None:
            handle.remove()
            after_backward(callback)

        handle = outer.register_hook(back_outside)

    at_end_of_pass(at_end)
