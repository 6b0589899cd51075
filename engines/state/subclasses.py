"""Tensor subclasses that wrap other tensors, such as quantized ones, by torch's `__tensor_flatten__`.

One is stored as its inner tensors and its context. How those are cut when it is a DTensor's shard is known
only to its class, so each rank's shard is then stored by itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from engines.errors import StateMismatch, printable
from engines.state.codecs import codec_for
from engines.state.objects import REFERENCE, SCALARS, SHARDS, SUBCLASS, Described, describe, name_of
from engines.state.planning import Planning
from engines.state.sharded import ELSEWHERE, PerRank, Sharded, is_dtensor
from engines.state.stored import Stored
from engines.torch_private import local_tensor
from engines.trees import map_leaves


def wraps_tensors(value: object) -> bool:
    """True of such a subclass, and of a DTensor whose shard is one."""
    if type(value) is torch.Tensor or not isinstance(value, torch.Tensor):
        return False
    return _flattens(type(local_tensor(value) if is_dtensor(value) else value)) and not value.is_nested


def _flattens(cls: Any) -> bool:
    dispatches = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    from_torch = cls.__module__.startswith(("torch.distributed.", "torch.nested."))
    return dispatches and hasattr(cls, "__tensor_flatten__") and not from_torch


def describe_subclass(
    tensor: Any, leaf: Callable[[torch.Tensor], Any] = lambda inner: inner, *, needs_no_live: bool = False
) -> Described:
    """`leaf` gives what to store for each plain tensor in it."""
    if is_dtensor(tensor):
        shard = describe_subclass(local_tensor(tensor), needs_no_live=needs_no_live)
        return Described(SHARDS, shard.name, PerRank(shard), _layout(tensor))
    try:
        inner, context = _flatten(tensor)
    except Exception as error:
        raise StateMismatch(f"{type(tensor).__name__}.__tensor_flatten__ failed ({error!r})") from error
    references: list[str] = []
    details = {
        "shape": tuple(tensor.shape),
        "stride": tensor.stride(),
        "dtype": tensor.dtype,
        "context": _storable(context, references),
    }
    if references and needs_no_live:
        raise StateMismatch(f"a {type(tensor).__name__} holds {references[0]}, which only pickle could store")
    data = {
        name: describe_subclass(item, leaf, needs_no_live=needs_no_live)
        if wraps_tensors(item)
        else leaf(item)
        for name, item in inner.items()
    }
    return Described(SUBCLASS, name_of(type(tensor)), data, details)


def _flatten(tensor: Any) -> tuple[dict[str, Any], Any]:
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def _layout(dtensor: Any) -> dict[str, Any]:
    mesh, placements = tuple(dtensor.device_mesh.shape), list(map(str, dtensor.placements))
    return {"shape": tuple(dtensor.shape), "mesh": mesh, "placements": placements}


def _storable(context: Any, references: list[str]) -> Any:
    def leaf(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device(value.type)  # The index differs by rank.
        if type(value) in SCALARS or isinstance(value, torch.Tensor) or codec_for(value):
            return value
        if (found := describe(value)) is not None:
            return Described(found.kind, found.name, _storable(found.data, references), found.details)
        references.append(name_of(value if hasattr(value, "__qualname__") else type(value)))
        return Described(REFERENCE, references[-1], None)

    return map_leaves(context, leaf)


def fill_subclass(context: Planning, live: Any, saved: Any) -> None:
    """In place, where either side is a subclass. Unless they are alike, the class's `copy_` decides."""
    if is_dtensor(live) and wraps_tensors(live) and isinstance(saved, Stored):
        context.mismatch(f"shards of {_class(local_tensor(live))} here, but a plain tensor in the checkpoint")
    elif isinstance(saved, Described) and saved.kind == SHARDS:
        if (shard := _own_shard(context, live, saved)) is not None:
            context.fill(local_tensor(live), shard)
    elif _is_alike(live, saved):
        for name, inner in _flatten(live)[0].items():
            context.at(name).fill(inner, saved.data[name])
    elif isinstance(live, Sharded) or is_dtensor(live) or (shape := _shape(saved)) is None:
        context.mismatch(f"{_class(live)} here, but {_class(saved)} in the checkpoint")
    elif shape != live.shape:
        context.mismatch(f"shape {tuple(live.shape)} here, but {shape} in the checkpoint")
    elif (source := context.adopt(live, saved)) is not live:
        try:
            _copy(_scratch(live), source)
        except Exception as error:
            context.mismatch(
                f"{_class(live)} here, which cannot take the checkpoint's {_class(saved)} "
                f"({printable(repr(error), 200)}). Quantize it as the program that saved it did"
            )
        else:
            context.after(lambda: _copy(live, source))


def adopt_subclass(context: Planning, live: Any, saved: Described) -> Any:
    """The tensor for a `load_state_dict`: `live` itself, filled, if it is alike."""
    if saved.kind == REFERENCE:
        if name_of(live if hasattr(live, "__qualname__") else type(live)) != saved.name:
            context.mismatch(
                f"it was saved with {printable(saved.name)}, which the live tensor does not have"
            )
        return live
    if saved.kind == SHARDS:
        return _adopt_shards(context, live, saved)
    if _is_alike(live, saved):
        fill_subclass(context, live, saved)
        return live
    same_class = wraps_tensors(live) and type(live).__qualname__ == saved.class_name
    if (cls := type(live) if same_class else _defined_class(saved)) is None:
        context.mismatch(f"a {printable(saved.name)} in the checkpoint. Import the library that defines it")
        return live
    inner, own_context = _flatten(live) if same_class else ({}, None)
    context.classes.add_owner(cls)
    data = {name: context.at(name).adopt(inner.get(name), item) for name, item in saved.data.items()}
    details = saved.details
    try:
        rebuilt = context.adopt(own_context, details["context"])
        return cls.__tensor_unflatten__(data, rebuilt, torch.Size(details["shape"]), details["stride"])
    except Exception as error:
        context.mismatch(f"the saved tensors make no {cls.__name__} ({printable(repr(error))})")
        return live


def _adopt_shards(context: Planning, like: Any, saved: Described) -> Any:
    """`like` may be any DTensor that is laid out as the saved one, such as the parameter for its state."""
    if (shard := _own_shard(context, like, saved)) is None:
        return like
    own = local_tensor(like)
    if (local := context.adopt(own, shard)) is own:
        return like
    return _laid_out(local, like)


def plain_like(tensor: Any, dtype: torch.dtype) -> Any:
    """An empty tensor that wraps nothing, with the shape and place of `tensor`."""
    if is_dtensor(tensor):
        return _laid_out(plain_like(local_tensor(tensor), dtype), tensor)
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device)


def _laid_out(local: torch.Tensor, like: Any) -> Any:
    return type(like).from_local(
        local, like.device_mesh, like.placements, run_check=False, shape=like.shape, stride=like.stride()
    )


def _own_shard(context: Planning, live: Any, saved: Described) -> Any:
    if is_dtensor(live) and _layout(live) == saved.details and saved.data.value is not ELSEWHERE:
        return saved.data.value
    context.mismatch(
        f"shards of {printable(saved.class_name)} cannot be cut anew. They were saved as "
        f"{printable(saved.details)}, and load only into a DTensor that is laid out so"
    )
    return None


def _is_alike(live: Any, saved: Any) -> bool:
    if not wraps_tensors(live):
        is_tensor = isinstance(live, torch.Tensor) and isinstance(saved, Stored | torch.Tensor)
        return is_tensor and (live.shape, live.dtype) == (saved.shape, saved.dtype)
    if is_dtensor(live) or not isinstance(saved, Described) or saved.kind != SUBCLASS:
        return False
    inner, context = _flatten(live)
    with contextlib.suppress(RuntimeError):  # A context may hold tensors, which have no plain equality.
        return (
            (type(live).__qualname__, tuple(live.shape)) == (saved.class_name, _shape(saved))
            and inner.keys() == saved.data.keys()
            and all(_is_alike(item, saved.data[name]) for name, item in inner.items())
            and _storable(context, []) == saved.details["context"]
        )
    return False


def _defined_class(saved: Described) -> Any:
    """A new optimizer has no state to show the class. It is sought among those that exist already."""
    found = [cls for cls in _below(torch.Tensor) if cls.__qualname__ == saved.class_name and _flattens(cls)]
    found = [cls for cls in found if name_of(cls) == saved.name][-1:] or found
    return found[0] if len(set(found)) == 1 else None


def _below(cls: type[Any]) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _below(subclass)


def _scratch(live: Any) -> Any:
    if not wraps_tensors(live):
        return torch.empty_like(live)
    inner, context = _flatten(live)
    copies = {name: _scratch(item) if wraps_tensors(item) else item.clone() for name, item in inner.items()}
    return type(live).__tensor_unflatten__(copies, context, live.shape, live.stride())


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.no_grad():
        target.copy_(source)


def _shape(saved: Any) -> tuple[int, ...] | None:
    if isinstance(saved, Stored | torch.Tensor):
        return tuple(saved.shape)
    return tuple(saved.details["shape"]) if isinstance(saved, Described) and saved.kind == SUBCLASS else None


def _class(value: Any) -> str:
    if isinstance(value, Described):
        return printable(value.class_name)
    return "plain tensor" if isinstance(value, Stored | Sharded) else type(value).__name__
