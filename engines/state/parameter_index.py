"""What the modules and optimizers of one state know about each other's parameters."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from engines.state.fence import Fence
from engines.state.module_parts import ModuleParts
from engines.state.recurring import Memo
from engines.state.sharded import PerRank, Sharded
from engines.state.subclasses import wraps_tensors
from engines.state.wrappers import plain_key
from engines.torch_private import has_cuda_context, is_sharded_tensor, module_versions, runs_step_hooks

_MAX_SEARCH_DEPTH = 8
_LEAVES = {torch.Tensor, int, float, str}
_fences: weakref.WeakKeyDictionary[Optimizer, Fence] = weakref.WeakKeyDictionary()
_captured: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
"""For each optimizer that was seen to step: whether it ever did so while a CUDA graph was being captured."""


class Listing(NamedTuple):
    """Of the state dict of a module that has no saving code."""

    signature: object
    """Of its keys and its metadata."""
    values: list[Any]
    """In an order that is the same for equal signatures."""


class ParameterIndex(Mapping[int, str]):
    """As a mapping: the name of each parameter, by `id()`. Nothing is worked out until it is needed."""

    def __init__(self, state: Any, *, lazy: bool = False, memo: Memo | None = None) -> None:
        self._state, self._lazy, self.memo = state, lazy, memo
        self._state_dicts: dict[int, tuple[nn.Module, dict[str, Any]]] = {}
        self._parts: dict[int, ModuleParts] = {}
        self._listings: dict[int, Listing] = {}

    def __getitem__(self, key: int) -> str:
        return self._names[key]

    def __iter__(self) -> Iterator[int]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def state_dict(self, module: nn.Module) -> dict[str, Any]:
        """With the parameters and buffers themselves, where it has their memory."""
        if id(module) not in self._state_dicts:
            own = self.saves_itself(module)
            state = _undetached(module, module.state_dict()) if own else module.state_dict(keep_vars=True)
            self._state_dicts[id(module)] = module, state
        return self._state_dicts[id(module)][1]

    def saves_itself(self, module: nn.Module) -> bool:
        """Such code is called with no options, which may be the only way that it was ever tried."""
        return self.parts(module).saves_itself

    def parts(self, module: nn.Module) -> ModuleParts:
        if id(module) not in self._parts:
            self._parts[id(module)] = ModuleParts(module)
        return self._parts[id(module)]

    def listing(self, module: nn.Module) -> Listing:
        if id(module) not in self._listings:
            parts = self.parts(module)
            if (listed := parts.listed()) is None:
                live = self.state_dict(module)
                listed = (list(live), module_versions(live)), list(live.values())
            self._listings[id(module)] = Listing((parts.signature, listed[0]), listed[1])
        return self._listings[id(module)]

    def names_of(self, parameters: Iterable[torch.Tensor]) -> list[str | None]:
        return list(map(self._names.get, map(id, parameters)))

    def fences_of(self, tensors: Iterable[object]) -> list[Fence | None]:
        return list(map(self._guards.get, map(id, tensors)))

    def fence_of(self, owner: torch.Tensor | Optimizer) -> Fence | None:
        """The fence that guards a parameter, or an optimizer's state, in a lazy snapshot."""
        return self._guards.get(id(owner))

    def is_frozen(self, value: torch.Tensor) -> bool:
        if not isinstance(value, nn.Parameter) or value.requires_grad:
            return False
        return value.grad is None and id(value) not in self._stepped

    @property
    def modules(self) -> list[nn.Module]:
        return [found for _, found in self._objects if isinstance(found, nn.Module)]

    @cached_property
    def _objects(self) -> list[tuple[str, nn.Module | Optimizer]]:
        return list(_find(self._state, "", 0))

    @cached_property
    def _optimizers(self) -> list[Optimizer]:
        return [found for _, found in self._objects if isinstance(found, Optimizer)]

    @cached_property
    def _names(self) -> dict[int, str]:
        if self.memo is None or any(map(self.saves_itself, self.modules)):
            return self._find_names()
        signature: list[object] = [list(map(id, _parameters(each))) for each in self._optimizers]
        for where, module in self._objects:
            if isinstance(module, nn.Module):
                keys, values = self.listing(module)
                signature += where, keys, self.parts(module).buffers, list(map(id, values))
        return self.memo.recall("parameter names", signature, self._find_names)

    def _find_names(self) -> dict[int, str]:
        owners: dict[int, tuple[str, str]] = {}
        for where, module in self._objects:
            if isinstance(module, nn.Module):
                # First, since it makes FSDP2 put back the sharded parameters that optimizers hold.
                self.state_dict(module)
                for key, parameter in module.named_parameters():
                    owners.setdefault(id(parameter), (where, plain_key(module, key)))
        names = {identity: name for identity, (_, name) in owners.items()}
        for optimizer in self._optimizers:
            held = {id(parameter) for parameter in _parameters(optimizer)} & owners.keys()
            if len({names[identity] for identity in held}) < len(held):  # It spans modules with equal names.
                names.update({identity: ".".join(owners[identity]) for identity in held})
        return names

    @cached_property
    def _stepped(self) -> set[int]:
        """An optimizer that keeps no state leaves no trace, so all of its parameters count."""
        return {
            id(parameter)
            for optimizer in self._optimizers
            for parameter in _parameters(optimizer)
            if optimizer.state.get(parameter) or not any(optimizer.state.values())
        }

    @cached_property
    def _guards(self) -> dict[int, Fence]:
        guards: dict[int, Fence] = {}
        unguarded: set[int] = set()
        for optimizer in self._optimizers if self._lazy else ():
            if (fence := _reliable_fence(optimizer)) is None:
                unguarded.update(map(id, _parameters(optimizer)))
                continue
            own = dict.fromkeys(map(id, _parameters(optimizer)), fence)
            unguarded.update(shared for shared in guards.keys() & own.keys() if guards[shared] is not fence)
            guards |= own | {id(optimizer): fence}
        for module in self.modules if guards else ():
            unguarded.update(map(id, self.parts(module).renormalised))
        for identity in unguarded:
            guards.pop(identity, None)
        return guards


def _undetached(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    own = {_memory_of(tensor): tensor for tensor in (*module.buffers(), *module.parameters())}
    own.pop(None, None)
    state.update({key: own[found] for key, value in state.items() if (found := _memory_of(value)) in own})
    return state


def _memory_of(value: object) -> Hashable | None:
    if (
        not isinstance(value, torch.Tensor)
        or is_sharded_tensor(value)
        or nn.parameter.is_lazy(value)
        or value.layout != torch.strided
    ):
        return None
    return None if wraps_tensors(value) else Sharded.of(value).identity


def changes_only_in_step(optimizer: Optimizer) -> bool:
    """Schedule-free optimizers change weights in `eval()`, and SAM in `first_step()`, for example.

    A capturable or captured optimizer may be replayed from a CUDA graph, which never calls `step()`.
    """
    if _captured.get(optimizer) or any(group.get("capturable") for group in optimizer.param_groups):
        return False
    names = (name for kind in type(optimizer).__mro__ if kind not in Optimizer.__mro__ for name in vars(kind))
    added = (name for name in names if not name.startswith("_") and not hasattr(Optimizer, name))
    return not any(callable(getattr(type(optimizer), name)) for name in added)


def note_step(optimizer: Optimizer) -> None:
    """Called as the optimizer steps, to learn whether a CUDA graph is recording it."""
    if not _captured.get(optimizer):
        _captured[optimizer] = is_capturing()


def _reliable_fence(optimizer: Optimizer) -> Fence | None:
    if not (changes_only_in_step(optimizer) and runs_step_hooks(optimizer)):
        return None
    if optimizer not in _fences:
        _fences[optimizer] = Fence()
        # A compiled step must wait each time that it runs, and not trace the waiting.
        optimizer.register_step_pre_hook(torch.compiler.disable(_await_copy))
    # With `capturable=False` torch refuses a capture. Optimizers without that setting, such as SGD, can be
    # captured unannounced, so they must first be seen to step from Python.
    undeclared = any("capturable" not in group for group in optimizer.param_groups)
    if undeclared and optimizer not in _captured and any(p.is_cuda for p in _parameters(optimizer)):
        return None
    return _fences[optimizer]


def _await_copy(optimizer: Optimizer, *_: object) -> None:
    if optimizer in _fences:
        _fences[optimizer].wait()
        note_step(optimizer)


def is_capturing() -> bool:
    # Asking CUDA could start a context on the current device, which may be another rank's.
    in_use = torch.cuda.is_initialized() and has_cuda_context(torch.cuda.current_device())
    return in_use and torch.cuda.is_current_stream_capturing()


def _parameters(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)


def _find(value: Any, where: str, depth: int) -> Iterator[tuple[str, nn.Module | Optimizer]]:
    if isinstance(value, PerRank):
        value = value.value
    if isinstance(value, nn.Module | Optimizer):
        if not hasattr(type(value), "checkpoint_state"):
            yield where, value
    elif isinstance(value, dict | list | tuple) and depth < _MAX_SEARCH_DEPTH:
        if _LEAVES.issuperset(map(type, value.values() if isinstance(value, dict) else value)):
            return
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in _LEAVES:
                yield from _find(item, f"{where}.{key}" if where else str(key), depth + 1)
