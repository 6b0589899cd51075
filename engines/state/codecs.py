"""Storing values of other types without pickle."""

from __future__ import annotations

import argparse
import base64
import collections
import datetime
import decimal
import fractions
import pathlib
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch.torch_version import TorchVersion

from engines.errors import CheckpointError, ConfigError, printable
from engines.torch_private import uncoalesced_parts

T = TypeVar("T")


@dataclass(frozen=True)
class Codec:
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    container: bool = False
    """Its items need no values to be decoded, so tensors in it can be filled in place."""


_by_type: dict[type, Codec] = {}
_by_name: dict[str, Codec] = {}
_built_in: set[str] = set()


def register_codec(
    cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T], *, name: str | None = None
) -> None:
    """Let states hold instances of exactly `cls`.

    `encode` turns one into values that can be stored, and `decode` turns those back. The checkpoint records
    `name`, by default the class's own, and a program that loads it must have registered the same name.
    """
    name = name or cls.__qualname__
    owner = next((known for known, codec in _by_type.items() if codec.name == name), cls)
    if name in _built_in or (owner.__module__, owner.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ConfigError(f'The codec name "{name}" is taken. Pass register_codec another `name`.')
    _by_type[cls] = _by_name[name] = Codec(name, encode, decode)


def is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def codec_for(value: object) -> Codec | None:
    codec = _by_type.get(type(value))
    if codec is None and isinstance(value, np.generic):
        return _by_name["numpy.scalar"]
    if codec is None and isinstance(value, torch.Tensor) and value.layout in _SPARSE_LAYOUTS.values():
        return _by_name["torch.sparse"]
    return codec


def codec_named(name: str) -> Codec | None:
    return _by_name.get(name)


def is_built_in(codec: Codec) -> bool:
    return codec.name in _built_in


def _add(
    cls: type | None, name: str, encode: Callable[[Any], Any], decode: Callable[[Any], Any], **options: bool
) -> None:
    _built_in.add(name)
    _by_name[name] = Codec(name, encode, decode, **options)
    if cls is not None:
        _by_type[cls] = _by_name[name]


def _describe_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.hasobject:
        raise TypeError("a numpy array of objects needs pickle")
    return np.lib.format.dtype_to_descr(dtype)


def _encode_array(array: np.ndarray[Any, Any]) -> Any:
    described = _describe_dtype(array.dtype)
    return described, array.shape, torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())


def _decode_array(parts: Any) -> Any:
    described, shape, data = parts
    dtype = np.lib.format.descr_to_dtype(described)
    _describe_dtype(dtype)
    return np.ndarray(shape, dtype, buffer=data.numpy() if isinstance(data, torch.Tensor) else bytes(data))


def _encode_sparse(tensor: torch.Tensor) -> Any:
    if tensor.layout == torch.sparse_coo:
        parts = uncoalesced_parts(tensor)
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    else:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    coalesced = tensor.layout == torch.sparse_coo and tensor.is_coalesced()
    return str(tensor.layout), tuple(tensor.shape), coalesced, [part.detach() for part in parts]


def _decode_sparse(encoded: Any) -> torch.Tensor:
    name, shape, coalesced, parts = encoded
    if _SPARSE_LAYOUTS[name] == torch.sparse_coo:
        return torch.sparse_coo_tensor(
            parts[0], parts[1], shape, is_coalesced=coalesced, check_invariants=True
        )
    compressed, plain, values = parts
    layout = _SPARSE_LAYOUTS[name]
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, check_invariants=True
    )


def _encode_defaults(value: collections.defaultdict[Any, Any]) -> Any:
    for name, factory in _FACTORIES.items():
        if value.default_factory is factory:
            return name, dict(value)
    raise TypeError("a defaultdict's factory must be a built-in type such as list or int")


def _decode_generator(parts: Any) -> torch.Generator:
    device = torch.device(_text(parts[0]))
    try:
        generator = torch.Generator(device)
    except RuntimeError as error:  # Not damage: the checkpoint is sound on a machine that has the device.
        raise CheckpointError(
            f"The checkpoint holds a torch.Generator for {device}, which cannot be made here "
            f"({printable(str(error))}). Leave its entry out of the load."
        ) from error
    return generator.set_state(parts[1])


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("expected text")
    return value


def _items(value: object) -> list[Any]:
    """Only a real list: a range from a stranger could stand for more items than memory holds."""
    if not isinstance(value, list):
        raise TypeError("expected a list")
    return value


_SPARSE_LAYOUTS = {
    str(layout): layout
    for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}
_FACTORIES = {"none": None} | {cls.__name__: cls for cls in (bool, dict, float, int, list, set, str, tuple)}
_ALL_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}

_add(
    collections.OrderedDict, "OrderedDict", dict, lambda d: collections.OrderedDict(d.items()), container=True
)
_add(collections.Counter, "Counter", dict, lambda d: collections.Counter(dict(d.items())), container=True)
_add(
    collections.defaultdict,
    "defaultdict",
    _encode_defaults,
    lambda parts: collections.defaultdict(_FACTORIES[parts[0]], parts[1].items()),
    container=True,
)
_add(
    collections.deque,
    "deque",
    lambda value: (list(value), value.maxlen),
    lambda parts: collections.deque(_items(parts[0]), parts[1]),
    container=True,
)
_add(set, "set", list, lambda items: set(_items(items)))
_add(frozenset, "frozenset", list, lambda items: frozenset(_items(items)))
_add(
    bytes, "bytes", lambda value: base64.b64encode(value).decode(), lambda text: base64.b64decode(_text(text))
)
_add(bytearray, "bytearray", bytes, lambda data: bytearray(memoryview(data)))
_add(complex, "complex", lambda value: [value.real, value.imag], lambda parts: complex(*_items(parts)))
_add(range, "range", lambda value: [value.start, value.stop, value.step], lambda parts: range(*_items(parts)))
_add(slice, "slice", lambda value: [value.start, value.stop, value.step], lambda parts: slice(*_items(parts)))
_add(type(pathlib.Path()), "Path", str, pathlib.Path)
_add(pathlib.PurePosixPath, "PurePosixPath", str, pathlib.PurePosixPath)
_add(argparse.Namespace, "Namespace", vars, lambda fields: argparse.Namespace(**fields))
_add(types.SimpleNamespace, "SimpleNamespace", vars, lambda fields: types.SimpleNamespace(**fields))
_add(datetime.datetime, "datetime", datetime.datetime.isoformat, datetime.datetime.fromisoformat)
_add(datetime.date, "date", datetime.date.isoformat, datetime.date.fromisoformat)
_add(
    datetime.timedelta,
    "timedelta",
    lambda value: [value.days, value.seconds, value.microseconds],
    lambda parts: datetime.timedelta(*_items(parts)),
)
_add(decimal.Decimal, "Decimal", str, lambda text: decimal.Decimal(_text(text)))
_add(
    fractions.Fraction,
    "Fraction",
    lambda value: [value.numerator, value.denominator],
    lambda parts: fractions.Fraction(parts[0] + 0, parts[1] + 0),
)
_add(torch.dtype, "torch.dtype", str, _ALL_DTYPES.__getitem__)
_add(torch.device, "torch.device", str, lambda text: torch.device(_text(text)))
_add(torch.Size, "torch.Size", list, lambda items: torch.Size(_items(items)))
_add(TorchVersion, "torch.version", lambda value: "".join(value), lambda text: TorchVersion(_text(text)))
_add(torch.Generator, "torch.Generator", lambda g: (g.device.type, g.get_state()), _decode_generator)
_add(None, "torch.sparse", _encode_sparse, _decode_sparse)
_add(np.ndarray, "numpy.array", _encode_array, _decode_array)
_add(
    None,
    "numpy.scalar",
    lambda value: (_describe_dtype(value.dtype), (), value.tobytes()),
    lambda parts: _decode_array((parts[0], (), memoryview(parts[2])))[()],
)
