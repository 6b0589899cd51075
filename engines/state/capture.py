"""From live objects to a tree of JSON values and a flat set of tensors. Plain values are copied here."""

from __future__ import annotations

import copy
import enum
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from engines.errors import SaveFailed, StateMismatch
from engines.format import features
from engines.format.documents import MAX_DEPTH, MAX_DIMENSIONS, dump
from engines.format.tree import mapping
from engines.state import fsdp1, modules, optimizers, tokenizers
from engines.state.codecs import Codec, codec_for, is_stateful
from engines.state.forms import Form, Leaf, Leaves, PieceForm
from engines.state.model_configs import model_configs
from engines.state.objects import Described, describe
from engines.state.own_code import note_metadata
from engines.state.parameter_index import ParameterIndex
from engines.state.paths import child_name
from engines.state.protocol import Recurs, SaveContext
from engines.state.recurring import Memo, Recurring, recurring_dict
from engines.state.sharded import Computed, PerRank, Sharded, Spread, is_dtensor, is_whole, memory_identity
from engines.state.subclasses import describe_subclass, wraps_tensors
from engines.state.tensors import DTYPE_NAMES, NO_MEMORY, UNINITIALISED, lacks_memory
from engines.state.wrappers import unwrap
from engines.torch_private import is_sharded_tensor

Check = Callable[[Callable[[], None]], None]
"""Raises to fail a save. It is given a function to call now and then, as a sign of progress."""
_LISTED = 100
_AS_IS = {str, bool, type(None)}
_FEW_ITEMS = 16


class Holder(enum.Enum):
    """The kind of object that a value belongs to, which tells whether it ought to be equal on all ranks."""

    MODULE = enum.auto()
    BROADCASTER = enum.auto()
    """A module that gives every rank rank 0's buffers at each step, as DDP and ZeRO do."""
    OPTIMIZER = enum.auto()
    """Also a scheduler."""
    OBJECT = enum.auto()


class _Walked(NamedTuple):
    """What the walk of a `Recurring` has added to a capture. Later captures share it, and never change it."""

    node: Any
    vacancies: Spread | None
    forms: dict[str, Form]
    ties: dict[Hashable, str]
    """The tensors that it was the first to have."""
    aliases: list[tuple[Hashable, str, str]]
    """For each tensor that it met again: its identity, its first name and this one."""


class Capture:
    """One rank's view of a state. The tree refers to tensors by name.

    With the `memo` of the capture before, the parts of the state that have kept their form are not walked.
    """

    def __init__(
        self, state: Any, *, snapshot: str = "eager", rank: int = 0, memo: Memo | None = None
    ) -> None:
        self.data: list[Any] = []
        """All that the forms refer to."""
        self.forms: dict[str, Form] = {}
        self.private: dict[str, Form] = {}
        """Those under a `PerRank`."""
        self.tensors = Leaves(self.forms, self.data)
        self.aliases: dict[str, list[str]] = {}
        self.per_rank: dict[str, Any] = {}
        self.spreads: dict[int, Spread] = {}
        """By the `id()` of its node. Only what is vacant in each is sure to be there."""
        self.plain: set[str] = set()
        """The tensors that stand for plain values: numpy arrays and generators."""
        self.notes: dict[str, dict[str, Any]] = {}
        self.requires: set[str] = set()
        """The names, from `format.features`, of what this state needs beyond format version 1."""
        self.before_copy: list[Callable[[], None]] = []
        self.checks: list[Check] = []
        """What must pass before the commit, and may run after `save()` has returned."""
        self.snapshot = snapshot

        self._rank, self._memo = rank, memo
        self._index = ParameterIndex(state, lazy=snapshot == "lazy", memo=memo)
        self._holders: dict[str, Holder] = {}
        self._ties: dict[Hashable, str] = {}
        self._unnamed: dict[Hashable, tuple[str, Leaf]] = {}
        """The leaves that have no identity but their `id()`, which they must live to keep."""
        self._met_again: list[tuple[Hashable, str, str]] = []
        self._positions: dict[Hashable, int] | None = None
        """Within a `Recurring`: where its tensors are in `data`."""
        self._leaves, self._in_codec = self.forms, False
        self._refusals: list[str] = []
        self._owners = 0
        """How many objects the walk is in, by their fields or their state dicts."""
        if memo is not None:
            memo.begin()
        self._tree = self._part(state, "", 0)
        if memo is not None:
            memo.end()
        if self._refusals:
            more = len(self._refusals) - _LISTED
            raise SaveFailed("\n".join(self._refusals[:_LISTED] + [f"And {more} more."] * (more > 0)))

    def tree(self) -> Any:
        return self._tree

    def holder_of(self, name: str) -> Holder | None:
        """Of the innermost object whose state has that value."""
        while name and name not in self._holders:
            name = name.rpartition("/")[0]
        return self._holders.get(name)

    def _part(self, value: Any, name: str, depth: int) -> Any:
        """`_encode`, which goes on after a refusal, so that one error can list them all."""
        try:
            return self._encode(value, name, depth)
        except _Refusal as refusal:
            self._refusals.append(str(refusal))
            return None

    def _encode(self, value: Any, name: str, depth: int) -> Any:
        kind = type(value)
        if kind is torch.Tensor or kind is nn.Parameter:
            return self._tensor(value, name, depth)
        if kind is Sharded or kind is Computed:
            return {"tensor": self._leaf(value, name)}
        if kind in _AS_IS:
            return value
        if kind is int:
            return value if abs(value) < 1 << 53 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if depth >= MAX_DEPTH:
            reason = f"it is nested more than {MAX_DEPTH} deep, or contains itself"
            raise SaveFailed(str(_refusal(name[:200], reason)))  # At once, since a cycle has no end.
        if kind is Recurring:
            return self._recurring(value, name, depth)
        may_recur = self._memo is not None and self._positions is None and not self._in_codec
        if kind is dict and len(value) > _FEW_ITEMS and may_recur and (part := recurring_dict(value)):
            return self._recurring(part, name, depth)
        depth += 1
        if kind is dict or kind is Spread:
            node = mapping([self._item(key, item, name, depth) for key, item in value.items()])
            if kind is Spread:
                self.spreads[id(node)] = value
            return node
        if kind is list or kind is tuple:
            if _AS_IS.issuperset(map(type, value)):
                items = list(value)
            else:
                prefix = f"{name}/" if name else ""
                items = [self._part(item, f"{prefix}{index}", depth) for index, item in enumerate(value)]
            return items if kind is list else {"tuple": items}
        if kind is PerRank:
            return self._own(value, name, depth)
        if codec := codec_for(value):
            return self._coded(codec, value, name, depth)
        if is_sharded_tensor(value):
            return {"tensor": self._leaf(Sharded.of(value), name)}
        if is_dtensor(value) and not wraps_tensors(value):
            return self._tensor(value, name, depth)
        if described := _described(value, name):
            return self._object(described, name, depth)
        return self._stateful(value, name, depth)

    def _recurring(self, part: Recurring, name: str, depth: int) -> Any:
        if self._memo is None or self._in_codec:
            return self._encode(part.make(), name, depth)
        key, start = ("walk", name), len(self.data)
        signature = start, depth, self._leaves is self.private, part.signature
        self.data += part.data
        self.data += part.watched
        if (walked := self._memo.get(key, signature)) and self._adopt(walked):
            return walked.node
        before = len(self._leaves), len(self._ties), len(self._met_again), len(self._refusals), len(self.data)
        forms, ties, met_again, *unchanged = before
        self._positions = _positions_in(part, start)
        try:
            node = self._encode(part.make(), name, depth)
        except StateMismatch as error:
            raise _refusal(name, str(error)) from None
        finally:
            self._positions = None
        # With a piece that is not among its data, the next save would not know where to find that.
        if unchanged == [len(self._refusals), len(self.data)]:
            if (vacancies := copy.copy(self.spreads.get(id(node)))) is not None:
                vacancies.clear()
            walked = _Walked(
                node,
                vacancies,
                dict(itertools.islice(self._leaves.items(), forms, None)),
                dict(itertools.islice(self._ties.items(), ties, None)),
                self._met_again[met_again:],
            )
            self._memo.put(key, signature, walked)
        return node

    def _adopt(self, walked: _Walked) -> bool:
        """Unless what comes before it in the state has taken one of its names, or is tied to it otherwise."""
        ties = self._ties | walked.ties
        if (
            len(ties) != len(self._ties) + len(walked.ties)
            or any(identity and ties.get(identity) != first for identity, first, _ in walked.aliases)
            or not all(taken.keys().isdisjoint(walked.forms.keys()) for taken in (self.forms, self.private))
        ):
            return False
        self._ties = ties
        self._leaves |= walked.forms
        for _, first, name in walked.aliases if self._leaves is self.forms else ():
            self.aliases.setdefault(first, []).append(name)
        if walked.vacancies is not None:
            self.spreads[id(walked.node)] = walked.vacancies
        return True

    def _object(self, described: Described, name: str, depth: int) -> Any:
        self.requires.add(features.OBJECTS)
        self._owners += 1
        data = self._part(described.data, name, depth)
        self._owners -= 1
        details = self._encode(described.details, f"{name}/%details", depth)
        return {"object": [described.kind, described.name, data, details]}

    def _stateful(self, value: Any, name: str, depth: int) -> Any:
        state = self._state_of(value, name)
        self._holders[name] = _holder(value)
        if self._owners:  # So that a load can tell it from a dict, if it has no such object to load into.
            self.notes[name.partition("/")[0]].setdefault("inner_objects", {})[name] = type(value).__name__
        owns = is_stateful(value)
        self._owners += owns
        node = self._part(state, name, depth)
        self._owners -= owns
        return node

    def _item(self, key: Any, value: Any, parent: str, depth: int) -> tuple[Any, Any]:
        name = child_name(parent, key)
        if type(key) is str:
            return key, self._part(value, name, depth)
        count = len(self._leaves)
        encoded = self._encode(key, name, depth)
        if isinstance(key, torch.Tensor) or len(self._leaves) != count:
            raise _refusal(parent, "it has a tensor as a key. Use the tensor's name or position")
        return encoded, self._part(value, name, depth)

    def _tensor(self, tensor: torch.Tensor, name: str, depth: int) -> Any:
        if tensor.layout != torch.strided or tensor.is_nested:
            codec = None if tensor.is_nested else codec_for(tensor)
            if codec is None:
                raise _refusal(name, f"tensors of layout {tensor.layout}, and nested ones, are not supported")
            return self._coded(codec, tensor, name, depth + 1)
        try:
            stored = self._leaf(Sharded.of(tensor, first_holder=self._in_codec), name)
        except StateMismatch as error:
            raise _refusal(name, str(error)) from None
        if type(tensor) is not torch.Tensor and isinstance(tensor, nn.Parameter):
            return {"parameter" if tensor.requires_grad else "frozen_parameter": stored}
        return {"variable" if tensor.requires_grad else "tensor": stored}

    def _leaf(self, leaf: Leaf, name: str) -> str:
        name = name or "%value"
        own, memory = self._leaves is self.private, getattr(leaf, "identity", None)
        identity = (own, memory) if memory else None
        first = self._ties.get(identity) if identity else self._unnamed.get((own, id(leaf)), (None,))[0]
        if first is not None:
            self._met_again.append((identity, first, name))
            if not own:
                self.aliases.setdefault(first, []).append(name)
            return first
        if leaf.dtype not in DTYPE_NAMES or len(leaf.shape) > MAX_DIMENSIONS:
            raise _refusal(
                name, f"tensors of {leaf.dtype} with {len(leaf.shape)} dimensions are not supported"
            )
        if isinstance(leaf, Sharded):
            _check_pieces(leaf, name)
            if own and not is_whole(leaf):
                raise _refusal(name, "it is under a PerRank, but is only a shard. Give its to_local() tensor")
        while name in self.forms or name in self.private:  # Keys such as nan are unequal, yet print alike.
            name += "%"
        if identity:
            self._ties[identity] = name
        else:
            self._unnamed[own, id(leaf)] = name, leaf
        self._leaves[name] = self._form(leaf)
        if self._in_codec:
            self.plain.add(name)
        return name

    def _form(self, leaf: Leaf) -> Form:
        shape, place = tuple(leaf.shape), self._place
        if isinstance(leaf, Computed):
            self.data.append(leaf)
            return Form(shape, leaf.dtype, (), computed=len(self.data) - 1)
        return Form(
            shape,
            leaf.dtype,
            tuple([PieceForm(place(data), data.numel(), box, start) for data, box, start in leaf.pieces]),
            leaf.fence,
            None if leaf.watch is None else place(leaf.watch, watched=True),
            leaf.frozen,
            leaf.first_holder,
            None if leaf.working_copy is None else place(leaf.working_copy),
        )

    def _place(self, tensor: torch.Tensor, *, watched: bool = False) -> int:
        if (positions := self._positions) is not None:
            found = positions.get((watched, id(tensor)))
            if found is None and not watched:
                found = positions.get(_view_of(tensor))
            if found is not None:
                return found
        self.data.append(tensor)
        return len(self.data) - 1

    def _own(self, marked: PerRank, name: str, depth: int) -> Any:
        if self._leaves is self.private:
            return self._encode(marked.value, name, depth)
        self._leaves = self.private
        self.per_rank[name] = self._encode(marked.value, name, depth)
        self._leaves = self.forms
        return {"per_rank": name}

    def _coded(self, codec: Codec, value: Any, name: str, depth: int) -> Any:
        try:
            encoded = codec.encode(value)
        except Exception as error:
            raise _refusal(name, f"{type(error).__name__}: {error}") from error
        if codec.feature:
            self.requires.add(codec.feature)
        if codec.name == "OrderedDict":
            notes = self.notes.setdefault(name.partition("/")[0], {})
            note_metadata(None, value, notes, name, memo=self._memo)
        plain = codec.name in ("numpy.array", "torch.Generator")
        outer, self._in_codec = self._in_codec, self._in_codec or plain
        payload = self._encode(encoded, name, depth)
        self._in_codec = outer
        if codec.name in ("set", "frozenset"):  # Their order is not the same in two processes.
            payload.sort(key=repr)
        return {"codec": [codec.name, payload]}

    def _state_of(self, value: Any, name: str) -> Any:
        notes = self.notes.setdefault(name.partition("/")[0], {})
        context = SaveContext(self.snapshot, self._index, notes, self.before_copy, name)
        inner: Any = unwrap(value) if isinstance(value, nn.Module) else value
        if hasattr(type(inner), "checkpoint_state"):
            try:
                if self._memo is not None and hasattr(type(inner), "_recurring_state"):
                    state = cast(Recurs, inner)._recurring_state(context, self._memo)  # noqa: SLF001
                else:
                    state = inner.checkpoint_state(context)
            except StateMismatch as error:
                raise _refusal(name, str(error)) from None
        elif isinstance(value, nn.Module):
            if reason := fsdp1.unsupported(value, self._index.parts(value)):
                raise _refusal(name, reason)
            notes.update(model_configs(value))
            try:
                state = modules.recurring_module_state(value, self._index)
                modules.note_module_metadata(value, self._index, notes, name)
            except StateMismatch as error:
                raise _refusal(name, str(error)) from None
        elif isinstance(value, Optimizer):
            if reason := optimizers.unsupported(value):
                raise _refusal(name, reason)
            try:
                state = optimizers.optimizer_state(value, context, self._index)
            except StateMismatch as error:
                raise _refusal(name, str(error)) from None
            if fsdp1.has_slices(value, self._index.modules):
                state = PerRank(state)
        elif is_stateful(value):
            state = value.state_dict()
        elif tokenizers.is_tokenizer(value):
            if not name or "/" in name:
                raise _refusal(name, 'a tokenizer needs a top-level key, as in {"tokenizer": tokenizer}')
            notes[tokenizers.KEY] = True
            # Rank 0's alone, since a tokenizer's files also hold the padding of its last call.
            state = Spread({} if self._rank else tokenizers.files_of(value))
        elif nn.parameter.is_lazy(value):
            raise _refusal(name, UNINITIALISED)
        else:
            kind = type(value).__qualname__
            raise _refusal(
                name,
                f"a {type(value).__module__}.{kind} could be stored only by pickle. Give it state_dict() and "
                f"load_state_dict(), or call engines.register_codec({kind}, encode, decode)",
            )
        try:
            dump(notes)
        except (TypeError, ValueError) as error:
            raise _refusal(name, f"its notes are not JSON ({error})") from None
        return state


def _holder(value: Any) -> Holder:
    if isinstance(value, nn.Module):
        shards = hasattr(type(unwrap(value)), "checkpoint_state")
        return Holder.BROADCASTER if shards or getattr(value, "broadcast_buffers", False) else Holder.MODULE
    return Holder.OPTIMIZER if isinstance(value, Optimizer | LRScheduler) else Holder.OBJECT


def _positions_in(part: Recurring, start: int) -> dict[Hashable, int]:
    """A tensor that is there twice has its first position."""
    positions: dict[Hashable, int] = {}
    for position, tensor in enumerate(part.data, start):
        positions.setdefault((False, id(tensor)), position)
        positions.setdefault(_view_of(tensor), position)
    for position, tensor in enumerate(part.watched, start + len(part.data)):
        positions.setdefault((True, id(tensor)), position)
    return positions


def _view_of(tensor: torch.Tensor) -> Hashable:
    return memory_identity(tensor) or (tensor.shape, tensor.dtype)


def _check_pieces(leaf: Sharded, name: str) -> None:
    for data, box, start in leaf.pieces:
        if data.is_meta:
            raise _refusal(name, "it is on the meta device, so it has no values")
        if lacks_memory(data):
            raise _refusal(name, NO_MEMORY)
        room = math.prod(leaf.shape if box is None else box.sizes)
        if data.dtype != leaf.dtype or not 0 <= start <= room - data.numel():
            raise _refusal(name, f"a piece of it is not {leaf.dtype}, or lies outside of it")
        if box is not None and (
            not len(box.offsets) == len(box.sizes) == len(leaf.shape)
            or any(not 0 <= at <= n - size for at, size, n in zip(*box, leaf.shape, strict=True))
        ):
            raise _refusal(name, f"its piece {box} lies outside of its shape {leaf.shape}")


def _described(value: Any, name: str) -> Described | None:
    if isinstance(value, Described):
        return value
    try:
        return describe_subclass(value) if wraps_tensors(value) else describe(value)
    except Exception as error:
        raise _refusal(name, str(error)) from error


class _Refusal(Exception):
    """Of one value. The walk goes on."""


def _refusal(name: str, reason: str) -> _Refusal:
    return _Refusal(f"{name or 'The state'} cannot be saved: {reason}.")
