"""Loading a module: in place where it is plain, and through its own code where it has some.

A key is *handed* to the module if the module's code may rename, reshape or excuse it. Its value is read into
a new tensor, as `torch.load` would give it, and whether it fits is known only once that code has run. All
other keys are matched before anything changes, and read straight into the live tensors.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from engines.state.modules import as_tensor, is_dense
from engines.state.new_names import module_with_new_names
from engines.state.own_code import OwnCode, as_versions, prefixed_modules, saved_metadata
from engines.state.resizing import can_resize, with_overlap
from engines.state.restore import LoadContext
from engines.state.sharded import Sharded, is_distributed, is_dtensor
from engines.state.stored import Stored
from engines.state.subclasses import wraps_tensors
from engines.state.wrappers import plain_key, takes, wrapped_key
from engines.torch_private import EXTRA_STATE_KEY, module_versions, overrides, set_module_versions

# torch's BatchNorm makes this up for checkpoints from before it had one.
_BATCH_COUNT = "num_batches_tracked"


class ShardedWeights(Protocol):
    """How a library that shards parameters lets a module's own code load them."""

    def source(self, key: str, saved: Stored) -> torch.Tensor:
        """What to hand to the module for a saved weight that has the shape of the live one under `key`."""

    def loading(self) -> AbstractContextManager[Any]:
        """Inside, the module's code may treat the parameters as whole tensors. Collective."""


class ModuleLoad:
    """`live` is the module's state dict, and `saved` is under plain keys."""

    def __init__(
        self, module: nn.Module, live: Mapping[str, Any], saved: dict[Any, Any], context: LoadContext
    ) -> None:
        self._module, self._live, self._saved, self._context = module, live, saved, context
        self._keys = {plain_key(module, key): key for key in live}
        lacking = self._keys.keys() - saved.keys()
        self._differing = lacking | {key for key in saved.keys() - self._keys.keys() if type(key) is str}
        code = OwnCode.of(module)
        counts = [key for key in lacking if key.rpartition(".")[2] == _BATCH_COUNT]
        self.code = code._replace(loads=code.loads + tuple(key.removesuffix(_BATCH_COUNT) for key in counts))
        self.handed = {key for key in (*self._keys, *self._differing) if key.startswith(self.code.loads)}
        self.handed |= {key for key in self._differing if key.startswith(code.checks)}
        self._judged = self.code.loads + code.checks
        # Formats that store a tie once have it under one of its names only.
        stored = {_identity(live[key]) for plain, key in self._keys.items() if lacking and plain in saved}
        self._ties = {key for key in lacking if _identity(live[self._keys[key]]) in stored - {None}}

    def plan(self, pieces: Mapping[str, Sharded], weights: ShardedWeights | None = None) -> None:
        """`pieces` are filled in the place of the live values under their keys."""
        context, saved, keys = self._context, self._saved, self._keys
        state = {plain: self._live[key] for plain, key in keys.items()}
        apart = self.handed | self._ties
        targets = {key: _target(key, value) for key, value in state.items()}
        targets |= pieces
        direct = {key: target for key, target in targets.items() if key not in apart}
        adopted = [key for key, target in direct.items() if target is None and key in saved]
        rest = {key: value for key, value in saved.items() if key not in self.handed}
        context.fill_keys(direct, rest | dict.fromkeys(adopted))
        for key in adopted:
            state[key] = context.at(key).adopt(state[key], saved[key])
        state |= {key: self._source(key, targets.get(key), weights) for key in saved if key in self.handed}
        if takes(self._module, "load_state_dict", "strict") or self._judged:
            for key in keys.keys() - saved.keys():
                del state[key]
        if self._judged or weights:
            self._note_parameters(weights)
            context.after(partial(self._run_own_code, self._state_dict(state), weights))
            return
        # Most tensors are in place by then, and copying one onto itself is free. This serves extra state, and
        # modules whose state dict holds copies.
        state = {key: value for key, value in state.items() if key not in pieces}
        if state or not pieces:
            options = {"strict": False} if takes(self._module, "load_state_dict", "strict") else {}
            context.after(partial(self._module.load_state_dict, self._state_dict(state), **options))

    def _source(self, key: str, target: Any, weights: ShardedWeights | None) -> Any:
        context, saved = self._context.at(key), self._saved[key]
        live: Any = self._live[self._keys[key]] if key in self._keys else None
        is_tensor = isinstance(target, Sharded) or (is_dense(target) and not wraps_tensors(target))
        if not isinstance(saved, Stored) or (key in self._keys and not is_tensor):
            return context.adopt(None if is_lazy(live) else live, saved)
        if key not in self._keys:
            return context.adopt(self._neighbour(key), saved)
        if saved.omitted is not None:
            context.fill(target, saved)
            return live
        if saved.shape != target.shape:
            identity = target.identity if isinstance(target, Sharded) else _identity(target)
            if self._resizes(target, saved):
                context.plan.adaptation.saved_shapes[identity] = saved.shape
            else:
                context.plan.misshapen.add(identity)
            return context.fetch(saved) if is_dtensor(live) else context.adopt(live, saved)
        if weights and isinstance(target, Sharded):
            return weights.source(key, saved)
        if is_dtensor(target):
            return context.fill(torch.empty_like(target, dtype=saved.dtype, requires_grad=False), saved)
        # A second copy of the weights must not fill the GPU. A buffer may be kept as it is given.
        return context.adopt(live if key in self._buffers else None, saved)

    def _resizes(self, live: Any, saved: Any) -> bool:
        return self._context.plan.adaptation.changes.resize and can_resize(live.shape, saved)

    @cached_property
    def _buffers(self) -> set[str]:
        return {plain_key(self._module, key) for key, _ in self._module.named_buffers(remove_duplicate=False)}

    def _neighbour(self, key: str) -> torch.Tensor | None:
        """A tensor on the device for an unknown key, which may be a buffer that is yet to be made."""
        prefix = key[: key.rfind(".") + 1]
        beside = (self._live[own] for plain, own in self._keys.items() if plain.startswith(prefix))
        return next(
            (value.new_empty(0) for value in beside if is_dense(value) and not is_dtensor(value)), None
        )

    def _note_parameters(self, weights: ShardedWeights | None) -> None:
        """Tell the optimizers which parameters may have had other names or shapes."""
        plan = self._context.plan
        for name, parameter in self._module.named_parameters():
            if not (key := plain_key(self._module, name)).startswith(self.code.loads):
                continue
            plan.renamable.add(id(parameter))
            saved, live = self._saved.get(key), self._live.get(self._keys.get(key, name))
            if weights or not isinstance(saved, Stored) or not isinstance(live, torch.Tensor):
                continue
            if is_lazy(parameter) or (
                plan.strict and saved.shape != live.shape and not self._resizes(live, saved)
            ):
                plan.reshaped[id(parameter)] = saved.shape
                plan.misshapen.discard(_identity(parameter))

    def _state_dict(self, state: Mapping[str, Any]) -> dict[str, Any]:
        module, context = self._module, self._context
        content = OrderedDict((self._keys.get(k) or wrapped_key(module, k), v) for k, v in state.items())
        versions = module_versions(self._live)
        if self._judged:
            saved = saved_metadata(self._saved, context.notes, context.name)
            metadata = {wrapped_key(module, prefix): own for prefix, own in saved.items()}
            # Imports and older checkpoints have none. A part that has the same keys is taken to be the same.
            for path, own in (versions or {}).items():
                plain = plain_key(module, prefix := path and f"{path}.")
                if plain in saved or self._has_same_keys(plain):
                    metadata[prefix] = saved.get(plain, own)
            versions = as_versions(metadata)
        if versions is not None:
            set_module_versions(content, versions)
        return content

    def _has_same_keys(self, prefix: str) -> bool:
        return not any(key.startswith(prefix) and key not in self._ties for key in self._differing)

    def _run_own_code(self, state: dict[str, Any], weights: ShardedWeights | None) -> None:
        module, context = self._module, self._context
        # An override has its own idea of what fits, so it is called as the user would call it.
        judges = overrides(module, "load_state_dict") and (
            not takes(module, "load_state_dict", "strict")
            or (context.plan.strict and not context.partial and not self._has_same_keys(""))
        )
        with ExitStack() as stack:
            for part in {part for prefix, part in prefixed_modules(module) if self._is_loaded(prefix)}:
                if not isinstance(part, torch.jit.ScriptModule):
                    stack.enter_context(part.register_load_state_dict_pre_hook(partial(self._fit, weights)))
            if judges and context.world_size > 1:
                stack.enter_context(module.register_load_state_dict_post_hook(self._take_unexpected))
            if weights:
                stack.enter_context(weights.loading())
            result = module.load_state_dict(state, **{} if judges else {"strict": False})
            state.clear()
        if not judges:
            self._report(result)

    def _take_unexpected(self, module: nn.Module, found: Any) -> None:
        """Before a strict load raises for them: they may be another rank's, as its experts are."""
        for key in found.unexpected_keys:
            self._context.unexpected(plain_key(module, key))
        found.unexpected_keys.clear()

    def _is_loaded(self, prefix: str) -> bool:
        return plain_key(self._module, prefix).startswith(self.code.loads)

    def _fit(
        self, weights: ShardedWeights | None, part: nn.Module, state: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        """Runs after the module's own hooks, just before torch copies each tensor."""
        for name, live in (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)):
            value = state.get(prefix + name)
            if not isinstance(value, torch.Tensor) or is_lazy(live) or value is live:
                continue
            if value.shape != live.shape and (live.ndim or value.shape != (1,)):
                value = state[prefix + name] = self._resized(prefix + name, live, value, weights)
            if is_dtensor(live) and not is_dtensor(value) and not weights:
                state[prefix + name] = _sharded_like(live, value)

    def _resized(self, key: str, live: Any, value: torch.Tensor, weights: ShardedWeights | None) -> Any:
        """For a value that the module's code has left in another shape. `live` itself after a mismatch."""
        context = self._context.at(plain_key(self._module, key))
        adaptation, shapes = context.plan.adaptation, (tuple(value.shape), tuple(live.shape))
        if not adaptation.changes.resize or live.ndim != value.ndim or wraps_tensors(live):
            context.mismatch(f"shape {shapes[1]} here, but {shapes[0]} in the checkpoint")
            return live
        adaptation.report.resized[context.name] = shapes
        return with_overlap(live.full_tensor() if is_dtensor(live) and not weights else live, value)

    def _report(self, result: Any) -> None:
        if hasattr(result, "missing_keys") and hasattr(result, "unexpected_keys"):
            missing, unexpected = (
                [plain for key in keys if (plain := plain_key(self._module, key)).startswith(self._judged)]
                for keys in (result.missing_keys, result.unexpected_keys)
            )
        else:
            differing = sorted(self._differing & self.handed)
            missing = [key for key in differing if key in self._keys]
            unexpected = [key for key in differing if key not in self._keys]
        missing = [key for key in missing if key not in self._ties]
        # A module may leave tensors out of its own state dict, or add some that it does not read.
        if all(map(self._has_same_keys, self._judged)) and not (missing and unexpected):
            return
        for key in missing:
            self._context.missing(key)
        for key in unexpected:
            self._context.unexpected(key)


def _target(key: str, live: Any) -> Any:
    """What to read a saved value into. None if it need not have the live one's form."""
    if key.endswith(EXTRA_STATE_KEY):
        return None
    if wraps_tensors(live) or is_distributed(live):
        return live
    return as_tensor(live) if is_dense(live) else None


def _identity(value: Any) -> Hashable | None:
    return Sharded.of(as_tensor(value)).identity if is_dense(value) and not wraps_tensors(value) else None


def _sharded_like(live: Any, whole: torch.Tensor) -> torch.Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.detach(), live.device_mesh, live.placements, src_data_rank=None)


def restore_module(module: nn.Module, live: Mapping[str, Any], saved: Any, context: LoadContext) -> None:
    if not is_module_state(saved, context):
        return
    if context.plan.adaptation.renaming:
        named = module.named_parameters(remove_duplicate=False)
        parameters = [(plain_key(module, key), parameter) for key, parameter in named]
        saved = module_with_new_names(saved, {plain_key(module, key) for key in live}, parameters, context)
    ModuleLoad(module, live, saved, context).plan({})


def is_module_state(saved: Any, context: LoadContext) -> bool:
    if not isinstance(saved, dict):
        context.mismatch(f"a module here, but {type(saved).__name__} in the checkpoint")
    return isinstance(saved, dict)
