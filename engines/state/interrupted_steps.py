"""Noticing an `optimizer.step()` that an exception has cut short, so that its half-made state is not saved.

The hook is global, since the save in an `except` block may be the first that sees the optimizer.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from engines.errors import SaveFailed
from engines.state.codecs import is_stateful
from engines.state.sharded import PerRank, is_dtensor
from engines.torch_private import (
    local_tensor,
    runs_step_hooks,
    step_post_hook_first,
    step_pre_hook_last,
    storage_identity,
)

_clock = itertools.count(1)


class _Steps:
    def __init__(self, optimizer: Optimizer) -> None:
        self.under_way = self.due = False
        self.began = 0
        # The user's own hooks lie outside these two, so they may save, or raise before anything has changed.
        self.last_hook = optimizer.register_step_pre_hook(_before_update).id
        step_post_hook_first(optimizer, self.end)
        optimizer.register_load_state_dict_post_hook(self.end)

    def begin(self) -> None:
        self.under_way, self.began = True, next(_clock)

    def end(self, *_: object) -> None:
        self.under_way = False


_steps: Any = WeakIdKeyDictionary()
"""The `_Steps` of each optimizer, which need not be hashable."""


@functools.cache
def watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    # A compiled step is left alone, since breaking its graph could fail a healthy job.
    if torch.compiler.is_compiling() or not runs_step_hooks(optimizer):
        return
    if (steps := _steps.get(optimizer)) is None:
        steps = _steps[optimizer] = _Steps(optimizer)
    steps.due = True
    step_pre_hook_last(optimizer, steps.last_hook)


def _before_update(optimizer: Optimizer, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    # It is not due where a wrapper, such as ZeRO's, runs the hooks of the optimizer inside.
    if torch.compiler.is_compiling() or (steps := _steps.get(optimizer)) is None or not steps.due:
        return None
    steps.due = False
    # Nothing changes before a closure has returned, and some trainers run forward and backward in one.
    if callable(keywords.get("closure")):
        return args, {**keywords, "closure": _Closure(keywords["closure"], steps)}
    if len(args) == 2 and callable(args[1]) and not isinstance(args[1], nn.Module):
        return (args[0], _Closure(args[1], steps)), keywords
    steps.begin()
    return None


class _Closure:
    def __init__(self, closure: Callable[..., Any], steps: _Steps) -> None:
        self.__wrapped__, self._steps, self._again = closure, steps, False

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """It may save in any call: one step of L-BFGS can be a whole training run."""
        if self._again:
            self._steps.end()
        try:
            loss = self.__wrapped__(*args, **keywords)
            self._again = True
        finally:
            if self._again:
                self._steps.begin()
        return loss

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def refuse_if_interrupted(state: Any) -> None:
    """Raise if `state` holds parameters or optimizer state that a step has left half updated."""
    for optimizer in _under_way():
        if not _superseded(optimizer) and _holds_part_of(state, optimizer):
            raise SaveFailed(
                f"This state cannot be saved: {type(optimizer).__name__}.step() was interrupted, as by an "
                "exception, so some parameters may have been updated and others not. Earlier checkpoints are "
                "unharmed. Resume from one, or complete another step first."
            )


def note_loaded(state: Any) -> None:
    """A load has replaced what the optimizers in `state` held."""
    for optimizer in _under_way():
        loaded = (found for found in _contents(state) if isinstance(found, Optimizer))
        if any(found.param_groups is optimizer.param_groups for found in loaded):
            _steps[optimizer].end()


def _watched() -> list[tuple[Optimizer, _Steps]]:
    """A copy, since other threads may step meanwhile."""
    return [(found, _steps[found]) for reference in _steps.keyrefs() if (found := reference()) is not None]


def _under_way() -> list[Optimizer]:
    return [optimizer for optimizer, steps in _watched() if steps.under_way]


def _superseded(optimizer: Optimizer) -> bool:
    """Whether training has gone on with another optimizer. A wrapper shares the groups of the one inside."""
    own = set(map(id, _parameters(optimizer)))
    return any(
        steps.began > _steps[optimizer].began
        and not steps.under_way
        and other.param_groups is not optimizer.param_groups
        and not own.isdisjoint(map(id, _parameters(other)))
        for other, steps in _watched()
    )


def _holds_part_of(state: Any, optimizer: Optimizer) -> bool:
    """By storage, since a host hands over only state dicts."""
    changed = [found for found in _contents([optimizer, optimizer.state]) if isinstance(found, torch.Tensor)]
    storages = set(map(_storage, changed))
    return any(isinstance(found, torch.Tensor) and _storage(found) in storages for found in _contents(state))


def _storage(tensor: torch.Tensor) -> int:
    local = local_tensor(tensor) if is_dtensor(tensor) else tensor
    plain = type(local) in (torch.Tensor, nn.Parameter) and local.layout == torch.strided
    return storage_identity(local) if plain else id(tensor)


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _contents(state: Any) -> Iterator[Any]:
    seen, pending = dict[int, Any](), [state]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, nn.Module):
            pending += value.parameters()
        elif isinstance(value, Optimizer):
            pending += _parameters(value)
        elif isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, PerRank):
            pending.append(value.value)
        elif is_stateful(value):
            pending += getattr(value, "__dict__", {}).values()
