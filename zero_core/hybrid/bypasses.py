"""Ways other than its output by which a block hands results to the loss.

A later stage never runs the block, so it would find nothing there, and train on another loss in silence.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from zero_core.errors import ZeroError

_RECORDINGS = ("output_router_logits", "output_hidden_states", "output_attentions")
_REASON = "Only the activation passes between pipeline stages, so the loss would lack that."


def refuse_recordings(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """A forward pre-hook for a Hugging Face model that is split, which collects these from its blocks."""
    for key in _RECORDINGS:
        if getattr(module.config, key, False) if kwargs.get(key) is None else kwargs[key]:
            raise ZeroError(
                f"{key} collects a result from every block. {_REASON} Turn it off, or train this model "
                "without zero.pp_size."
            )


@contextmanager
def watch_arguments(name: str, unit: nn.Module) -> Iterator[None]:
    before: list[torch.Tensor] = []

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        before[:] = _tensors((args, kwargs))

    def check(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        known = set(map(id, before))
        if any(tensor.grad_fn and id(tensor) not in known for tensor in _tensors((args, kwargs))):
            raise ZeroError(
                f"{name} puts a result into a list or dict that it is given. {_REASON} If it is only for "
                "logging, detach it; otherwise split before that module, or train without zero.pp_size."
            )

    with (
        unit.register_forward_pre_hook(note, with_kwargs=True),
        unit.register_forward_hook(check, with_kwargs=True),
    ):
        yield


def refuse_kept_losses(model: nn.Module) -> None:
    """Larger tensors pass, since layers commonly keep attention maps and normalised weights."""
    for name, module in model.named_modules():
        for key, value in vars(module).items():
            if any(tensor.grad_fn and tensor.numel() == 1 for tensor in _tensors(value)):
                raise ZeroError(
                    f"forward leaves what looks like an auxiliary loss in {f'{name}.{key}'.lstrip('.')}. "
                    f"{_REASON} If it is only for logging, detach it; otherwise split before that module, "
                    "or train without zero.pp_size."
                )


def _tensors(value: object, depth: int = 4) -> Iterator[torch.Tensor]:
    # Not pytrees, as which a key-value cache may be registered.
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item, depth - 1)
