"""Running, in fp32, the operations that torch refuses in half precision.

Weights are half and buffers are not, so an operation may get both, as in `spectral_norm`. Others have no half
kernel, as an FFT. Each is tried as it is, and repeated in fp32 only if it raises, so what runs without this
gives the same result with it. A layer that casts itself to fp32 in forward, as some routers do, stays half,
and its operations are then repeated like any others.

Watching operations takes time. It is done for a model's first passes, and in the modules that have wide
buffers. A model that turns out to need it elsewhere is watched from then on.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from zero_core.torch_private import intercept_casts, is_compiled, tree_leaves, tree_map_only

_HALF = (torch.bfloat16, torch.float16)
# These give NaN where they ought to raise.
_UNSOUND = {torch.matrix_exp, torch.Tensor.matrix_exp, torch.linalg.matrix_exp}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}


class _Retry(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        try:
            if func in _UNSOUND and not _dtypes(args, kwargs).isdisjoint(_HALF):
                raise RuntimeError(f"{func.__name__} gives NaN in half precision")
            return func(*args, **kwargs)
        except RuntimeError as error:
            dtypes = _dtypes(args, kwargs)
            if dtypes.isdisjoint(_HALF) or isinstance(error, torch.OutOfMemoryError) or _runs_once(func):
                raise
            try:
                result = _in_fp32(func, args, kwargs, dtypes)
            except RuntimeError:
                raise error from None
        _watch.misses += _watch.calls[-1:] == [_TRIAL]
        return result


def _is_floating(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _dtypes(*arguments: Any) -> set[torch.dtype]:
    return {leaf.dtype for leaf in tree_leaves(arguments) if _is_floating(leaf)}


def _runs_once(func: Any) -> bool:
    """The other ranks would not repeat a collective, and a backward pass has left gradients behind."""
    home = getattr(func, "__module__", None) or ""
    return "distributed" in home or "c10d" in home or getattr(func, "__name__", "") in ("backward", "grad")


def _in_fp32(func: Any, args: Any, kwargs: Any, dtypes: set[torch.dtype]) -> Any:
    wide = torch.float64 if torch.float64 in dtypes else torch.float32
    wide_args, wide_kwargs = tree_map_only(_is_floating, lambda tensor: tensor.to(wide), (args, kwargs))
    result, name = func(*wide_args, **wide_kwargs), getattr(func, "__name__", "")
    if kwargs.get("out") is not None:
        written, copies = kwargs["out"], wide_kwargs["out"]
    elif args and (name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))):
        written, copies = args[0], wide_args[0]
    elif len(dtypes) > 1:
        # As after `model.bfloat16()`. In fp32, the result would make every later layer fail too.
        half = next(dtype for dtype in _HALF if dtype in dtypes)
        return tree_map_only(_is_floating, lambda tensor: tensor.to(half), result)
    else:
        return result
    for target, copy in zip(tree_leaves(written), tree_leaves(copies), strict=True):
        if target is not copy:
            (target if target.shape == copy.shape else target.resize_(copy.shape)).copy_(copy)
    return None if result is None else written


class _Watch(threading.local):
    def __init__(self) -> None:
        self.calls: list[object] = []
        """The watched modules that are running on this thread, outermost first."""
        self.misses = 0
        """Counts what a trial has had to repeat outside of any watched module, or to refuse."""


_watch = _Watch()
_TRIAL = object()


def _enter(module: object, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        if not _watch.calls:
            _Retry().__enter__()  # type: ignore[no-untyped-call]
        _watch.calls.append(module)


def _leave(module: object, *_: Any) -> None:
    if not torch.compiler.is_compiling() and module in _watch.calls:
        # torch runs no hook after a KeyboardInterrupt, so inner calls may still be listed.
        while _watch.calls.pop() is not module:
            pass
        if not _watch.calls:
            _Retry().__exit__(None, None, None)  # type: ignore[no-untyped-call]


def _allows_cast(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """In forward, no weight may leave the memory and the dtype that ZeRO has given it."""
    half = [p for p in module.parameters(recurse=False) if p.dtype in _HALF] if _watch.calls else []
    refused = any(convert(torch.empty(0, dtype=p.dtype, device=p.device)).dtype != p.dtype for p in half)
    _watch.misses += refused
    return not refused


class Widening:
    """Hooks do the watching, so that it also covers the recomputation of a block during backward."""

    def __init__(self, module: nn.Module, owners: list[nn.Module]) -> None:
        """`owners` are the modules that have wide buffers."""
        self._module = module
        self._watched: set[nn.Module] = set()
        self._untried = {True, False}
        """The values of `training` with which the model has not run yet."""
        self._watch(owners)

    @property
    def is_due(self) -> bool:
        return not torch.compiler.is_compiling() and self._module.training in self._untried

    @contextmanager
    def trial(self) -> Iterator[None]:
        """For a whole forward pass."""
        training, parts = self._module.training, list(self._module.modules())
        # Watching would have a model compiled twice, and turns off the fused attention of evaluation.
        fused = not training and any(isinstance(part, nn.MultiheadAttention) for part in parts)
        if fused or any(map(is_compiled, parts)):
            self._untried.discard(training)
            yield
            return
        misses = _watch.misses
        for part in parts:
            intercept_casts(part, _allows_cast)
        _enter(_TRIAL)
        try:
            yield
            self._untried.discard(training)
        finally:
            _leave(_TRIAL)
            if _watch.misses > misses:
                self._watch(parts)
                self._untried.clear()
            else:
                for part in parts:
                    intercept_casts(part, None)

    def _watch(self, parts: list[nn.Module]) -> None:
        for part in parts:
            if part not in self._watched and not isinstance(part, torch.jit.ScriptModule):
                self._watched.add(part)
                part.register_forward_pre_hook(_enter, prepend=True)
                part.register_forward_hook(_leave, always_call=True)
