"""Loading values, which unlike a model's tensors may come back in any form that they were saved in.

Whatever the user may hold a reference to is changed in place, and ends up equal to what was saved.
"""

from __future__ import annotations

from argparse import Namespace
from collections import deque
from collections.abc import Mapping, Sequence
from types import EllipsisType, SimpleNamespace
from typing import Any

import torch

from engines.errors import printable
from engines.state.codecs import codec_for, codec_named, is_built_in, is_stateful
from engines.state.objects import (
    CODEC,
    KINDS,
    SCALARS,
    Described,
    Kind,
    hashable,
    kind_of,
    like_sequence,
    name_of,
    plain_form,
)
from engines.state.planning import Planning
from engines.state.sharded import PerRank, Sharded
from engines.state.stored import Stored

NAMESPACES = (Namespace, SimpleNamespace)
_CONTAINERS = (dict, list, tuple, deque)


def loads_itself(live: Any) -> bool:
    return type(live) not in SCALARS and (hasattr(type(live), "restore_state") or is_stateful(live))


def has_targets(live: Any, *, tensors: bool = True) -> bool:
    """Whether anything in `live` must be loaded in place. In an object, plain tensors need not be."""
    if type(live) in SCALARS:
        return False
    if isinstance(live, torch.Tensor):
        return tensors or type(live) is not torch.Tensor
    if isinstance(live, Sharded | PerRank | torch.Generator) or loads_itself(live):
        return True
    if isinstance(live, _CONTAINERS):
        items = live.values() if isinstance(live, dict) else live
        return any(has_targets(item, tensors=tensors) for item in items)
    if type(live) in NAMESPACES:
        return has_targets(vars(live), tensors=False)
    kind = live_kind(live)
    return kind is not None and kind.has_parts and has_targets(kind.split(live)[0], tensors=False)


def live_kind(live: Any) -> Kind | None:
    """A codec that is registered for a class goes before its kind."""
    return None if type(live) in SCALARS or codec_for(live) else kind_of(type(live))


def refill(context: Planning, live: Any, saved: Any) -> Any:
    """Plan to make `live` equal to `saved`. Returns what should take its place: itself, where it can."""
    if isinstance(saved, PerRank):
        return context.fill(live, saved)
    if type(live) is torch.Tensor:
        fits = isinstance(saved, Stored | torch.Tensor) and (live.shape, live.dtype) == (
            saved.shape,
            saved.dtype,
        )
        fits = fits and live.layout == getattr(saved, "layout", torch.strided) == torch.strided
        if fits and live.is_contiguous() and not live.is_meta and context.take(live, saved) is not False:
            return context.fill(live, saved)
        return context.adopt(live, saved)
    if isinstance(saved, dict) and _is_opaque(live):
        context.mismatch(f"a {type(live).__name__} here, which lacks state_dict() or load_state_dict()")
        return live
    saved = as_described(live, saved)
    if isinstance(saved, Described) and saved.kind in KINDS:
        return rebuild(context, live, saved, in_place=True)
    if has_targets(live, tensors=False):
        context.mismatch(f"a {type(live).__name__} here, but something else in the checkpoint")
        return live
    if type(live) in NAMESPACES and (fields := namespace_fields(live, saved)) is not saved:
        filled = refill(context, vars(live), fields)
        return live if filled is vars(live) else type(live)(**filled)
    if isinstance(saved, _CONTAINERS) and isinstance(live, type(saved)):
        return _refill_container(context, live, saved)
    loaded, codec = context.adopt(live, saved), codec_for(live)
    if codec and codec.update and type(loaded) is type(live) and (update := codec.update(live, loaded)):
        if (first := context.take(live, saved)) is None:
            context.after(update)
        return loaded if first is False else live
    return loaded


def _refill_container(context: Planning, live: Any, saved: Any) -> Any:
    if isinstance(live, tuple):
        return tuple(_refill_items(context, live, saved)) if type(saved) is tuple else saved
    if getattr(live, "maxlen", None) != getattr(saved, "maxlen", None):
        return context.adopt(live, saved)
    if (first := context.take(live, saved)) is not None:
        return live if first else context.adopt(live, saved)
    items = _refill_items(context, live, saved)

    def replace_content() -> None:
        live.clear()
        if isinstance(live, dict):
            for key, item in items.items():  # A Counter's `update` would add.
                live[key] = item
        else:
            live.extend(items)

    context.after(replace_content)
    return live


def _refill_items(context: Planning, live: Any, saved: Any) -> Any:
    def item(key: Any, old: Any, new: Any) -> Any:
        if type(new) in SCALARS and type(old) in SCALARS:
            return new
        where = context.at(key)
        return where.fill(old, new) if has_targets(old, tensors=False) else refill(where, old, new)

    if isinstance(saved, dict):
        return {
            key: item(key, live.get(key), new) for key, new in with_live_keys(context, live, saved).items()
        }
    olds = [*live, *[None] * (len(saved) - len(live))]
    return [item(str(at), old, new) for at, (old, new) in enumerate(zip(olds, saved, strict=False))]


def namespace_fields(live: Any, saved: Any) -> Any:
    """The attributes of `saved` if it is a namespace like `live`, and otherwise `saved` itself."""
    if isinstance(saved, Described) and (saved.kind, saved.name) == (CODEC, type(live).__name__):
        return saved.data
    return vars(saved) if type(saved) is type(live) else saved


def has_described_keys(saved: Any) -> bool:
    return isinstance(saved, dict) and any(type(key) is not str and _is_described(key) for key in saved)


def _is_described(key: Any) -> bool:
    return isinstance(key, Described) or (type(key) is tuple and any(map(_is_described, key)))


def with_live_keys(context: Planning, live: Any, saved: Any) -> Any:
    """`saved` with its keys made into objects again, where they are enums or the like."""
    if not has_described_keys(saved):
        return saved
    context.classes.add(live)
    rekeyed = saved.copy()
    rekeyed.clear()
    for key, item in saved.items():
        rekeyed[hashable(context.adopt(None, key))] = item
    return rekeyed


def as_described(live: Any, saved: Any) -> Any:
    """Plain data, as from an import or from `engines.load`, stands for an object if `live` is one."""
    if (kind := live_kind(live)) is None:
        return saved
    unknown_codec = isinstance(saved, Described) and saved.kind == CODEC and not codec_named(saved.name)
    data = saved.data if unknown_codec else saved
    if isinstance(live, tuple) and type(data) in (tuple, list) and len(data) == len(live):
        data = dict(zip(kind.fields(type(live)), data, strict=True))
    return Described(kind.name, name_of(type(live)), data) if kind.fits(live, data) else saved


def rebuild(context: Planning, live: Any, saved: Described, *, in_place: bool = False) -> Any:
    """The object that `saved` describes. Without `in_place` it is a new one, and `live` only a guide."""
    if saved.kind == CODEC:
        return _decode(context, live, saved)
    context.classes.add(live)
    kind = KINDS[saved.kind]
    if (cls := _class_for(context, kind, live, saved)) is None:
        if live_kind(live) is kind or has_targets(live):
            context.mismatch(f"a {type(live).__name__} here, but a {printable(saved.class_name)} was saved")
            return live
        context.warn(
            f"The checkpoint has a {printable(saved.class_name)} under {printable(_entry(context))}, and the "
            "live state shows no such class, so it is loaded as plain data. Put an instance in its place "
            "before the load, or call engines.register_codec before the save."
        )
        return plain_form(saved, context.adopt(None, saved.data))
    like = live if type(live) is cls else None
    mutable = in_place and like is not None and kind.is_mutable(like)
    if mutable and (first := context.take(live, saved)) is not None:
        return live if first else rebuild(context, live, saved)
    old_data, old_details = (None, None) if like is None else kind.split(like)
    if in_place and kind.has_parts and like is not None and isinstance(saved.data, dict):
        data = _refill_items(context, old_data, saved.data)
    else:
        data = context.adopt(old_data, saved.data)
    details = context.adopt(old_details, saved.details)
    try:
        # Also where it is not used: what the class refuses must show before anything is changed.
        made = kind.make(cls, like, data, details)
    except Exception as error:
        context.mismatch(f"the saved value makes no {cls.__name__} ({printable(repr(error))})")
        return live
    if fields := [name for name in kind.fields(cls) if name not in data]:
        context.warn(f"The checkpoint's {cls.__name__} has no {', '.join(fields)}. That is left as it is.")
    if kind.fields(cls) and (fields := [name for name in data if name not in kind.split(made)[0]]):
        context.warn(f"{cls.__name__} has no place for the checkpoint's {printable(', '.join(fields))}.")
    if not mutable:
        return made
    context.after(lambda: kind.put(live, data, details))
    return live


def _class_for(context: Planning, kind: Kind, live: Any, saved: Described) -> type | None:
    cls, alike = type(live), kind_of(type(live)) is kind
    if alike and cls.__qualname__ == saved.class_name:
        return cls
    if found := context.classes.find(saved):
        return found
    if not alike:
        return None
    # A class that has been renamed.
    if kind.name == "enum":
        return cls if saved.details in cls.__members__ else None
    fields = kind.fields(cls)
    return cls if kind.fits(live, saved.data) and (not fields or len(fields) == len(saved.data)) else None


def _decode(context: Planning, live: Any, saved: Described) -> Any:
    """Its tensors have been read by now, as any codec's have."""
    if (codec := codec_named(saved.name)) is None:
        context.mismatch(
            f'saved by the codec "{printable(saved.name)}", which is not registered. '
            "Call engines.register_codec as the program that saved it did"
        )
        return live
    like = codec.encode(live) if codec_for(live) is codec else None
    context.classes.add(like)
    data = context.adopt(like, saved.data)
    try:
        return plain_form(saved, data) if is_built_in(codec) else codec.decode(data)
    except Exception as error:
        context.mismatch(f'the codec "{codec.name}" failed on the saved value ({printable(repr(error))})')
        return live


def adopt_sequence(context: Planning, live: Any, saved: Any) -> Any:
    olds = list(live) if isinstance(live, list | tuple | deque) else []
    if len(olds) != len(saved):
        # Positions mean nothing then, but an object that loads itself can only be the one that is there.
        olds = [old if loads_itself(old) else None for old in olds] + [None] * (len(saved) - len(olds))
    items = [
        new if type(new) in SCALARS and type(old) in SCALARS else context.at(str(at)).adopt(old, new)
        for at, (old, new) in enumerate(zip(olds, saved, strict=False))
    ]
    return like_sequence(saved, items)


def _entry(context: Planning) -> str:
    """Not the whole name, which would give a warning for each item of a list."""
    return context.name.rstrip("0123456789").removesuffix("/") or context.name


def _is_opaque(live: Any) -> bool:
    """Neither a value nor a placeholder. Putting a dict in its place would leave it unloaded, in silence."""
    values = (Mapping, Sequence, int, float, EllipsisType, type(None))
    return not (isinstance(live, values) or type(live) is object or codec_for(live) or kind_of(type(live)))
