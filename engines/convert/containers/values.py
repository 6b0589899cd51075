"""Values other than tensors, where two formats do not hold the same kinds."""

from __future__ import annotations

import collections
import enum
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from engines.convert.containers.lazy import Lazy, held
from engines.convert.containers.pickles import Record, Storage, numpy_array
from engines.errors import CheckpointWarning, printable
from engines.state.sharded import PerRank

_SCALARS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size, Lazy)
_DROP = object()


def without_records(state: dict[Any, Any], dropped: list[str]) -> dict[Any, Any]:
    """Turn what a pickle gave into what a checkpoint holds, and list the places of ignored objects."""

    def convert(value: Any, place: str) -> Any:
        if isinstance(value, Record) and value.origin == "numpy.ndarray":
            array = numpy_array(value)
            value = value if array is None else array
        if isinstance(value, Record | Storage) or callable(value):
            dropped.append(place)
            return _DROP
        return value

    return dict(_walk(state, "", convert))


def plain_data(state: dict[Any, Any]) -> dict[Any, Any]:
    """Reduce a state to what `torch.load(weights_only=True)` accepts, and warn of what has no such form."""
    dropped = []

    def convert(value: Any, place: str) -> Any:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, np.generic):
            return convert(value.item(), place)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return held(torch.from_numpy(value.copy()))
        if isinstance(value, torch.Tensor):
            return held(value)
        if isinstance(value, PerRank | enum.Enum):
            return _walk(value.value, place, convert)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, set | frozenset):
            return set(_walk(list(value), place, convert))
        if isinstance(value, bytes | bytearray):
            # torch's safe loader takes empty bytes for a call of a refused class.
            return value or bytearray()
        if isinstance(value, dict):
            return _walk(dict(value), place, convert)
        if isinstance(value, tuple | list | collections.deque):
            return _walk(tuple(value) if isinstance(value, tuple) else list(value), place, convert)
        dropped.append(f"{place} ({type(value).__name__})")
        return _DROP

    plain = _walk(state, "", convert)
    if dropped:
        message = (
            f"The export leaves out values that only pickle could hold: {printable(', '.join(dropped))}."
        )
        warnings.warn(message, CheckpointWarning, stacklevel=4)
    return dict(plain)


def _walk(node: Any, place: str, convert: Callable[[Any, str], Any]) -> Any:
    if type(node) in (dict, collections.OrderedDict, collections.Counter):
        mapping = type(node)()
        for key, value in node.items():
            if (kept := _walk(value, f"{place}/{key}".lstrip("/"), convert)) is not _DROP:
                mapping[key] = kept
        return mapping
    if type(node) in (list, tuple):
        items = (_walk(value, f"{place}/{index}", convert) for index, value in enumerate(node))
        return type(node)(None if item is _DROP else item for item in items)
    return convert(node, place)
