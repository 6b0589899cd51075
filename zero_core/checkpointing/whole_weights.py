"""Letting a module's own saving and loading code treat sharded parameters as whole, plain tensors.

While that code runs, each use of a parameter goes to a *stand-in*, which is gathered when its values are
first needed. So code that only renames or passes on a weight costs no communication and no memory. Every rank
runs the same code, and so gathers the same weights in the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from engines.sharding_api import is_dtensor, map_leaves
from zero_core.errors import ZeroError
from zero_core.sharding.base import Sharding
from zero_core.sharding.edits import merged_on_host
from zero_core.sharding.slot import Slot
from zero_core.torch_private import (
    buffer_table,
    subclasses_disabled,
    tensor_without_data,
    tree_map_only,
)

_OF_AUTOGRAD = {"requires_grad", "requires_grad=", "requires_grad_", "grad", "grad=", "grad_fn", "is_leaf"}
_OF_FORM = {
    *("shape", "size", "ndim", "dim", "numel", "dtype", "device", "layout", "is_floating_point"),
    *("is_meta", "is_cuda", "is_sparse", "is_quantized", "is_nested", "element_size"),
}
_WRITES = {"copy_", "__setitem__", "zero_", "fill_", "add_", "sub_", "mul_", "div_", "__iadd__", "__imul__"}
# By the position of the argument whose dtype each takes.
_TAKES_DTYPE = {"dtype": 0, "to": 1, "type_as": 1} | {
    name.format(fill): 0 for name in ("{}_like", "new_{}") for fill in ("empty", "zeros", "ones", "full")
}


def best_values(slot: Slot) -> torch.Tensor:
    return slot.weight if slot.master is None else merged_on_host(slot.master.cpu(), slot.weight.cpu())


class Whole:
    """A tensor of a parameter's shape, of which `part` gives this rank's."""

    def __init__(
        self,
        sharding: Sharding,
        slot: Slot,
        dtype: torch.dtype,
        part: Callable[[], torch.Tensor] | None,
        into: torch.Tensor | None = None,
    ) -> None:
        """Without `part` it is zeros, and the other ranks are not needed. `into` is the memory to use."""
        self._sharding, self.slot, self.part, self._into = sharding, slot, part, into
        self._like = torch.empty(0, dtype=dtype, device=sharding.topology.device)

    @cached_property
    def tensor(self) -> torch.Tensor:
        if self.part is None:
            return self._like.new_zeros(self.slot.whole_shape)
        with torch.no_grad():
            whole = self._sharding.whole(self.slot, self.part(), self._like.device)
            return whole if self._into is None else self._into.copy_(whole)

    @property
    def is_gathered(self) -> bool:
        return "tensor" in vars(self)

    def stand_in(self) -> _StandIn:
        made = tensor_without_data(_StandIn, self.slot.whole_shape, self._like)
        made.whole = self
        return made


class _StandIn(torch.Tensor):
    whole: Whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(func)
        if name in _OF_FORM or name in _OF_AUTOGRAD:
            with subclasses_disabled():
                return func(*args, **kwargs or {})
        if name in ("detach", "data") and isinstance(args[0], cls):
            return args[0].whole.stand_in()
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, _gathered, (args, kwargs or {}))
        return func(*args, **kwargs)


def _gathered(value: Any) -> Any:
    return value.whole.tensor if isinstance(value, _StandIn) else value


def _name_of(func: Any) -> str:
    """A property goes by its own name, with "=" added where it is set."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "") + "=" * (name == "__set__")
    return name


class _Lending(TorchFunctionMode):
    def __init__(self, sharding: Sharding) -> None:
        super().__init__()
        self._sharding = sharding
        self._wholes: dict[Slot, Whole] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _name_of(func) not in _OF_AUTOGRAD:
            args, kwargs = tree_map_only(torch.Tensor, self._lend, (args, kwargs or {}))
        return func(*args, **kwargs or {})

    def _lend(self, value: Any) -> Any:
        if (slot := self._sharding.slot_of(value)) is None:
            return value
        if slot not in self._wholes:
            self._wholes[slot] = self._whole_of(slot)
        return self._wholes[slot].stand_in()

    def _whole_of(self, slot: Slot) -> Whole:
        raise NotImplementedError

    def _used(self) -> list[Whole]:
        return [whole for whole in self._wholes.values() if whole.is_gathered]

    def _resolve_kept(self) -> None:
        """A stand-in that a module has kept must not gather later, when other ranks do not."""
        for part in self._sharding.module.modules():
            for table in (vars(part), buffer_table(part)):
                table.update({name: _gathered(v) for name, v in table.items() if isinstance(v, _StandIn)})


class Saving(_Lending):
    """The module's code sees the master weights. With `blank` it sees zeros, which tells its keys."""

    def __init__(self, sharding: Sharding, *, blank: bool) -> None:
        super().__init__(sharding)
        self._blank = blank

    def state_dict(self) -> dict[str, Any]:
        """With the parameter itself for each weight that the code has passed on as it is. Collective."""
        with self:
            state = self._sharding.module.state_dict()
        passed_on = {id(whole.tensor): whole for whole in self._used()}
        for key, value in state.items():
            whole = value.whole if isinstance(value, _StandIn) else passed_on.get(id(value))
            state[key] = whole.slot.param if whole else map_leaves(value, _gathered)
        if not self._blank:
            self._resolve_kept()
            for whole in self._used():
                self._keep_edits(whole.slot, whole.tensor)
        return state

    def _whole_of(self, slot: Slot) -> Whole:
        return Whole(
            self._sharding, slot, slot.values.dtype, None if self._blank else lambda: best_values(slot)
        )

    @torch.no_grad()
    def _keep_edits(self, slot: Slot, whole: torch.Tensor) -> None:
        """Such code may also write to a weight, as when it first merges an adapter."""
        self._sharding.fence.wait()
        part = slot.part_of(whole)
        if slot.master is not None and not torch.equal(part.cpu(), best_values(slot)):
            slot.master.copy_(part)
        _write_weight(slot, whole)


class Loading(_Lending):
    """The module's code sees the working weights, and what it copies into them reaches the masters too.

    Unless `exact`, a source that is no wider than the weight leaves a master its own bits where it can.
    """

    def __init__(self, sharding: Sharding, *, exact: bool) -> None:
        super().__init__(sharding)
        self._exact = exact
        self._wide: dict[Slot, torch.Tensor] = {}
        """What was copied into a gathered weight, in the master's dtype. NaN where nothing was."""
        self._written: set[Slot] = set()
        self._partly_written: dict[Slot, None] = {}
        """Every rank holds these whole, and has written only its own part."""

    @contextmanager
    def running(self) -> Iterator[None]:
        sharding = self._sharding
        places = {
            (part, name): param
            for part in sharding.module.modules()
            for name, param in part.named_parameters(recurse=False, remove_duplicate=False)
            if sharding.slot_of(param)
        }

        def keep(part: nn.Module, name: str, new: nn.Parameter) -> Any:
            """The optimizer and the buckets hold the old parameter, so that takes a new one's values."""
            if (old := places.get((part, name), new)) is not new:
                old.data = new
            return old

        with register_module_parameter_registration_hook(keep), self:
            yield
        with torch.no_grad():
            self._finish()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(func)
        if name in ("copy_", "data=") and len(args) > 1 and (slot := self._slot_behind(args[0])):
            source = self._lend(args[1])
            broadcasts = name == "copy_" and source.shape != slot.whole_shape
            self._assign(slot, source.expand(slot.whole_shape) if broadcasts else source)
            return args[0] if name == "copy_" else None
        if name == "_foreach_copy_":
            for pair in zip(*args[:2], strict=True):
                self.__torch_function__(torch.Tensor.copy_, types, pair)
            return args[0]
        if len(args) > (at := _TAKES_DTYPE.get(name, len(args))):
            args = (*args[:at], self._for_dtype(args[at]), *args[at + 1 :])
        result = super().__torch_function__(func, types, args, kwargs)
        if name in _WRITES or (kwargs or {}).get("out") is not None:
            self._repeat(func, *tree_map_only(torch.Tensor, self._whole_behind, (args, kwargs or {})))
        return result

    def _whole_behind(self, value: Any) -> Any:
        return _gathered(self._lend(value))

    def _repeat(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if (out := kwargs.pop("out", None)) is None:
            self._widen(partial(func, **kwargs), args[0], list(args[1:]))
        elif isinstance(out, torch.Tensor):
            self._widen(lambda view: view.copy_(func(*args, **kwargs)), out, [])

    def _for_dtype(self, value: Any) -> Any:
        """Until a weight is loaded it gives its master's dtype, so that a cast to it loses nothing."""
        if (slot := self._slot_behind(value)) is None or slot in self._written:
            return value
        return slot.weight.new_empty((), dtype=slot.values.dtype).expand(slot.whole_shape)

    def _slot_behind(self, target: Any) -> Slot | None:
        if isinstance(target, _StandIn) and self._wholes.get(target.whole.slot) is target.whole:
            return target.whole.slot
        return self._sharding.slot_of(target)

    def _whole_of(self, slot: Slot) -> Whole:
        # Where a rank has all of a weight, a view that the code keeps must go on showing it.
        into = None if slot.share or is_dtensor(slot.param) else slot.param.data
        return Whole(self._sharding, slot, slot.weight.dtype, lambda: slot.weight, into)

    @torch.no_grad()
    def _assign(self, slot: Slot, source: Any) -> None:
        self._written.add(slot)
        if self._slot_behind(source) is slot:
            return
        if getattr(source, "shape", None) != slot.whole_shape:
            found = f"shape {tuple(source.shape)}" if isinstance(source, torch.Tensor) else repr(source)
            raise ZeroError(
                f"the model's loading code gives {slot.name} {found}, but it was sharded with shape "
                f"{tuple(slot.whole_shape)}. Give it its final shape before configure()."
            )
        is_gathered = slot in self._wholes and self._wholes[slot].is_gathered
        if is_dtensor(source) and (is_gathered or not _is_cut_alike(source, slot)):
            source = source.full_tensor()
        if is_gathered:
            whole, source = self._wholes[slot].tensor, _gathered(source)
            if source is not whole:  # As it is after `weight.data += update`.
                self._widen(torch.Tensor.copy_, whole.copy_(source), [source])
            return
        origin = source.whole if isinstance(source, _StandIn) else None
        if origin and origin.slot is slot and origin.part and not origin.is_gathered:
            part = origin.part()
        elif is_dtensor(source):
            part = source.to_local().reshape(-1)
        else:
            part = slot.part_of(_gathered(source))
        slot.weight.data.copy_(part)
        if slot.master is not None and (self._exact or part.dtype != slot.weight.dtype):
            slot.master.copy_(part)
        self._partly_written[slot] = None

    @torch.no_grad()
    def _widen(self, write: Callable[..., Any], target: Any, rest: list[Any]) -> None:
        """Repeat, for the master, a write to `target`, if that is a view of a gathered weight."""
        for whole in self._used() if target.layout == torch.strided else ():
            slot, tensor = whole.slot, whole.tensor
            start = (target.data_ptr() - tensor.data_ptr()) // tensor.itemsize
            if slot.master is None or target.dtype != tensor.dtype or not 0 <= start < tensor.numel():
                continue
            if not self._exact and any(t.dtype == tensor.dtype for t in rest[-1:] if torch.is_tensor(t)):
                continue
            if slot not in self._wide:
                self._wide[slot] = torch.full_like(tensor, torch.nan, dtype=slot.master.dtype)
            view = self._wide[slot].as_strided(target.shape, target.stride(), start)
            write(view, *rest)

    def _finish(self) -> None:
        sharding = self._sharding
        self._resolve_kept()
        for whole in self._used():
            _write_weight(whole.slot, whole.tensor)
        for slot, wide in self._wide.items():
            part = slot.part_of(wide).to(slot.values.device)
            slot.values.copy_(torch.where(part.isnan(), slot.values, part))
        written = [*self._partly_written, *(whole.slot for whole in self._used())]
        torch.autograd.graph.increment_version([slot.param for slot in written])
        sharding.spread(list(self._partly_written))
        sharding.wait_for_weights()


def _is_cut_alike(source: Any, slot: Slot) -> bool:
    return slot.share is None and source.placements == getattr(slot.param, "placements", None)


def _write_weight(slot: Slot, whole: torch.Tensor) -> None:
    # Through `.data`, since a moved version counter would fail a lazy save.
    if is_dtensor(slot.param):
        slot.weight.data.copy_(slot.part_of(whole))
    else:
        slot.param.data.copy_(whole if slot.share is None else slot.share.of(whole))
