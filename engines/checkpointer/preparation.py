"""Getting an asynchronous engine ready for the first save without being asked: `checkpoint.auto_prepare`.

A call such as `resume` tells what the state is. Nothing is done until its optimizers have stepped, since only
that shows that the job trains, and only then does their state exist. No rank waits for another, except within
a step of ZeRO's, which is collective as it is.
"""

from __future__ import annotations

import functools
import logging
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from engines.config import CheckpointConfig
from engines.saving.saver import Saver
from engines.state.own_code import saves_itself
from engines.state.parameter_index import is_capturing
from engines.state.rng import RngState
from engines.state.sharded import PerRank

log = logging.getLogger("engines")
_MOST_VALUES, _MOST_DEPTH = 200_000, 8
# An optimizer that has not stepped by then may be for a later phase of the run.
_PATIENCE_STEPS = 3

_waiting: weakref.WeakKeyDictionary[Preparation, None] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_waiting.clear)


class _Sketch:
    """A state that keeps nothing alive, with `None` for what has died or is not safe to ask for its state.

    A data loader, for one, may start its workers in `state_dict()`.
    """

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._objects: list[weakref.ref[Any]] = []
        self._room = _MOST_VALUES
        self.state: Callable[[], Any] = self._sketch(dict(state), 0)

    @property
    def objects(self) -> list[Any]:
        return [found for reference in self._objects if (found := reference()) is not None]

    def _sketch(self, value: Any, depth: int) -> Callable[[], Any]:
        if isinstance(value, nn.Module | Optimizer | LRScheduler | torch.Tensor):
            self._objects.append(weakref.ref(value))
            return self._objects[-1]
        if type(value) in (bool, int, float, str, RngState):
            return lambda: value
        if isinstance(value, PerRank) and depth < _MOST_DEPTH:
            inner = self._sketch(value.value, depth + 1)
            return lambda: PerRank(inner())
        if isinstance(value, dict | list | tuple) and depth < _MOST_DEPTH and len(value) <= self._room:
            self._room -= len(value)
            if not isinstance(value, dict):
                items = [self._sketch(item, depth + 1) for item in value]
                return lambda: [item() for item in items]
            named = {
                key: self._sketch(item, depth + 1) for key, item in value.items() if type(key) in (str, int)
            }
            return lambda: {key: item() for key, item in named.items()}
        return lambda: None


class Preparation:
    def __init__(self, config: CheckpointConfig, saver: Saver) -> None:
        self._config, self._saver = config, saver
        self._sketch: _Sketch | None = None
        self._steps: list[tuple[weakref.ref[Optimizer], int]] = []
        self._was_shown = False
        self.together = False
        """Whether the optimizers that save themselves step on all ranks at once, as a plugin's do."""

    def expect(self, state: Mapping[Any, Any]) -> None:
        """Prepare for `state` once its optimizers have stepped. One with none is taken not to be trained."""
        self._forget()
        if not self._is_wanted() or not isinstance(state, Mapping):
            return
        sketch = _Sketch(state)
        optimizers = [found for found in sketch.objects if isinstance(found, Optimizer)]
        if self.together:
            optimizers = [found for found in optimizers if hasattr(type(found), "checkpoint_state")]
        if optimizers:
            _watch_steps()
            self._sketch, self._steps = sketch, [(weakref.ref(each), 0) for each in optimizers]
            _waiting[self] = None

    def show(self, state: Mapping[Any, Any]) -> None:
        """From within a training loop, where `state` is about to be saved. Only the first call counts."""
        if self._was_shown:
            return
        self._was_shown = True
        if not self._is_wanted() or not isinstance(state, Mapping):
            return
        sketch = _Sketch(state)
        if self.together or not all(each.state for each in sketch.objects if isinstance(each, Optimizer)):
            self.expect(state)
        else:
            self._prepare(sketch)

    def stepped(self, optimizer: Optimizer) -> None:
        # A wrapper shares the groups of the optimizer inside it.
        self._steps = [
            (own, count + (found.param_groups is optimizer.param_groups))
            for own, count in self._steps
            if (found := own()) is not None
        ]
        counts = [count for _, count in self._steps]
        if not counts or self._sketch is None or not self._is_wanted():
            self._forget()
        elif min(counts) or max(counts) >= _PATIENCE_STEPS:
            self._prepare(self._sketch)

    def _is_wanted(self) -> bool:
        """A blocking engine has no memory to set up, and its first save is hardly slower than the next."""
        choice = self._saver.choice
        # Ranks that prepare together must all join in, also those that have had to fall back.
        may_pay = choice.engine.asynchronous or (self.together and not choice.is_agreed)
        return self._config.auto_prepare and may_pay and self._saver.is_unused

    def _forget(self) -> None:
        _waiting.pop(self, None)
        self._sketch, self._steps = None, []

    def _prepare(self, sketch: _Sketch) -> None:
        self._forget()
        try:
            if self.together:
                _ = self._saver.team  # The ranks agree on their engine.
                if not self._is_wanted():
                    return
            objects = sketch.objects
            if self._can_plan(objects):
                self._saver.prepare_unasked(sketch.state())
            else:
                self._saver.prepare_memory(objects)
        except Warning:
            raise
        except Exception as error:
            # It will go wrong again in the first save, which reports it on every rank.
            log.debug("The first save could not be prepared: %s: %s", type(error).__name__, error)

    def _can_plan(self, objects: list[Any]) -> bool:
        if self._config.trainable_only:
            return False  # A look at the frozen weights would decide which of them count as trained.
        if self.together or not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return True
        # Such code may be collective, as FSDP1's is.
        own_code = any(saves_itself(each) for each in objects if isinstance(each, nn.Module))
        return self._saver.is_alone and not own_code


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or not _waiting:
        return
    # A step that overflowed has made no state.
    if not getattr(optimizer, "step_was_skipped", False) and not is_capturing():
        for reference in _waiting.keyrefs():
            if (preparation := reference()) is not None:
                preparation.stepped(optimizer)
