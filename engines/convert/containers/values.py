"""Values other than tensors, where two formats do not hold the same kinds."""

from __future__ import annotations

import collections
import enum
import os
from typing import Any

import numpy as np
import torch

from engines.convert.containers.lazy import Lazy, held
from engines.convert.containers.pickles import Record, Storage, numpy_array
from engines.errors import printable, warn
from engines.state.codecs import codec_for
from engines.state.sharded import PerRank
from engines.trees import DROP, KeyPath, is_container, map_paths

_SCALARS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size, Lazy)
_PLAIN_CONTAINERS = (dict, collections.OrderedDict, collections.Counter, list, tuple)


def without_records(state: dict[Any, Any], dropped: list[str]) -> dict[Any, Any]:
    """Turn what a pickle gave into what a checkpoint holds, and list the places of ignored objects."""

    def convert(path: KeyPath, value: Any) -> Any:
        if isinstance(value, Record) and value.origin == "numpy.ndarray":
            array = numpy_array(value)
            value = value if array is None else array
        if isinstance(value, Record | Storage) or callable(value):
            dropped.append(_place(path))
            return DROP
        return value

    def enter(node: Any) -> bool:
        if isinstance(node, collections.OrderedDict | collections.Counter):
            vars(node).clear()  # A pickle may have set attributes on it, which could hold anything.
        return is_container(node)

    return dict(map_paths(state, convert, enter))


def plain_data(state: dict[Any, Any]) -> dict[Any, Any]:
    """Reduce a state to what `torch.load(weights_only=True)` accepts, and warn of what has no such form."""
    dropped = []

    def reduced(tree: Any, path: KeyPath) -> Any:
        return map_paths(tree, convert, lambda node: type(node) in _PLAIN_CONTAINERS, path)

    def convert(path: KeyPath, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, np.generic):
            return convert(path, value.item())
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return held(torch.from_numpy(value.copy()))
        if isinstance(value, torch.Tensor):
            return held(value)
        if isinstance(value, PerRank | enum.Enum):
            return reduced(value.value, path)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if (codec := codec_for(value)) and codec.feature:
            return reduced(codec.encode(value), path)
        if isinstance(value, set | frozenset):
            return set(reduced(list(value), path))
        if isinstance(value, bytes | bytearray):
            # torch's safe loader takes empty bytes for a call of a refused class.
            return value or bytearray()
        if isinstance(value, dict):
            return reduced(dict(value), path)
        if isinstance(value, tuple | list | collections.deque):
            return reduced(tuple(value) if isinstance(value, tuple) else list(value), path)
        dropped.append(f"{_place(path)} ({type(value).__name__})")
        return DROP

    plain = reduced(state, ())
    if dropped:
        message = (
            f"The export leaves out values that only pickle could hold: {printable(', '.join(dropped))}."
        )
        warn(message)
    return dict(plain)


def _place(path: KeyPath) -> str:
    return "/".join(map(str, path))
