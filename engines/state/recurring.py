"""Telling cheaply that a part of a state is as it was at the save before, so that it need not be walked.

A part's *signature* is all that its walk depends on, taken anew at each save: its keys, and each tensor's
address, shape, strides and dtype. It is taken a column at a time, so that the loops run in C. Neither a
signature nor what is kept under it may refer to a tensor or a module, which would keep that alive.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from engines.state.sharded import is_dtensor
from engines.torch_private import local_tensor, storage_identity

T = TypeVar("T")

_PLAIN = {Tensor, nn.Parameter}
# Among these, keys that are equal have equal names. That is not so of 1, 1.0 and True.
_KEYS = {str, int}
_data, _shape, _dtype, _requires_grad = map(operator.attrgetter, ("data", "shape", "dtype", "requires_grad"))


class Memo:
    """What one capture leaves to the next. Whatever that one does not ask for is dropped."""

    def __init__(self) -> None:
        self._earlier: dict[Hashable, tuple[object, Any]] = {}
        self._current: dict[Hashable, tuple[object, Any]] = {}

    def begin(self) -> None:
        self._earlier, self._current = self._current, {}

    def end(self) -> None:
        self._earlier = {}

    def get(self, key: Hashable, signature: object) -> Any:
        """`None` unless something was put there with an equal signature."""
        if (found := self._earlier.get(key)) is None or found[0] != signature:
            return None
        self._current[key] = found
        return found[1]

    def put(self, key: Hashable, signature: object, value: object) -> None:
        self._current[key] = signature, value

    def recall(self, key: Hashable, signature: object, compute: Callable[[], T]) -> T:
        value: T | None = self.get(key, signature)
        if value is None:
            self.put(key, signature, value := compute())
        return value


@dataclass(slots=True)
class Recurring:
    """Stands for what `make` gives, which is dicts of tensors and nothing else.

    `make` is called only if the signature is not that of the save before.
    """

    signature: object
    data: list[Tensor]
    """Each piece and working copy is one of these, or is the same view of the same memory."""
    watched: Sequence[Tensor]
    """Each `watch` is one of these."""
    make: Callable[[], Any]


class Glance(NamedTuple):
    signature: object
    data: list[Tensor]
    """The tensors, and in the place of a DTensor its shard."""


def glance(values: list[Any], *, fenced: bool = False) -> Glance | None:
    """`None` unless all are dense tensors or DTensors.

    `fenced` says that they may be copied later. Their data then keeps its memory, even if they are pointed
    at other memory meanwhile.
    """
    types, data, spread = list(map(type, values)), values, None
    if not _PLAIN.issuperset(kinds := set(types)):
        if not all(kind in _PLAIN or is_dtensor(value) for kind, value in zip(types, values, strict=True)):
            return None
        data = [value if type(value) in _PLAIN else local_tensor(value) for value in values]
        if not _PLAIN.issuperset(map(type, data)):
            return None
        spread = [
            _layout_of(value, shard) for value, shard in zip(values, data, strict=True) if value is not shard
        ]
    try:
        # Sparse and nested tensors refuse one of these.
        addresses, shapes = list(map(Tensor.data_ptr, data)), list(map(_shape, data))
        # The strides of a contiguous tensor follow from its shape.
        strides = all(map(Tensor.is_contiguous, data)) or list(map(Tensor.stride, data))
    except RuntimeError:
        return None
    dtypes, trainable = list(map(_dtype, data)), list(map(_requires_grad, values))
    is_complex = any(dtype.is_complex for dtype in set(dtypes))
    signs = list(map(Tensor.is_neg, data)), is_complex and list(map(Tensor.is_conj, data))
    if spread or any(trainable) or nn.Parameter in kinds:
        data = list(map(Tensor.detach, data))
    elif fenced:
        # Quicker than `detach`. Only of frozen parameters is the data's own version counter read.
        data = list(map(_data, data))
    return Glance((types, addresses, shapes, strides, dtypes, trainable, signs, spread), data)


def _layout_of(dtensor: Any, shard: Tensor) -> object:
    placed = dtensor.shape, dtensor.dtype, dtensor.placements, dtensor.device_mesh
    return placed, storage_identity(shard), isinstance(dtensor, nn.Parameter)


def flat_keys(state: Mapping[Any, Any]) -> list[Any] | None:
    """For a signature, if they are fit for one."""
    return list(state) if _KEYS.issuperset(map(type, state)) else None


def nested(state: Mapping[Any, Any]) -> tuple[object, list[Any]] | None:
    """Of a dict of dicts, such as an optimizer's state: a signature of all keys, and the inner values."""
    entries = list(state.values())
    if set(map(type, entries)) != {dict} or (outer := flat_keys(state)) is None:
        return None
    if not _KEYS.issuperset(map(type, inner := list(itertools.chain.from_iterable(entries)))):
        return None
    values = list(itertools.chain.from_iterable(map(dict.values, entries)))
    return (outer, list(map(len, entries)), inner), values


def recurring_dict(state: dict[Any, Any]) -> Recurring | None:
    """For a state dict that was taken before the save, as other libraries' trainers do."""
    keys, values = nested(state) or (flat_keys(state), list(state.values()))
    if keys is None or (seen := glance(values)) is None:
        return None
    return Recurring((keys, seen.signature), seen.data, (), lambda: state)
